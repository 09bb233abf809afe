"""All that is read now and then, and not at marks. The card has a gauge of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer

from lightning_cudatime.failures import STACKS, WORKERS, Domain
from lightning_cudatime.measure import setup
from lightning_cudatime.measure.compiles import CompileGauge
from lightning_cudatime.measure.cores import CoreGauge
from lightning_cudatime.measure.memory import MemoryGauge
from lightning_cudatime.model.schema import Memory, Setup, Tracks

if TYPE_CHECKING:
    from lightning_cudatime.measure.session import Session

_MEMORY, _CORES = Domain("reading the memory"), Domain("reading the cores' use")
_ALLOCATOR = Domain("reading the GPU's allocator")  # A pluggable one has no statistics.
_COMPILES, SETUP = Domain("counting compilations"), Domain("reading the job's settings")

_FIRST_READINGS, _LONGEST_GAP_NANOSECONDS = 32, 35 * 10**8  # A reading takes up to a millisecond.
_ALLOCATOR_GAP_PART = 0.02  # Of the run's age, up to the longest gap
_LEAST_ENTRIES = 8  # That a list must have gained to be named


class Gauges:
    def __init__(self, session: Session, model: object) -> None:
        """Create it on the loop's thread."""
        self._session, self._model, self._run = session, model, session.failures.run
        self.cores = CoreGauge()
        self._memory, self._compiles = MemoryGauge(session.identity.device), CompileGauge()
        self._first_lengths: dict[str, int] | None = None
        self._setup = Setup()
        self._reads = self._last_read = self._next_allocator_read = 0
        self._tracked_stage: str | None = None
        self._optimizers: Sequence[Optimizer] = ()

    def read(self) -> None:
        """On any thread."""
        age, workers = self._session.recorder.age(), self._session.workers
        self._last_read = age
        self._reads += self._session.recorder.startup() is not None
        self._run(WORKERS, workers.read)
        self._run(_CORES, self.cores.read, age, workers.cpu)
        self._run(_MEMORY, self._memory.read_host, age, workers.memory())
        self._run(_COMPILES, self._compiles.read)
        self._run(STACKS, self._session.collections.read)

    def follow_allocator(self, stage: str) -> None:
        """Call it at one place of the iteration, since the tensors' bytes swing within each."""
        age = self._session.recorder.age()
        if stage == "train" or not self._tracked_stage:
            self._tracked_stage = stage
        if stage == self._tracked_stage and age >= self._next_allocator_read:
            gap = min(round(_ALLOCATOR_GAP_PART * age), _LONGEST_GAP_NANOSECONDS)
            self._next_allocator_read = age + gap
            self.read_allocator(age)

    def read_allocator(self, age: int | None = None) -> None:
        """Only on the loop's thread. Another would wait for the allocator's lock with the GIL."""
        self._run(_ALLOCATOR, self._memory.read_allocator, age)

    def needs_extra_readings(self) -> bool:
        """A short run needs them close together. Later, that of each save is enough."""
        is_overdue = self._session.recorder.age() - self._last_read >= _LONGEST_GAP_NANOSECONDS
        return self._reads < _FIRST_READINGS or is_overdue

    def read_setup(self, *, is_sampling: bool) -> None:
        """On the loop's thread, inside the loop."""
        device, lengths = self._session.identity.device, setup.container_lengths(self._model)
        parameters = self._setup.parameters
        if self._first_lengths is None:
            self._first_lengths = lengths
            parameters = setup.parameters_of(self._model, self._optimizers)
        gains = {name: it - self._first_lengths.get(name, 0) for name, it in lengths.items()}
        growing = sorted(gains, key=lambda name: -gains[name])[:2]
        self._setup = replace(
            self._setup,
            parameters=parameters,
            switches=setup.switches(device, parameters, is_sampling=is_sampling),
            threads=torch.get_num_threads(),
            tunes_convolutions=device.type == "cuda" and bool(torch.backends.cudnn.benchmark),
            growing={name: lengths[name] for name in growing if gains[name] >= _LEAST_ENTRIES},
        )

    def describe(self, optimizers: Sequence[Optimizer], *, reloads_loaders: bool) -> None:
        """What only an adapter can tell."""
        self._optimizers, names = optimizers, [type(it).__name__ for it in optimizers]
        self._setup = replace(self._setup, optimizers=names, reloads_loaders=reloads_loaders)

    def setup(self) -> Setup:
        return replace(self._setup, compiles=self._run(_COMPILES, self._compiles.compiles))

    def memory(self, steady_since: int) -> Memory | None:
        return self._run(_MEMORY, self._memory.memory, steady_since)

    def tracks(self) -> Tracks:
        return Tracks(self._memory.tracks() | {"gpu_busy": self._session.gpu.track.points()})

    def peaks(self) -> dict[str, int]:
        """On the loop's thread."""
        session = self._session
        self._run(_MEMORY, self._memory.read_host, session.recorder.age(), session.workers.memory())
        self.read_allocator()
        return self._memory.peaks
