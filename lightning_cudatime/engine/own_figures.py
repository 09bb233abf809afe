"""One rank's own figures, from its instruments."""

from __future__ import annotations

import socket
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import torch

from lightning_cudatime._core import OPENING_ITERATIONS
from lightning_cudatime.marks.cores import allowed_cores
from lightning_cudatime.marks.host_calls import DEVICE_WAIT
from lightning_cudatime.marks.inputs import StockShares
from lightning_cudatime.marks.instruments import Instruments
from lightning_cudatime.marks.readings import Readings
from lightning_cudatime.phases import LOADER_START, NAMES, SECONDS_PER_NANOSECOND, SeriesKey
from lightning_cudatime.statistics.host_costs import HostCosts
from lightning_cudatime.statistics.noise import noise_of
from lightning_cudatime.statistics.rank_report import RankReport, StageReport, Work
from lightning_cudatime.statistics.tally import (
    GPU_BUSY,
    Key,
    Series,
    Statistic,
    Tally,
    iterations_in,
    sums_of,
)
from lightning_cudatime.statistics.unsteady import Unsteady, count_warm_up, find_unsteady
from lightning_cudatime.statistics.windows import TimedStall, timed_stalls, window_of
from lightning_cudatime.summary import HostCost, LoaderStart, Window
from lightning_cudatime.words import as_unicode

T = TypeVar("T")

# Rank 0 reports all its host costs, as it has the loggers and the bar. The others keep it short.
_MOST_REPORTED_COSTS = 4


class OwnFigures:
    def __init__(self, instruments: Instruments) -> None:
        self._instruments = instruments
        self._recorder, self._rank = instruments.recorder, instruments.place.rank
        self._column_names = instruments.regions.column_names
        self._host_costs = HostCosts(self._rank, lambda: instruments.host_calls.payers)
        self._openings: dict[SeriesKey, list[dict[str, int]]] = {}
        self._warm_ups: dict[str, dict[SeriesKey, int]] = {}  # By stage, as last reported
        self.tally = Tally()

    def collect(self) -> Tally:
        """Takes over what the recorder has finished, and returns that."""
        periods = self._recorder.take_periods()
        self._host_costs.add(periods)
        fresh = Tally.of(periods, self._column_names)
        self.tally.add(fresh.items())
        return fresh

    def take_gauges(self, ended: Iterable[SeriesKey]) -> Tally:
        """What has been read in the epoch of each of those series."""
        tally = Tally()
        for series in ended if self._instruments.is_cuda else ():
            warm_up = count_warm_up(self._opening(series))
            share, _ = self._gpu_busy(self._instruments.gpu.take_epoch(series, warm_up))
            tally[Key(*series, "gauges", GPU_BUSY)] = Statistic.of_share(share)
        return tally

    def report(self) -> RankReport:
        instruments, device = self._instruments, self._instruments.place.device
        model = f" {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
        stages = {stage: self._report(stage, it) for stage, it in self.tally.by_stage().items()}
        counts_flops = any("flops" in report.work.amounts for report in stages.values())
        return RankReport(
            rank=self._rank,
            host=as_unicode(socket.gethostname()),
            device=f"{device}{model}",
            cores=allowed_cores(),
            age=instruments.age(),
            peak_flops=self._peak_flops if counts_flops else None,
            hider_of_waits=instruments.hider_of_waits,
            missed_regions=self._recorder.missed_regions(),
            stages=stages,
            failures=instruments.place.fuses.causes,
            card=instruments.gpu.card,
        )

    def costs_outside_iterations(self) -> list[HostCost]:
        costs = self._host_costs.outside_iterations(self._recorder.outside_calls())
        return [cost for cost in costs if (cost.kind, cost.name) != DEVICE_WAIT]

    def stalls(self, stage: str, steady: Window | None) -> list[TimedStall]:
        """Those of `steady`, which is of the last report, one by one."""
        if not (steady and steady.stalls):
            return []
        digests = [self._recorder.digest(*warm_up) for warm_up in self._warm_ups[stage].items()]
        payers = self._instruments.host_calls.payers
        return timed_stalls(digests, payers, has_bursts=steady.has_bursts)

    @cached_property
    def _peak_flops(self) -> int | None:
        return self._instruments.place.fuses.fuse("MFU").run(self._instruments.find_peak_flops)

    def _report(self, stage: str, series: Series) -> StageReport:
        loaders = self._unsteady(stage)
        warm_ups = {key: found.warm_up_iterations for key, found in loaders.items()}
        self._warm_ups[stage] = warm_ups
        unsteady, work = Unsteady.total(loaders.values()), self._instruments.work.work
        most_costs = _MOST_REPORTED_COSTS if self._rank else None
        readings = self._instruments.gpu.steady(warm_ups.items())
        steady, recent = self._windows(stage, warm_ups, readings)
        gpu_busy, gpu_busy_reason = self._gpu_busy(readings)
        return StageReport(
            iterations=iterations_in(series.device),
            dropped=iterations_in(series.dropped),
            device=sums_of(series.device),
            host=sums_of(series.host),
            unsteady=unsteady,
            noise=self._noise(warm_ups),
            loader_start=self._loader_start(stage, unsteady),
            host_costs=self._host_costs.in_stage(stage)[:most_costs],
            work=Work.total(Work(*work(series)) for series in warm_ups),
            steady_work=Work.total(Work(*work(*warm_up)) for warm_up in warm_ups.items()),
            input=self._instruments.inputs[stage].input(),
            steady=steady,
            recent=recent,
            gpu_busy=gpu_busy,
            gpu_busy_reason=gpu_busy_reason,
        )

    def _unsteady(self, stage: str) -> dict[SeriesKey, Unsteady]:
        # The opening is cut, as the recorder may have finished more since the last collection.
        return {
            key: find_unsteady(it.device, self._opening(key)[: iterations_in(it.device)])
            for key, it in self.tally.by_series().items()
            if key[0] == stage
        }

    def _loader_start(self, stage: str, unsteady: Unsteady) -> LoaderStart:
        outside = [
            cost
            for cost in self.costs_outside_iterations()
            if (cost.kind, cost.name) == ("loader_start", stage)
        ]
        fetches = [
            statistic
            for key, statistic in self.tally.items()
            if (key.stage, key.measure, key.name) == (stage, "device", NAMES[LOADER_START])
        ]
        inside = unsteady.loader_start * SECONDS_PER_NANOSECOND
        longest_inside = max((fetch.max * SECONDS_PER_NANOSECOND for fetch in fetches), default=0)
        return LoaderStart(
            rank=self._rank,
            outside_iterations=sum(cost.sum for cost in outside),
            inside_iterations=inside,
            times=max((fetch.count for fetch in fetches), default=0),
            longest=max([min(longest_inside, inside), *(cost.max for cost in outside)]),
        )

    def _windows(
        self, stage: str, warm_ups: dict[SeriesKey, int], readings: Readings
    ) -> tuple[Window | None, Window | None]:
        """The steady iterations, and the recent ones."""
        instruments, recorder = self._instruments, self._recorder
        inputs, payers = instruments.inputs[stage], instruments.host_calls.payers
        whole = [recorder.digest(*warm_up) for warm_up in warm_ups.items()]
        steady = window_of(whole, payers, inputs.input().workers)
        stocks = inputs.stock_shares()
        core_waits = instruments.core_wait.shares() if instruments.core_wait else (None, None)
        steady = steady and self._completed(steady, stocks[0], core_waits[0], readings)
        if len(warm_ups) != 1:  # One loader's latest iterations are not like the whole of several.
            return steady, None
        ((series, warm_up),) = warm_ups.items()
        latest = recorder.recent_digest(series, warm_up)
        if recent := latest and window_of([latest], payers, inputs.input().workers):
            count = iterations_in(self.tally.by_series()[series].device)
            readings = instruments.gpu.since(series, count - recent.iterations)
            return steady, self._completed(recent, stocks[1], core_waits[1], readings)
        return steady, None

    def _completed(
        self, window: Window, stock: StockShares, core_wait: float | None, readings: Readings
    ) -> Window:
        return replace(
            window,
            stocked=stock.stocked,
            awaits_pinning=stock.awaits_pinning,
            core_wait=core_wait,
            gpu=readings.use(is_known=self._gpu_busy(readings)[0] is not None),
        )

    def _gpu_busy(self, readings: Readings) -> tuple[float | None, str | None]:
        """The share, or else why it is not known."""
        obstacle = self._instruments.gpu.obstacle or readings.obstacle()
        return (None, obstacle) if obstacle else (readings.busy_share(), None)

    def _noise(self, warm_ups: dict[SeriesKey, int]) -> dict[str, float]:
        loaders = (self._recorder.steady_blocks(*warm_up) for warm_up in warm_ups.items())
        return self._named(noise_of([[(it.count, it.sum) for it in blocks] for blocks in loaders]))

    def _opening(self, key: SeriesKey) -> list[dict[str, int]]:
        if len(self._openings.get(key, ())) < OPENING_ITERATIONS:
            self._openings[key] = list(map(self._named, self._recorder.opening(key)))
        return self._openings[key]

    def _named(self, times: dict[int, T]) -> dict[str, T]:
        return {self._column_names[column]: length for column, length in times.items()}
