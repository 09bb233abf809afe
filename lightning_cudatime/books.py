"""What one rank knows of the run: its own statistics, and all ranks' up to their last meeting."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from functools import cached_property
from threading import RLock
from typing import TYPE_CHECKING, TypeVar

import torch

from lightning_cudatime import probes
from lightning_cudatime._core import OPENING_ITERATIONS
from lightning_cudatime.clocks import Timebase
from lightning_cudatime.cores import allowed_cores
from lightning_cudatime.failures import Fuse
from lightning_cudatime.noise import noise_of
from lightning_cudatime.phases import LOADER_START, NAMES, SECONDS_PER_NANOSECOND, SeriesKey
from lightning_cudatime.rank_report import RankReport, StageReport, Work
from lightning_cudatime.statistics import Series, Tally, iterations_in, sums_of
from lightning_cudatime.storage.records import Totals
from lightning_cudatime.summarizing import OwnRun, Snapshot
from lightning_cudatime.summary import LoaderStart, Status, Window
from lightning_cudatime.timing import RankTiming
from lightning_cudatime.unsteady import Unsteady, find_unsteady
from lightning_cudatime.windows import TimedStall, timed_stalls, window_of
from lightning_cudatime.words import as_unicode

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

T = TypeVar("T")

# Rank 0 reports all its host costs, as it has the loggers and the bar. The others keep it short.
_MOST_REPORTED_COSTS = 4


class Books:
    """The saver's thread reads them too. The lock is never held over a write or a collective."""

    def __init__(
        self,
        trainer: Trainer,
        run_id: str,
        timebase: Timebase,
        timing: RankTiming,
        column_names: Sequence[str],
    ) -> None:
        self._trainer = trainer
        self._run_id = run_id
        self._recorder, self._is_cuda = timebase.recorder, timebase.is_cuda
        self._timing = timing
        self._column_names = column_names
        self._lock = RLock()
        self._own, self._own_epoch = Tally(), Tally()
        self._shared, self._shared_epoch = Tally(), Tally()
        self._unshared, self._offered = Tally(), Tally()
        self._reports: dict[int, RankReport] = {}
        self._openings: dict[SeriesKey, list[dict[str, int]]] = {}
        self.status: Status = "running"

    def collect(self) -> None:
        """Takes over what the recorder has finished."""
        with self._lock:
            periods = self._recorder.take_periods()
            self._timing.host_calls.add(periods)
            fresh = Tally.of(periods, self._column_names)
            for tally in (self._own, self._own_epoch, self._unshared):
                tally.add(fresh.items())

    def offer(self) -> Tally:
        """What the other ranks do not know yet. Nothing collected from now on changes it."""
        with self._lock:
            self._offered.add(self._unshared.items())
            self._unshared = Tally()
            return self._offered

    def add_shared(self, merged: Tally, reports: Sequence[RankReport]) -> None:
        """`merged` is all ranks' offers."""
        with self._lock:
            self._offered = Tally()
            for tally in (self._shared, self._shared_epoch):
                tally.add(merged.items())
            self._reports |= {report.rank: report for report in reports}

    def take_epoch(self, stage: str, *, of_all_ranks: bool) -> Tally:
        with self._lock:
            own, shared = self._own_epoch.take(stage), self._shared_epoch.take(stage)
            return shared if of_all_ranks else own

    def own_report(self) -> RankReport:
        device = self._trainer.strategy.root_device
        model = f" {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
        with self._lock:
            stages = {stage: self._report(stage, it) for stage, it in self._own.by_stage().items()}
        counts_flops = any("flops" in report.work.amounts for report in stages.values())
        return RankReport(
            rank=self._trainer.global_rank,
            host=as_unicode(socket.gethostname()),
            device=f"{device}{model}",
            cores=allowed_cores(),
            age=self._recorder.age(),
            peak_flops=self._peak_flops if counts_flops else None,
            hider_of_waits=self._timing.hider_of_waits,
            missed_regions=self._recorder.missed_regions(),
            stages=stages,
        )

    def snapshot(self) -> Snapshot:
        """Shares nothing that changes, so that any thread may sum it up."""
        with self._lock:
            own = self._own_run()
            everything = Tally(self._shared).add(self._offered.items()).add(self._unshared.items())
            return Snapshot(own, everything, self._reports | {own.rank: self.own_report()})

    def own_totals(self) -> Totals:
        """Up to the last mark that the device has passed, whatever the training thread is at."""
        with self._lock:
            self._recorder.read_finished_marks()
            self.collect()
            own, report = self._own_run(), self.own_report()
            stalls = {stage: self._stalls(stage, it.steady) for stage, it in report.stages.items()}
            column, since = self._recorder.position()
            return Totals(own, report, stalls, None if column is None else NAMES[column], since)

    def _own_run(self) -> OwnRun:
        return OwnRun(
            id=self._run_id,
            status=self.status,
            clock="cuda" if self._is_cuda else "host",
            world_size=self._trainer.world_size,
            rank=self._trainer.global_rank,
            wall=self._recorder.age(),
            startup=self._recorder.startup(),
            stages=self._own.by_stage(),
            outside=self._timing.host_calls.costs_outside_iterations(),
            is_ahead_of_others=bool(self._offered or self._unshared),
            validation_schedule=probes.validation_schedule(self._trainer),
        )

    @cached_property
    def _peak_flops(self) -> int | None:
        return Fuse("MFU", self._trainer.global_rank).run(probes.peak_flops, self._trainer)

    def _report(self, stage: str, series: Series) -> StageReport:
        rank, host_calls = self._trainer.global_rank, self._timing.host_calls
        loaders = self._unsteady(stage)
        warm_ups = {key: found.warm_up_iterations for key, found in loaders.items()}
        unsteady, work = sum(loaders.values(), Unsteady()), self._timing.work.work
        steady, recent = self._windows(stage, warm_ups)
        return StageReport(
            iterations=iterations_in(series.device),
            dropped=iterations_in(series.dropped),
            device=sums_of(series.device),
            host=sums_of(series.host),
            unsteady=unsteady,
            noise=self._noise(warm_ups),
            loader_start=self._loader_start(stage, unsteady),
            host_costs=host_calls.costs_in(stage)[: _MOST_REPORTED_COSTS if rank else None],
            work=Work.total(map(work, warm_ups)),
            steady_work=Work.total(work(*warm_up) for warm_up in warm_ups.items()),
            input=self._timing.inputs[stage].input(),
            steady=steady,
            recent=recent,
        )

    def _unsteady(self, stage: str) -> dict[SeriesKey, Unsteady]:
        # The opening is cut, as the recorder may have finished more since the last collection.
        return {
            key: find_unsteady(it.device, self._opening(key)[: iterations_in(it.device)])
            for key, it in self._own.by_series().items()
            if key[0] == stage
        }

    def _loader_start(self, stage: str, unsteady: Unsteady) -> LoaderStart:
        outside = [
            cost
            for cost in self._timing.host_calls.costs_outside_iterations()
            if (cost.kind, cost.name) == ("loader_start", stage)
        ]
        fetches = [
            statistic
            for key, statistic in self._own.items()
            if (key.stage, key.measure, key.name) == (stage, "device", NAMES[LOADER_START])
        ]
        inside = unsteady.loader_start * SECONDS_PER_NANOSECOND
        longest_inside = max((fetch.max * SECONDS_PER_NANOSECOND for fetch in fetches), default=0)
        return LoaderStart(
            rank=self._trainer.global_rank,
            outside_iterations=sum(cost.sum for cost in outside),
            inside_iterations=inside,
            times=max((fetch.count for fetch in fetches), default=0),
            longest=max([min(longest_inside, inside), *(cost.max for cost in outside)]),
        )

    def _windows(
        self, stage: str, warm_ups: dict[SeriesKey, int]
    ) -> tuple[Window | None, Window | None]:
        """The steady iterations, and the recent ones."""
        timing, recorder, inputs = self._timing, self._recorder, self._timing.inputs[stage]
        whole = [recorder.digest(*warm_up) for warm_up in warm_ups.items()]
        # One loader's latest iterations would not be like the whole of several.
        latest = recorder.recent_digest(*next(iter(warm_ups.items()))) if len(whole) == 1 else None
        core_waits = timing.core_wait.shares() if timing.core_wait else (None, None)
        steady, recent = (
            window_of(digests, timing.host_calls.payers, inputs.input().workers, stocked, core_wait)
            for digests, stocked, core_wait in zip(
                (whole, [latest] if latest else []),
                inputs.stocked_shares(),
                core_waits,
                strict=True,
            )
        )
        return steady, recent

    def _stalls(self, stage: str, steady: Window | None) -> list[TimedStall]:
        if not (steady and steady.stalls):
            return []
        loaders = self._unsteady(stage).items()
        digests = [self._recorder.digest(key, found.warm_up_iterations) for key, found in loaders]
        return timed_stalls(digests, self._timing.host_calls.payers, has_bursts=steady.has_bursts)

    def _noise(self, warm_ups: dict[SeriesKey, int]) -> dict[str, float]:
        loaders = (self._recorder.steady_blocks(*warm_up) for warm_up in warm_ups.items())
        return self._named(noise_of([[(it.count, it.sum) for it in blocks] for blocks in loaders]))

    def _opening(self, key: SeriesKey) -> list[dict[str, int]]:
        if len(self._openings.get(key, ())) < OPENING_ITERATIONS:
            self._openings[key] = list(map(self._named, self._recorder.opening(key)))
        return self._openings[key]

    def _named(self, times: dict[int, T]) -> dict[str, T]:
        return {self._column_names[column]: length for column, length in times.items()}
