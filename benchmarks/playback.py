"""Plays a trace's steps, over and over, under a LoopTimer on the simulated card."""

import builtins
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import ceil, inf
from typing import Any, NamedTuple

import pynvml
import torch
from torch.nn.parallel import DistributedDataParallel

from kineto import Phase, Trace
from lightning_cudatime import LoopTimer
from simulator import tensors
from simulator.ranks import Nccl, on_ranks
from simulator.virtual_time import CudaWorld

# A trace has a second of steps, and a diagnosis takes eight iterations and some seconds of NVML.
_LEAST_MS, _LEAST_STEPS = 20_000, 24
_QUEUE_DEPTH, _MARKS_IN_FLIGHT = 1024, 64


class Entry(NamedTuple):
    """What the host queues at some time."""

    at: float
    is_aside: bool  # On another stream than the training's
    without_kernel: float  # A copy, or the launch's delay
    kernel: float


class Part(NamedTuple):
    phase: Phase
    entries: list[Entry]


Step = dict[str, list[Part]]  # By phase. One that the step lacks has no part.


def summary_of(trace: Trace, library: str, workers: int | None) -> dict[str, Any]:
    """A trace with collectives is played by two ranks alike, for the marks that DDP adds."""
    return on_ranks(1 + trace.has_peers, partial(_play, trace, library, workers))[0]


def _entries(trace: Trace) -> Iterator[Entry]:
    """Other streams' kernels count for the entry that waits for them, or that they run beside."""
    free = -inf
    for at, work in trace.queue:
        if at > free > -inf and (aside := trace.kernels.within(free, at)):
            yield Entry(free, True, 0, aside)
        start, free = max(free, at), max(free, work.end)
        if at > -inf:
            kernel = trace.kernels.within(start, free)
            yield Entry(at, False, max(free - start - kernel, 0), kernel)


def _steps(trace: Trace) -> Iterator[Step]:
    entries = list(_entries(trace))
    times = list(accumulate((entry.at for entry in entries), max))
    for phases in trace.steps:
        step: Step = defaultdict(list)
        for phase in phases:
            first, last = (bisect_left(times, at) for at in (phase.start, phase.end))
            step[phase.name].append(Part(phase, entries[first:last]))
        yield step


def _deepest_queue(trace: Trace) -> int:
    """The trace's host has already waited for room, and must not be made to wait again."""
    ends = list(accumulate((launch.work.end for launch in trace.queue), max))
    launches = ((n, it.at) for n, it in enumerate(trace.queue) if it.at > -inf)
    return max(place - bisect_left(ends, at) for place, at in launches)


class Card:
    def __init__(self, trace: Trace, library: str) -> None:
        self._world = world = CudaWorld(library).install(builtins)
        world.driver.sim_set_queue_depth(
            max(_QUEUE_DEPTH, _deepest_queue(trace) + _MARKS_IN_FLIGHT)
        )
        # A trace does not tell the link.
        world.nvml.errors["nvmlDeviceGetMaxPcieLinkGeneration"] = pynvml.NVML_ERROR_NOT_SUPPORTED
        if trace.has_peers:
            Nccl(world).install(builtins)
        self._streams = 0, world.new_stream()

    def play(self, parts: list[Part]) -> None:
        for phase, entries in parts:
            now = phase.start
            for at, is_aside, without_kernel, kernel in entries:
                self._world.host(max(at - now, 0))
                self._world.enqueue(self._streams[is_aside], kernel, after_ms=without_kernel)
                now = max(at, now)
            self._world.host(max(phase.end - now, 0))


@dataclass
class RecordedLoader:
    card: Card
    steps: list[Step]
    batch: torch.Tensor | None
    num_workers: int | None

    def __iter__(self) -> Iterator[torch.Tensor | None]:
        for step in self.steps:
            self.card.play(step["data"])
            yield self.batch


def _batch(trace: Trace) -> torch.Tensor | None:
    transfers = [phase for step in trace.steps for phase in step if phase.name == "transfer"]
    copies = [it.work for _, *span in transfers for it in trace.copies_to_device(*span)]
    if not (size := sum(copy.args.get("bytes", 0) for copy in copies)):
        return None
    pageable = sum(copy.args.get("bytes", 0) for copy in copies if "Pageable" in copy.name)
    return tensors.batch_of(size // len(transfers), pinned=2 * pageable < size)


def _play(trace: Trace, library: str, workers: int | None) -> dict[str, Any]:
    card, cycle = Card(trace, library), list(_steps(trace))
    length = trace.steps[-1][-1].end - trace.steps[0][0].start
    repeats = ceil(max(_LEAST_MS / length, _LEAST_STEPS / len(cycle)))
    steps = [cycle[-1], *cycle * repeats]  # The timer leaves a loader's first out.
    if trace.named(r"enumerate\(DataLoader\)#_SingleProcess"):
        workers = 0
    model: torch.nn.Module = torch.nn.Linear(1, 1, bias=False)
    if trace.has_peers:
        model = DistributedDataParallel(model)
    with LoopTimer(model, print_summary=False) as timer:
        batches = timer.wrap(RecordedLoader(card, steps, _batch(trace), workers))
        for _, step in zip(batches, steps, strict=True):
            _play_step(card, step, timer, model)
    return timer.summary().to_dict()


def _play_step(card: Card, step: Step, timer: LoopTimer, model: torch.nn.Module) -> None:
    if step["transfer"]:
        with timer.phase("transfer"):
            card.play(step["transfer"])
    with timer.phase("forward"):
        card.play(step["forward"])
    if step["backward"]:
        with timer.phase("backward"):
            card.play(step["backward"])
            if step["gradient_sync"]:
                model(torch.ones(1)).backward()  # The timer marks its last gradient.
                card.play(step["gradient_sync"])
    if step["optimizer"]:
        with timer.phase("optimizer"):
            card.play(step["optimizer"])
    card.play(step["other"])
