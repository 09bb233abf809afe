"""One run on one rank: which parts may fail, and where it meets the other ranks."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from lightning_cudatime.engine.books import Books
from lightning_cudatime.engine.destination import Destination
from lightning_cudatime.engine.live import Errand, Rounds
from lightning_cudatime.engine.reporting import Reporter
from lightning_cudatime.engine.saving import Saver
from lightning_cudatime.marks import clocks
from lightning_cudatime.marks.instruments import Instruments, Place
from lightning_cudatime.options import Options
from lightning_cudatime.phases import Stage
from lightning_cudatime.ranks.meeting import Meeting
from lightning_cudatime.statistics.rank_report import NO_REPORT, pack_report
from lightning_cudatime.statistics.tally import Tally
from lightning_cudatime.storage.journal import Journal
from lightning_cudatime.storage.run_folder import RunFolder
from lightning_cudatime.summary import Payer, Status, Summary


class Run:
    """Each part has its own fuse, so a rank whose figures have failed still joins the others."""

    def __init__(
        self,
        place: Place,
        destination: Destination,
        options: Options,
        model: object,
        log: logging.Logger,
    ) -> None:
        self._rank = place.rank
        self._fuses = fuses = place.fuses
        timing_fuse = fuses.fuse("timing")
        self._statistics_fuse = fuses.fuse("keeping statistics")
        self._collectives_fuse = fuses.fuse("the reduction over ranks")
        self._books_fuse = fuses.fuse("adding up the figures for the summary and the run folder")
        self._rounds_fuse = fuses.fuse("keeping the summary current")

        timebase = timing_fuse.run(clocks.open_timebase, place.device)
        if timebase and not timebase.is_cuda and place.rank == 0:
            clocks.announce_host_clock(place.device, log)
        timebase = timebase or clocks.open_host_timebase()
        self.instruments = instruments = Instruments(place, timebase, options, model, timing_fuse)
        self.rank_wait = instruments.host_calls.watch(Payer("wait", "meeting other ranks"))
        self._books = Books(instruments, destination.run_id, destination.method)
        on_refused_region = instruments.regions.warn_of_limit
        self._meeting = Meeting(place.device, on_refused_region, self._statistics_fuse)
        self._journal: Journal | None = None
        saver = fuses.fuse("saving the run").run(self._start_saver, destination)
        self._reporter = Reporter(place, options, self._books, saver, self._books_fuse)
        self._rounds = Rounds(place, self._prepare_errand)
        self.before_errand: Callable[[], object] = lambda: None
        self.before_printing: Callable[[], object] = lambda: None

    def keep_summary_current(self) -> None:
        """Call it between batches."""
        if (now := self.instruments.age()) >= self._rounds.due:
            self._rounds_fuse.run(self._rounds.run, now)

    def book_gauges(self, stages: Sequence[Stage]) -> None:
        """Call it when those stages' epochs are over, before the meeting."""
        self._collect()
        self._books_fuse.run(self._books.add_gauges, stages)

    def meet(self) -> bool:
        """Every rank must call it. Says whether this one now has all ranks' figures."""
        self._collect()
        own = self._statistics_fuse.run(self._books.offer) or Tally()
        report = self._books_fuse.run(lambda: pack_report(self._books.own_report())) or NO_REPORT
        with self.rank_wait:
            met = self._collectives_fuse.run(self._meeting.exchange, own, report)
        merged, reports = met or (None, ())
        if merged is not None:
            self._statistics_fuse.run(self._books.add_shared, merged, reports)
        return merged is not None

    def take_epoch(self, stages: Sequence[Stage], *, of_all_ranks: bool) -> Tally:
        """The figures of those stages since they were last taken."""
        self._collect()
        return self._books.take_epoch(stages, of_all_ranks=of_all_ranks)

    def save_epoch(self) -> None:
        self._reporter.finish_epoch()

    def summary(self) -> Summary | None:
        self._collect()
        return self._reporter.summary()

    def close(self, status: Status, *, prints: bool) -> Summary | None:
        """Waits for neither the device nor other ranks, since an exception may be on its way."""
        instruments = self.instruments
        self._collect()
        self._fuses.fuse("taking the timer off").run(instruments.attached.close)
        instruments.recorder.close()
        instruments.fuse.run(instruments.poll)  # Which tells of a failure in closing
        self._rounds_fuse.run(self._rounds.stop)
        self._collect()
        self._books.status = status
        return self._reporter.close(self.before_printing, prints=prints)

    def _start_saver(self, destination: Destination) -> Saver | None:
        if not destination.dirpath:
            return None
        folder, recorder = RunFolder(destination.dirpath), self.instruments.recorder
        columns, calls = self.instruments.regions.column_names, self.instruments.host_calls
        self._journal = Journal(
            folder, recorder, destination.run_id, self._rank, columns, lambda: calls.payers
        )
        return Saver(folder, self._save_own_file, self._fuses)

    def _save_own_file(self) -> None:
        if self._journal and (totals := self._books_fuse.run(self._books.own_totals)):
            self._journal.save(totals)

    def _collect(self) -> None:
        self._statistics_fuse.run(self._books.collect)

    def _prepare_errand(self) -> Errand:
        self.before_errand()
        self._collect()
        return self._reporter.prepare_errand()
