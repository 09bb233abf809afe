"""Runs in each DataLoader worker. It times the batches and the regions, and samples when asked.

It stands in for the function that a worker starts in, so it needs no `worker_init_fn` and works
under any start method.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from threading import Thread, get_ident, get_native_id
from time import perf_counter, process_time, sleep, thread_time
from typing import Any

from lightning_cudatime.failures import WORKERS, Domain, Failures
from lightning_cudatime.measure import cores, memory, regions, torch_internals
from lightning_cudatime.measure.frames import frames_of_loop
from lightning_cudatime.measure.sampler import Labels, Sampler
from lightning_cudatime.measure.worker_channel import Channel, Failure, Report, State
from lightning_cudatime.model.phases import DATA, MOST_REGIONS, SECONDS
from lightning_cudatime.words import as_unicode

_FIRST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 0.1, 3.0  # Between reports
_MOST_SECONDS_TO_SAMPLE = 10.0  # Of one batch
_MOST_STACKS = 300  # The costliest, so that a report fits into the channel
_SECONDS_BETWEEN_LOOKS, _STUCK_SECONDS = 0.5, 1.0
# The gap between two readings of the memory is this part of the worker's age, as long as that keeps
# their cost between these shares of a core.
_MEMORY_GAP_PART, _MOST_MEMORY_COST, _LEAST_MEMORY_COST = 0.05, 0.05, 0.001


@dataclass
class ProbedWorkerLoop:
    channel: Channel
    stage: str
    loop: Callable[..., None] | None

    def __call__(self, kind: Any, dataset: Any, index_queue: Any, *others: Any) -> None:
        failures = _ForwardedFailures(self.channel)
        probe = failures.run(WORKERS, _Probe, self, index_queue, failures)
        try:
            (self.loop or torch_internals.worker_loop())(
                kind, dataset, probe or index_queue, *others
            )
        finally:
            if probe:
                failures.run(WORKERS, probe.report)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle would look torch's loop up by name, and find this. A new process has its own."""
        is_torchs = getattr(self.loop, "__module__", "").startswith("torch.")
        return vars(self) | {"loop": None if is_torchs else self.loop}


class _ForwardedFailures(Failures):
    """The rank warns of them, once for all workers and epochs."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(rank=0)
        self._channel = channel

    def tell(self, domain: Domain, error: Exception) -> None:
        with suppress(OSError):
            self._channel.send(Failure(as_unicode(f"{type(error).__name__}: {error}")))


class _Probe:
    """It stands in for the queue of orders. A worker makes a batch between two calls of `get`."""

    def __init__(self, owner: ProbedWorkerLoop, queue: Any, failures: Failures) -> None:
        self._owner, self._queue, self.failures = owner, queue, failures
        self._sampler = Sampler(failures, self._labels)
        self._report = Report(owner.stage)
        self._gap, self._next_report = _FIRST_GAP_SECONDS, 0.0
        self._reported_cpu = process_time()
        self._start: tuple[float, float, float] | None = None
        self._is_sampled = False
        self._thread = get_ident()
        self._open_regions: list[tuple[str, float]] = []
        self._region_names: set[str] = set()
        regions.tell(self)
        self._busy_since: float | None = perf_counter()
        Thread(
            target=failures.guard(WORKERS, self._watch), name="lightning-cudatime", daemon=True
        ).start()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        self.failures.run(WORKERS, self._finish_batch)
        self._busy_since = None
        order = self._queue.get(*args, **kwargs)
        self._busy_since = perf_counter()
        if isinstance(order, tuple):
            self.failures.run(WORKERS, self._start_batch)
        else:  # A new epoch, which may be of a new run
            self._gap = _FIRST_GAP_SECONDS
            self._next_report = min(self._next_report, perf_counter() + self._gap)
        return order

    def enter(self, name: str) -> None:
        if get_ident() == self._thread:
            self._open_regions.append((as_unicode(name), perf_counter()))

    def leave(self, name: str) -> None:
        if get_ident() != self._thread or not self._open_regions:
            return
        name, since = self._open_regions.pop()
        if len(self._region_names) < MOST_REGIONS:
            self._region_names.add(name)
        is_recursive = any(name == outer for outer, _ in self._open_regions)
        if self._start and name in self._region_names and not (self._is_sampled or is_recursive):
            seconds = self._report.regions
            seconds[name] = seconds.get(name, 0.0) + perf_counter() - since

    def report(self) -> None:
        report, self._report = self._report, Report(self._owner.stage)
        report.process_cpu = process_time() - self._reported_cpu
        self._reported_cpu += report.process_cpu
        report.samples = report.samples._replace(stacks=report.samples.stacks[:_MOST_STACKS])
        self._owner.channel.send(report)

    def _watch(self) -> None:
        """Tells of the worker's memory and, if the loop hangs in its fetch, of the line."""
        began, next_reading, size, sent = perf_counter(), 0.0, None, None
        while True:
            if (now := perf_counter()) >= next_reading:
                start, size = thread_time(), memory.of_this_worker()
                cost, gap = thread_time() - start, _MEMORY_GAP_PART * (now - began)
                next_reading = now + max(
                    cost / _MOST_MEMORY_COST, min(gap, cost / _LEAST_MEMORY_COST)
                )
            state = State(os.getpid(), size)
            if (since := self._busy_since) and now - since >= _STUCK_SECONDS:
                state.stuck_for, state.frames = now - since, frames_of_loop(self._thread)
            if state != sent:
                self._owner.channel.send(sent := state)
            sleep(_SECONDS_BETWEEN_LOOKS)

    def _start_batch(self) -> None:
        is_asked = self._owner.channel.asks_for_samples()
        self._start = _clocks()
        self._is_sampled = is_asked and self._sampler.start(_MOST_SECONDS_TO_SAMPLE)

    def _finish_batch(self) -> None:
        start, self._start, report = self._start, None, self._report
        if start and self._is_sampled:
            self._sampler.stop()
            report.samples = report.samples.plus(1, self._sampler.take())
        elif start:
            wall, cpu, core_wait = (new - old for new, old in zip(_clocks(), start, strict=True))
            report.batches += 1
            report.wall += wall
            report.cpu += cpu
            report.core_wait += core_wait
        if (report.batches or report.samples.repeats) and perf_counter() >= self._next_report:
            self.report()
            self._gap = min(2 * self._gap, _LONGEST_GAP_SECONDS)
            self._next_report = perf_counter() + (
                _FIRST_GAP_SECONDS if self._is_sampled else self._gap
            )

    def _labels(self) -> Labels:
        return DATA, None, self._open_regions[-1][0] if self._open_regions else None


def _clocks() -> tuple[float, float, float]:
    return perf_counter(), process_time(), (cores.waited_for_core(get_native_id()) or 0) * SECONDS
