"""Makes a run's summary, and gets it to the run folder and the terminal: live, and at the end."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import inf

from lightning_cudatime import streams
from lightning_cudatime.analysis import analyze
from lightning_cudatime.analysis.diagnose import is_urgent
from lightning_cudatime.analysis.summarize import summarize
from lightning_cudatime.analysis.traces.traced import is_answered
from lightning_cudatime.distributed.exchange import Exchange
from lightning_cudatime.distributed.reduction import Reducer
from lightning_cudatime.failures import (
    EXCHANGE,
    FINDING_THE_FOLDER,
    NVML,
    PRINTING,
    SAVING,
    SUMMARY,
)
from lightning_cudatime.measure.session import Session
from lightning_cudatime.measure.snapshot import take_snapshot
from lightning_cudatime.model.schema import RankSnapshot, Summary
from lightning_cudatime.model.traces import Tracing
from lightning_cudatime.options import Options
from lightning_cudatime.reports.table import as_text, news_as_text
from lightning_cudatime.running.monitor import BlockingCall
from lightning_cudatime.running.saver import Saver
from lightning_cudatime.storage import names

# Gaps between live summaries double from the first up to the interval.
_FIRST_SECONDS, _INTERVAL_SECONDS = 10.0, 20.0
_INTERVAL_SECONDS_PER_RANK = 0.15  # Rank 0 holds the GIL for under a millisecond a rank.
# The others take their turn a little before rank 0, so that it finds figures of the same moment.
_HEAD_START_SECONDS = 3.0
_MOST_SECONDS_TO_WAIT = 1.0  # For the driver, NVML or the store
_MOST_SECONDS_FOR_ANSWERS = 60.0

# A finding above this share is printed during the run, once it has been seen so many times. What
# has happened once, such as a warm-up, may yet dwindle to nothing.
_SHARE_TO_ANNOUNCE, _LEAST_TIMES_TO_ANNOUNCE = 0.2, 2

# For more, the summary takes over half a second. The monitor and the run's end still make it.
_MOST_RANKS_TO_SUM_UP_EPOCHS = 1024
# After so many, one epoch a second on average, or a run of tiny epochs would do little else.
_FREE_EPOCHS = 8


class Reporter:
    def __init__(
        self, session: Session, reducer: Reducer | None, dirpath: str | None, options: Options
    ) -> None:
        """Without other ranks there is no `reducer`. `dirpath` may be a logger's."""
        self._session, self._reducer, self._failures = session, reducer, session.failures
        identity = session.identity
        self._leads = identity.rank == 0
        self._prints = options.print_summary and self._leads
        self._saver = (
            self._failures.run(FINDING_THE_FOLDER, Saver, session, dirpath) if dirpath else None
        )
        self.folder = self._saver.folder if self._saver else None
        self.latest: Summary | None = None
        self._has_dirpath = options.dirpath is not None
        self.exchange = Exchange(identity.id, identity.world_size) if identity.backend else None
        self.store = BlockingCall(self._failures, EXCHANGE)
        self._driver, self._nvml = BlockingCall(self._failures), BlockingCall(self._failures, NVML)
        self._rounds: Iterator[float] | None = None
        self._next_round = 0.0
        self._tracing: Tracing | None = None
        self._hurries_until = 0.0
        self._told: set[tuple[object, ...]] = set()
        self._summed_up_epochs = 0
        self._has_ended = self._is_hurried = False
        self.before_printing: Callable[[], object] = lambda: None

    def snapshot(self) -> RankSnapshot | None:
        return self._failures.run(SUMMARY, take_snapshot, self._session)

    def summary(self, own: RankSnapshot | None) -> Summary | None:
        if not own:
            return None
        snapshots = [own, *(self.exchange.latest if self.exchange else ())]
        reduced = self._reducer.reduced() if self._reducer else None
        if summary := self._failures.run(SUMMARY, analyze, snapshots, reduced):
            self.latest = summary
            return summary
        summary = self._failures.run(SUMMARY, summarize, snapshots, reduced)
        note = "There are no findings, because the diagnosis has failed."
        return summary and replace(summary, notes=[*summary.notes, note])

    def finish_epoch(self) -> None:
        is_small = self._session.identity.world_size <= _MOST_RANKS_TO_SUM_UP_EPOCHS
        is_due = self._summed_up_epochs < _FREE_EPOCHS + self._session.recorder.age() / 1e9
        if self._saver and self._leads and is_small and is_due and (own := self._worth_saving()):
            self._summed_up_epochs += 1
            self._saver.save(own, self.summary(own), whole=False)
            self._saver.wait_briefly()

    def finish(self, error: BaseException | None) -> Summary | None:
        self._has_ended = True
        # Only the error's type is kept, since its message may hold the user's data.
        ending = ("finished", None) if error is None else ("interrupted", type(error).__name__)
        own = self._failures.run(SUMMARY, take_snapshot, self._session, *ending)
        summary = self._failures.run(SUMMARY, self.summary, own)
        if self._saver and own and (self._has_dirpath or not _is_one_prediction(own)):
            self._failures.run(SAVING, self._saver.save, own, summary if self._leads else None)
            self._failures.run(SAVING, self._saver.wait_at_the_end, own)
        # The table would be in a traceback's way.
        has_traceback = not isinstance(error, KeyboardInterrupt | SystemExit | None)
        is_told = own and not _is_one_prediction(own) and self._prints and not has_traceback
        if is_told and summary and (summary.stages or summary.hangs):  # The Tuner's have none.
            self._failures.run(PRINTING, self._print, summary)
        return summary

    def hurry(self) -> None:
        """Has the next tick sum the run up."""
        self._is_hurried = self._leads

    # The monitor's tasks

    def read_card(self) -> None:
        if self._session.is_cuda:
            self._nvml.start(read=self._session.gpu.read)
            self._nvml.wait(_MOST_SECONDS_TO_WAIT)

    def catch_up(self) -> None:
        """Reads the finished marks, unless the driver is held, as by a hung collective."""
        recorder = self._session.recorder
        if not self._driver.wait(0):  # The last question still has no answer.
            return
        if self._session.is_cuda:
            self._driver.start(wait=recorder.wait_for_driver)
        if self._driver.wait(_MOST_SECONDS_TO_WAIT):
            recorder.read_finished_marks()

    def save(self) -> None:
        if self._saver and self._saver.is_due():
            self.catch_up()
            if own := self._worth_saving():
                self._saver.save(own)

    def keep_current(self) -> None:
        """Now and then, the other ranks send their snapshots and rank 0 sums all up."""
        is_hurried, self._is_hurried = self._is_hurried, False
        if not (self._is_round_due() | self._awaits_traces() | is_hurried):
            return
        if self.exchange and self._leads:
            self.store.start(receive=self.exchange.receive)
            self.store.wait(_MOST_SECONDS_TO_WAIT)
        self.catch_up()
        if not (own := self.snapshot()):
            return
        if self.exchange and not self._leads:
            self.store.start(send=partial(self.exchange.send, own))
        elif (self._prints or (self._saver and self._leads)) and (summary := self.summary(own)):
            if self._saver:
                self._saver.save(own, summary, whole=self._saver.folder.is_a_disk)
            if self._prints:
                self._announce(summary)

    def _worth_saving(self) -> RankSnapshot | None:
        own = self.snapshot()
        return own if own and (self._has_dirpath or not _is_one_prediction(own)) else None

    def _awaits_traces(self) -> bool:
        """A trace's answer is passed on at once. Rank 0 then looks for the others' at each tick."""
        tracing, now = self._session.tracer.result, self._session.recorder.age() / 1e9
        if tracing is not self._tracing:
            self._tracing = tracing
            self._hurries_until = now + _MOST_SECONDS_FOR_ANSWERS * self._leads
            return True
        is_done = not (tracing and self.latest) or is_answered(self.latest, tracing.order.id)
        return now < self._hurries_until and not is_done

    def _is_round_due(self) -> bool:
        recorder, identity = self._session.recorder, self._session.identity
        if recorder.startup() is None or (now := recorder.age() / 1e9) < self._next_round:
            return False
        is_first = self._rounds is None
        self._rounds = self._rounds or round_times(now, identity.rank, identity.world_size)
        self._next_round = next(time for time in self._rounds if time > now)
        return not is_first

    def _announce(self, summary: Summary) -> None:
        news = {
            finding.subject: finding
            for finding in summary.findings
            if (finding.share > _SHARE_TO_ANNOUNCE or is_urgent(finding))
            and finding.evidence.get("times", inf) >= _LEAST_TIMES_TO_ANNOUNCE
            and finding.subject not in self._told
            # A hang has been printed by the rank that found it.
            and "groups" not in finding.evidence
        }
        if news and not self._has_ended:
            self._told.update(news)
            if self._saver:
                self._saver.wait_briefly()
            text = news_as_text(summary, news.values(), *self._pointer(summary))
            self._failures.run(PRINTING, streams.write, sys.stdout, text)

    def _print(self, summary: Summary) -> None:
        self.before_printing()
        streams.write(sys.stdout, as_text(summary, *self._pointer(summary)))

    def _pointer(self, summary: Summary) -> list[str]:
        """A line that says where the run's figures are, if they have been saved."""
        if not (self.folder and self.folder.has_summary):
            return []
        # In a dirpath, a later run takes summary.json over. A rank's file always names its own run.
        name = names.rank_file(summary.id, 0) if self._has_dirpath else names.SUMMARY
        path = f"{self.folder.dirpath}/{name}"
        report = f"lightning-cudatime report {shlex.quote(path)}"
        if summary.status == "interrupted" and summary.world_size > 1:
            return [f"For all ranks' figures: {report}"]  # Only their files have their last epoch.
        return [f"All figures: {report} --json" if self._has_dirpath else f"All figures: {path}"]


def _is_one_prediction(own: RankSnapshot) -> bool:
    """Forecasting libraries and servers call `predict` thousands of times, for one batch each."""
    batches = sum(stage.iterations + stage.dropped for stage in own.stages.values())
    return own.method == "predict" and batches <= 1 and own.wall * 1e-9 < _FIRST_SECONDS


def round_times(first_batch: float, rank: int, world_size: int) -> Iterator[float]:
    interval = max(_INTERVAL_SECONDS, _INTERVAL_SECONDS_PER_RANK * world_size)
    seconds = _FIRST_SECONDS
    while True:
        yield first_batch + seconds - _HEAD_START_SECONDS * (rank > 0)
        seconds += min(seconds, interval)
