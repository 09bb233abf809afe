"""What one rank knows of the run: its own figures, and all ranks' up to their last meeting."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from threading import RLock

from lightning_cudatime.engine.own_figures import OwnFigures
from lightning_cudatime.marks.instruments import Instruments
from lightning_cudatime.phases import NAMES
from lightning_cudatime.ranks.collectives import backend
from lightning_cudatime.statistics.rank_report import PackedReport, RankReport, unpack_reports
from lightning_cudatime.statistics.tally import Tally
from lightning_cudatime.storage.records import Totals
from lightning_cudatime.summarizing.summarize import OwnRun, Snapshot
from lightning_cudatime.summary import Method, Status


class Books:
    """The saver's thread reads them too. The lock is never held over a write or a collective."""

    def __init__(self, instruments: Instruments, run_id: str, method: Method) -> None:
        self._instruments, self._recorder = instruments, instruments.recorder
        self._run_id, self._method = run_id, method
        self._backend = backend() if instruments.place.world_size > 1 else None
        self._lock = RLock()
        self._own, self._own_epoch = OwnFigures(instruments), Tally()
        self._shared, self._shared_epoch = Tally(), Tally()
        self._unshared, self._offered = Tally(), Tally()
        self._reports: Sequence[PackedReport] = []
        self.status: Status = "running"

    def collect(self) -> None:
        """Up to the last mark that the device has passed."""
        with self._lock:
            self._recorder.read_finished_marks()
            fresh = self._own.collect()
            for tally in (self._own_epoch, self._unshared):
                tally.add(fresh.items())

    def add_gauges(self, stages: Sequence[str]) -> None:
        with self._lock:
            ended = [series for series in self._own_epoch.by_series() if series[0] in stages]
            gauges = self._own.take_gauges(ended)
            for tally in (self._own_epoch, self._unshared):
                tally.add(gauges.items())

    def offer(self) -> Tally:
        """What the other ranks do not know yet. Nothing collected from now on changes it."""
        with self._lock:
            self._offered.add(self._unshared.items())
            self._unshared = Tally()
            return self._offered

    def add_shared(self, merged: Tally, reports: Sequence[PackedReport]) -> None:
        """`merged` is all ranks' offers."""
        with self._lock:
            self._offered, self._reports = Tally(), reports
            for tally in (self._shared, self._shared_epoch):
                tally.add(merged.items())

    def take_epoch(self, stages: Sequence[str], *, of_all_ranks: bool) -> Tally:
        with self._lock:
            own, shared = self._own_epoch.take(stages), self._shared_epoch.take(stages)
            return shared if of_all_ranks else own

    def own_report(self) -> RankReport:
        with self._lock:
            return self._own.report()

    def snapshot(self) -> Snapshot:
        """Shares nothing that changes, so that any thread may sum it up."""
        with self._lock:
            everything = Tally(self._shared).add(self._offered.items()).add(self._unshared.items())
            reports = chain(unpack_reports(self._reports), [self._own.report()])
            return Snapshot(self._own_run(), everything, reports)

    def own_totals(self) -> Totals:
        """For the saver's thread, whatever the training thread is at."""
        self._recorder.wait_for_driver()
        with self._lock:
            self.collect()
            own, report = self._own_run(), self._own.report()
            stalls = {name: self._own.stalls(name, it.steady) for name, it in report.stages.items()}
            column, since = self._recorder.phase(), self._recorder.last_boundary()
            return Totals(own, report, stalls, None if column is None else NAMES[column], since)

    def _own_run(self) -> OwnRun:
        instruments = self._instruments
        return OwnRun(
            id=self._run_id,
            method=self._method,
            status=self.status,
            clock="cuda" if instruments.is_cuda else "host",
            world_size=instruments.place.world_size,
            rank=instruments.place.rank,
            wall=instruments.age(),
            startup=self._recorder.startup(),
            stages=self._own.tally.by_stage(),
            outside=self._own.costs_outside_iterations(),
            is_ahead_of_others=bool(self._offered or self._unshared),
            validation_schedule=instruments.validation_schedule,
            backend=self._backend,
            step_settings=instruments.step_settings,
        )
