"""All that measures one rank's loop, whoever drives it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from time import sleep
from typing import Any, NamedTuple

import torch

from lightning_cudatime import _core
from lightning_cudatime.failures import Fuse, FuseBox, warn
from lightning_cudatime.marks.clocks import Timebase
from lightning_cudatime.marks.cores import CoreWait
from lightning_cudatime.marks.gpu_gauge import GpuGauge
from lightning_cudatime.marks.gradients import Gradients
from lightning_cudatime.marks.host_calls import DEVICE_WAIT, HostCalls
from lightning_cudatime.marks.inputs import InputWatch
from lightning_cudatime.marks.regions import Regions
from lightning_cudatime.marks.work import WorkCounter
from lightning_cudatime.options import Options
from lightning_cudatime.summary import StepSettings

_DRAIN_INTERVAL_SECONDS = 2e-4
# Iterations that are shorter than this share one look at the device, which costs less apiece.
_LOOK_INTERVAL_NANOSECONDS = 50_000_000


class Place(NamedTuple):
    rank: int
    world_size: int
    device: torch.device
    fuses: FuseBox


class Instruments:
    """Makes no collective, so it may fail on one rank alone. That blows `fuse`."""

    def __init__(
        self, place: Place, timebase: Timebase, options: Options, model: object, fuse: Fuse
    ) -> None:
        self.place, self.fuse = place, fuse
        self.recorder, self.is_cuda = timebase.recorder, timebase.is_cuda
        self.age = self.recorder.age
        self.next_look = 0  # The age from which the loop should `look` again
        self.regions = Regions(self.recorder, place.fuses)
        self.host_calls = HostCalls(self.recorder)
        self.gradients = Gradients(self.recorder, fuse)
        self.work = WorkCounter(options, model, place.fuses)
        self.gpu, self._cuda_clock = GpuGauge(self.recorder, place.fuses), timebase.cuda_clock
        can_pin = self.is_cuda or place.device.type == "cuda"
        self.inputs: dict[str, InputWatch] = defaultdict(partial(InputWatch, can_pin=can_pin))
        self.input_fuse = place.fuses.fuse("describing the loaders and their batches")
        self.core_wait: CoreWait | None = None
        self.attached = ExitStack()  # All that must come off when the run ends

        # What only the loop's driver can tell
        self.hider_of_waits: str | None = None
        self.validation_schedule: dict[str, int | float | str | None] = {}
        self.step_settings = StepSettings()
        self.find_peak_flops: Callable[[], int | None] = lambda: None

    def attach(self) -> None:
        self.attached.enter_context(self.host_calls.hearing_collections())
        self.attached.enter_context(self.regions.running())
        self.attached.callback(self.gradients.follow, None)
        if self._cuda_clock:
            self.attached.callback(self.gpu.start(self._cuda_clock))
        self.poll()

    def enter_loop(self, stage: str, loaders: Iterable[Any]) -> InputWatch:
        self.next_look = 0
        self.core_wait = self.core_wait or CoreWait()
        self.input_fuse.run(self.inputs[stage].start_loop, loaders)
        return self.inputs[stage]

    def look(self) -> list[_core.Row]:
        self.next_look = self.age() + _LOOK_INTERVAL_NANOSECONDS
        return self.poll()

    def poll(self) -> list[_core.Row]:
        try:
            return self.recorder.poll()
        except _core.ClockError as error:
            self.place.fuses.note("timing the GPU", str(error))
            warn(
                f"the GPU cannot be timed on rank {self.place.rank}: {error}. Training goes on, "
                "and this rank's further iterations count as dropped. Where no GPU time is left to "
                "give them, monitors get host times; loggers never do."
            )
            return self.recorder.poll()

    def wait_for_device(self) -> None:
        """Until it has passed the last mark."""
        self.recorder.read_finished_marks()
        while self.recorder.pending():
            with self.host_calls.watch(DEVICE_WAIT):
                sleep(_DRAIN_INTERVAL_SECONDS)  # Unlike a wait in the driver, this heeds Ctrl-C.
            self.recorder.read_finished_marks()
        self.work.read_from_device()
