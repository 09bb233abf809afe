"""Makes a run's summary and findings, and gets them to the file and the terminal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lightning_cudatime.diagnosis import Diagnosis, diagnose
from lightning_cudatime.engine.books import Books
from lightning_cudatime.engine.live import Errand, News
from lightning_cudatime.engine.saving import Saver
from lightning_cudatime.failures import Fuse
from lightning_cudatime.marks.instruments import Place
from lightning_cudatime.options import Options
from lightning_cudatime.ranks.collectives import has_process_group
from lightning_cudatime.ranks.mailbox import Mailbox
from lightning_cudatime.reports.table import print_news, print_summary
from lightning_cudatime.statistics.rank_report import RankReport
from lightning_cudatime.summarizing.summarize import Snapshot, summarize
from lightning_cudatime.summary import Summary

# For more, the summary takes over half a second. The rounds and the run's end still make it.
_MOST_RANKS_TO_SUM_UP_EPOCHS = 1024

_FAILED_DIAGNOSIS = Diagnosis([], ["There are no findings, because the diagnosis has failed."])


class Reporter:
    """An errand gets a snapshot of the books, which the training thread has taken."""

    def __init__(
        self,
        place: Place,
        options: Options,
        books: Books,
        saver: Saver | None,
        books_fuse: Fuse,
    ) -> None:
        self._sums_up_epochs = place.rank == 0 and place.world_size <= _MOST_RANKS_TO_SUM_UP_EPOCHS
        self._saver = saver
        self._books = books
        self._rank, fuses = place.rank, place.fuses
        self._prints = options.print_summary and place.rank == 0
        self._books_fuse = books_fuse
        self._summary_fuse = fuses.fuse("the summary")
        self._diagnosis_fuse = fuses.fuse("the diagnosis")
        self._printing_fuse = fuses.fuse("printing the summary")
        self._mail_fuse = fuses.fuse("the exchange of rows between epochs' ends")
        has_peers = place.world_size > 1 and has_process_group()
        self._mailbox = Mailbox(place.world_size) if has_peers else None
        self._posted: list[RankReport] = []
        self._news = News()

    def summary(self) -> Summary | None:
        return self._sum_up(self._books_fuse.run(self._books.snapshot))

    def finish_epoch(self) -> None:
        if self._saver and self._sums_up_epochs:
            self._saver.save_at_epochs_end(self.summary())

    def close(self, before_printing: Callable[[], object], *, prints: bool) -> Summary | None:
        summary = self.summary()
        if self._saver:
            in_haste = self._books.status == "interrupted"
            self._saver.close(summary if self._rank == 0 else None, in_haste=in_haste)
        if prints and self._prints and summary and summary.stages:  # The Tuner's runs have none.
            self._printing_fuse.run(before_printing)
            self._printing_fuse.run(print_summary, summary, self._summary_path())
        return summary

    def prepare_errand(self) -> Errand:
        if self._rank == 0:
            return partial(self._refresh, self._books_fuse.run(self._books.snapshot))
        return partial(self._post, self._books_fuse.run(self._books.own_report))

    def _post(self, report: RankReport | None) -> None:
        if self._mailbox and report:
            self._mail_fuse.run(self._mailbox.post, report)

    def _refresh(self, snapshot: Snapshot | None) -> None:
        if self._mailbox:
            self._posted = self._mail_fuse.run(self._mailbox.collect) or self._posted
        summary = self._sum_up(snapshot)
        if self._saver:
            self._saver.save_from_errand(summary)
        if self._prints and summary and (news := self._news.pick(summary.findings)):
            self._printing_fuse.run(print_news, news, self._summary_path())

    def _sum_up(self, snapshot: Snapshot | None) -> Summary | None:
        summary = self._summary_fuse.run(summarize, snapshot, self._posted) if snapshot else None
        if summary is None:
            return None
        findings, notes = self._diagnosis_fuse.run(diagnose, summary) or _FAILED_DIAGNOSIS
        return replace(summary, findings=findings, notes=summary.notes + notes)

    def _summary_path(self) -> str | None:
        return self._saver.summary_path if self._saver else None
