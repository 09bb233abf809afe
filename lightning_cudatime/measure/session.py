"""All that measures one rank's run, whichever framework drives it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from time import sleep
from typing import Any, NamedTuple

import torch

from lightning_cudatime import _core
from lightning_cudatime.failures import STACKS, THE_REST, TRACING, WORKERS, Domain, Failures, warn
from lightning_cudatime.measure.clocks import Timebase
from lightning_cudatime.measure.forecast import Forecast
from lightning_cudatime.measure.garbage import COLLECTION, Collections
from lightning_cudatime.measure.gauges import Gauges
from lightning_cudatime.measure.gpu import GpuGauge
from lightning_cudatime.measure.inputs import INPUTS, Inputs
from lightning_cudatime.measure.listener import Event, Listener
from lightning_cudatime.measure.marker import Marker
from lightning_cudatime.measure.regions import Regions
from lightning_cudatime.measure.reviews import Reviews
from lightning_cudatime.measure.sampler import Labels
from lightning_cudatime.measure.stack_store import StackStore
from lightning_cudatime.measure.steady import warm_up_of
from lightning_cudatime.measure.tracer import Tracer
from lightning_cudatime.measure.windows import window_of
from lightning_cudatime.measure.work import WorkCounter
from lightning_cudatime.measure.workers import Workers
from lightning_cudatime.model.hangs import Hang, Standstill
from lightning_cudatime.model.phases import REGION_PREFIX, SECONDS, SeriesKey, is_logged
from lightning_cudatime.model.schema import UNKNOWN_STEP, Statistic, TimedStall, Totals, Window
from lightning_cudatime.model.statistics import share_as_statistic
from lightning_cudatime.options import Options

_DRAIN_INTERVAL_SECONDS = 2e-4
# Iterations that are shorter than this share one poll of the device, which costs less apiece.
_POLL_INTERVAL_NANOSECONDS = 50_000_000

Callee = tuple[str, str]  # The kind and the name of something whose calls take the host's time
# At an epoch's end. It is no cost of its own: the device is still at work on the iterations.
DEVICE_WAIT: Callee = ("wait", "the device")


class Identity(NamedTuple):
    id: str
    method: str
    rank: int
    world_size: int
    device: torch.device
    backend: str | None = None


class Row(NamedTuple):
    """The means of the iterations since the row before, in seconds by phase and region."""

    series: SeriesKey
    step: int
    means: dict[str, float]


class Session:
    """It makes no collective and writes no file, so it may fail on one rank alone."""

    def __init__(
        self,
        identity: Identity,
        timebase: Timebase,
        options: Options,
        model: object,
        failures: Failures,
        steps: Counter[SeriesKey] | None = None,
    ) -> None:
        self.identity, self.failures = identity, failures
        self.recorder, self.is_cuda = timebase.recorder, timebase.cuda_clock is not None
        self.marker = Marker(self.recorder, failures, Counter() if steps is None else steps)
        self.regions = Regions(self.recorder, failures)
        self.work = WorkCounter(options, model, failures)
        self.gpu = GpuGauge(*timebase)
        can_pin = self.is_cuda or identity.device.type == "cuda"
        self.inputs: dict[str, Inputs] = defaultdict(partial(Inputs, can_pin=can_pin))
        self.callees: dict[Callee, int] = {}  # The numbers that the core knows them by
        self.cleanup = ExitStack()  # All that must come off when the run ends
        self.next_poll = 0  # The recorder's age from which the loop should poll again
        self.stacks = StackStore(model)
        self.collections = Collections(self.recorder, self.stacks)
        self.workers = Workers(self.stacks)
        self.gauges = Gauges(self, model)
        self.reviews, self.tracer = Reviews(self), Tracer(self)

        self.hangs: list[Hang] | None = None
        self.standstill: Standstill | None = None
        self.forecast = Forecast(self)

        # What only an adapter can tell
        self.hider_of_waits: str | None = None
        self.validation_schedule: dict[str, int | float | str | None] = {}
        self.stepless: dict[str, int] = {}  # A stage's first iterations that were only fetches
        self.step_settings = UNKNOWN_STEP
        self.find_peak_flops: Callable[[], float | None] = lambda: None

    def start(self) -> None:
        self.cleanup.enter_context(self.regions.running())
        self.cleanup.callback(self.marker.follow, None)
        self.cleanup.enter_context(self.collections.timing(self._number_of(COLLECTION)))
        self.failures.run(WORKERS, self.cleanup.enter_context, self.workers.probing())
        self.cleanup.callback(self.gauges.read)
        self.cleanup.callback(self.gauges.read_allocator)
        self.cleanup.callback(self.reviews.close)
        self.cleanup.callback(self.failures.guard(TRACING, self.tracer.abandon))
        self.gauges.read()
        self.gauges.read_allocator()
        self.poll()

    def listener(
        self,
        on_start: Event | None = None,
        on_stop: Event | None = None,
        callee: Callee | None = None,
        name: str = "",
    ) -> Listener:
        """The callee's call lies inside both events, so that it counts for the right phase."""
        starts, stops = list(filter(None, [on_start])), list(filter(None, [on_stop]))
        if callee:
            number = self._number_of(callee)
            starts.append(self.recorder.bind_enter_call(number))
            stops.insert(0, self.recorder.bind_leave_call(number))
        return Listener(self.failures, starts, stops, name)

    def loader_start(self, stage: str) -> Listener:
        """For a loader that starts outside the iterations."""
        return self.listener(partial(self.workers.expect, stage), callee=("loader_start", stage))

    def whereabouts(self) -> Labels:
        """The phase, the hook and the region that the host is in."""
        (phase, callee, region), names = self.recorder.whereabouts(), self.regions.column_names
        return (
            None if phase is None else names[phase],
            None if callee is None else list(self.callees)[callee][1],
            None if region is None else names[region].removeprefix(REGION_PREFIX),
        )

    def describe_loaders(self, stage: str, loaders: Sequence[Any]) -> Inputs:
        """Call it when a loop over them starts."""
        self.next_poll = 0
        self.workers.expect(stage)
        self.failures.run(STACKS, self.reviews.bursts.resume, stage)
        self.failures.run(INPUTS, self.inputs[stage].start_loop, loaders)
        self.failures.run(INPUTS, self.work.expect, stage, loaders)
        return self.inputs[stage]

    def poll(self) -> list[Row]:
        """Takes in the marks that the device has passed, and gives the rows that are complete."""
        self.next_poll = self.recorder.age() + _POLL_INTERVAL_NANOSECONDS
        try:
            rows = self.recorder.poll()
        except _core.ClockError as error:
            self.failures.note("timing the GPU", str(error))
            warn(
                f"the GPU cannot be timed on rank {self.identity.rank}: {error}. Training goes on, "
                "and this rank's further iterations count as dropped. Where no GPU time is left to "
                "give them, monitors get host times; loggers never do."
            )
            rows = self.recorder.poll()
        return list(map(self._means_of, rows))

    def poll_if_due(self, write_rows: Callable[[], None]) -> None:
        """Inside an iteration. `write_rows` logs what `poll` gives."""
        if self.recorder.age() >= self.next_poll:
            write_rows()
            self.review()

    def review(self) -> None:
        """Call it after each `poll` that is inside an iteration."""
        if stage := self.marker.stage:
            self.failures.run(THE_REST, self.reviews.go_on, stage)

    def wait_for_device(self) -> None:
        """Until it has passed the last mark."""
        self.recorder.read_finished_marks()
        while self.recorder.pending():
            with self.listener(callee=DEVICE_WAIT):
                sleep(_DRAIN_INTERVAL_SECONDS)  # Unlike a wait in the driver, this heeds Ctrl-C.
            self.recorder.read_finished_marks()
        self.work.read_from_device()

    def take_epoch(self, stages: Iterable[str]) -> dict[SeriesKey, Totals]:
        """The iterations of those stages since they were last taken."""
        self.failures.run(STACKS, self.reviews.bursts.end_epoch)
        self.recorder.read_finished_marks()
        parts = (part for stage in stages for part in self.recorder.take_epoch(stage).items())
        epoch = {key: self.named_totals(totals) for key, totals in parts}
        for series in self.recorder.copy_series() if self.is_cuda else ():
            if series.key in epoch:
                readings = self.gpu.take_epoch(series.key, self.warm_up(series))
                if not self.gpu.obstacle(readings):
                    epoch[series.key].gauges["gpu_busy"] = share_as_statistic(readings.busy_share())
        for name, size in self.gauges.peaks().items():
            for totals in epoch.values():
                totals.gauges[name] = Statistic(1, size, size, size)
        return epoch

    def warm_up(self, series: _core.Series) -> int:
        return warm_up_of(series, self.stepless.get(series.key[0], 0))

    def steady_window(
        self, stage: str, loaders: Iterable[_core.Series]
    ) -> tuple[Window | None, list[TimedStall]]:
        digests = [series.digest(self.warm_up(series)) for series in loaders]
        return window_of(digests, list(self.callees), self.inputs[stage].input().workers)

    def recent_window(self, series: _core.Series) -> Window | None:
        digest = series.recent_digest(self.warm_up(series))
        workers = self.inputs[series.key[0]].input().workers
        return window_of([digest], list(self.callees), workers)[0] if digest else None

    def outside_calls(self) -> list[tuple[Callee, bool, Statistic]]:
        """Those outside the iterations, and whether they came before the first."""
        calls, callees = self.recorder.outside_calls().items(), list(self.callees)
        return [(callees[callee], is_early, Statistic(*it)) for (callee, is_early), it in calls]

    def named_totals(self, totals: _core.Totals) -> Totals:
        names, parts = self.regions.column_names, (totals.device, totals.host, totals.dropped)
        return Totals(*({names[i]: Statistic(*it) for i, it in part.items()} for part in parts))

    @cached_property
    def peak_flops(self) -> int | None:
        peak = self.failures.run(Domain("MFU"), self.find_peak_flops)
        return round(peak) if peak else None

    @cached_property
    def device_name(self) -> str:
        device = self.identity.device
        return (
            f"{device} {torch.cuda.get_device_name(device)}"
            if device.type == "cuda"
            else str(device)
        )

    def close(self) -> None:
        """Waits for nothing. Iterations that the device has not finished count as dropped."""
        try:
            self.cleanup.close()
        finally:
            self.recorder.read_finished_marks()
            self.recorder.close()
        self.poll()  # Which tells of a failure in closing

    def _number_of(self, callee: Callee) -> int:
        return self.callees.setdefault(callee, len(self.callees))

    def _means_of(self, row: _core.Row) -> Row:
        names, scale = self.regions.column_names, SECONDS / row.count
        means = {names[i]: total * scale for i, total in row.sum.items() if is_logged(names[i])}
        return Row(row.series, row.step, means)
