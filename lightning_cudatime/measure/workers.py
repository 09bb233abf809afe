"""Puts a probe into the DataLoader workers that a run starts, and adds up what those report."""

from __future__ import annotations

import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from threading import Lock

import psutil

from lightning_cudatime.measure import torch_internals
from lightning_cudatime.measure.memory import WorkerMemory
from lightning_cudatime.measure.stack_store import StackStore
from lightning_cudatime.measure.worker_channel import Channel, Report, State
from lightning_cudatime.measure.worker_probe import ProbedWorkerLoop
from lightning_cudatime.model.hangs import Worker
from lightning_cudatime.model.phases import MOST_REGIONS
from lightning_cudatime.model.schema import WorkerBatch
from lightning_cudatime.model.stacks import WORKERS, Frame, described


@cache
def _channel_of(_process: int) -> Channel:
    """The same for each run of a process, since persistent workers go on to the next."""
    return Channel()


class Workers:
    def __init__(self, stacks: StackStore) -> None:
        self._stacks = stacks
        self._loop: ProbedWorkerLoop | None = None
        self._lock = Lock()
        self._sums: dict[str, Counter[str]] = {}
        self._regions: dict[str, Counter[str]] = {}
        self._states: dict[int, State] = {}  # By the process. It is replaced as a whole.
        self.cpu = 0.0  # Of all, in the whole run

    @contextmanager
    def probing(self) -> Iterator[None]:
        found = torch_internals.worker_loop()
        # The latest run takes over from an outer one, or from one that was dropped without a hook.
        loop = found.loop if isinstance(found, ProbedWorkerLoop) else found
        if not (loop and hasattr(socket, "AF_UNIX")):
            yield
            return
        self._loop = probed = ProbedWorkerLoop(_channel_of(os.getpid()), "train", loop)
        for _earlier_runs in probed.channel.receive():
            pass
        torch_internals.replace_worker_loop(found, probed)
        try:
            yield
        finally:
            self._loop = None
            torch_internals.replace_worker_loop(probed, loop)
            probed.channel.ask_for_samples(is_on=False)

    def expect(self, stage: str) -> None:
        """The workers that start from now on are that stage's."""
        if self._loop:
            self._loop.stage = stage
            torch_internals.replace_worker_loop(self._loop.loop, self._loop)  # After an inner run

    def sample(self, *, is_on: bool) -> None:
        if self._loop:
            self._loop.channel.ask_for_samples(is_on=is_on)

    def read(self) -> None:
        loop, current = self._loop, torch_internals.worker_loop()
        is_taken_over = isinstance(current, ProbedWorkerLoop) and current is not loop
        if loop and not is_taken_over and self._lock.acquire(blocking=False):
            try:
                self._receive(loop.channel)
            finally:
                self._lock.release()

    def memory(self) -> WorkerMemory | None:
        sizes = [state.memory for state in self._states.values() if state.memory]
        return WorkerMemory(*map(sum, zip(*sizes, strict=True))) if sizes else None

    def batch(self, stage: str) -> WorkerBatch | None:
        if not (sums := self._sums.get(stage)) or not (count := sums["batches"]):
            return None
        regions = self._regions[stage].items()
        means = (sums[name] / count for name in ("wall", "cpu", "core_wait"))
        return WorkerBatch(count, *means, {name: it / count for name, it in regions})  # type: ignore[arg-type, call-arg]

    def longest_stack(self) -> tuple[Frame, ...] | None:
        """Of the worker that has been longest at one batch, if any has for long."""
        stuck = (state for state in self._states.values() if state.stuck_for)
        longest = max(stuck, key=lambda state: state.stuck_for or 0, default=None)
        return longest.frames if longest else None

    def states(self) -> list[Worker]:
        workers = []
        for process, state in sorted(self._states.items()):
            with suppress(psutil.Error):
                status = psutil.Process(process).status()
                workers.append(Worker(process, status, state.stuck_for, described(state.frames)))
        return workers

    def _receive(self, channel: Channel) -> None:
        states = dict(self._states)
        for message in channel.receive():
            if isinstance(message, Report):
                self._add(message)
            elif isinstance(message, State):
                states[message.process] = message
            else:
                raise RuntimeError(f"in a worker, {message.cause}")
        self._states = {pid: state for pid, state in states.items() if psutil.pid_exists(pid)}

    def _add(self, report: Report) -> None:
        stage = report.stage
        self.cpu += report.process_cpu
        amounts = {name: getattr(report, name) for name in ("batches", "wall", "cpu", "core_wait")}
        regions = self._regions.get(stage, Counter()) + Counter(report.regions)
        self._regions[stage] = Counter(dict(regions.most_common(MOST_REGIONS)))
        self._sums[stage] = self._sums.get(stage, Counter()) + Counter(amounts)
        if report.samples.repeats:
            self._stacks.add((stage, WORKERS), *report.samples)
