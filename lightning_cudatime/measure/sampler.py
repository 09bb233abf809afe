"""Samples the calling thread's stacks, for a short while.

It listens to calls and returns, so it sees code that holds the GIL, and needs no signal. Each
sample stands for all the time since the one before, which makes waiting count like computing.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from threading import current_thread, main_thread
from time import perf_counter, process_time, thread_time
from types import FrameType
from typing import Any

import torch

from lightning_cudatime import _core
from lightning_cudatime.failures import STACKS, Failures
from lightning_cudatime.measure import torch_internals
from lightning_cudatime.measure.frames import frames_of, native_frame
from lightning_cudatime.model.stacks import Stack, Usage

_INTERVAL_SECONDS = 1e-3

Labels = tuple[str | None, str | None, str | None]  # A stack's phase, hook and region


def another_profiler_is_on() -> bool:
    monitoring = getattr(sys, "monitoring", None)  # From Python 3.12 on, cProfile listens there.
    has_tool = monitoring and monitoring.get_tool(monitoring.PROFILER_ID)
    return bool(has_tool or sys.getprofile() is not None or torch_internals.is_profiling())


class Sampler:
    """Its hook is a plain profile function, which another tool may save, call and put back."""

    def __init__(self, failures: Failures, labels: Callable[[], Labels]) -> None:
        self._failures, self._labels = failures, labels
        self._process = os.getpid()
        self._hook: Any = self._hear
        self._samples: list[tuple[Stack, Usage]] = []
        self._last = 0.0, 0.0, 0.0, 0
        self._deadline = 0.0

    @property
    def is_on(self) -> bool:
        """Not past its deadline, nor while another profiler has taken its place."""
        return sys.getprofile() is self._hook

    def start(self, most_seconds: float) -> bool:
        """Says whether it has, which it does not beside another profiler."""
        if another_profiler_is_on():
            return False
        # Python also calls it inside a compiled function, where it would be compiled too.
        if "torch._dynamo" in sys.modules and self._hook == self._hear:
            self._hook = torch.compiler.disable(self._hear)  # type: ignore[no-untyped-call]
        self._last = _clocks()
        self._deadline = self._last[0] + most_seconds
        self._listen()
        return True

    def stop(self) -> None:
        self._deadline = 0.0  # If a tool puts the hook back later, it then removes itself.
        if self.is_on:
            sys.setprofile(None)

    def take(self) -> list[tuple[Stack, Usage]]:
        samples, self._samples = self._samples, []
        return samples

    def _listen(self) -> None:
        _core.start_sampling(self._hook, _INTERVAL_SECONDS, current_thread() is main_thread())

    def _hear(self, frame: FrameType, event: str, called: Any) -> None:
        try:
            now = perf_counter()
            if not self._deadline or os.getpid() != self._process:  # A fork inherits it.
                self.stop()
            elif now - self._last[0] >= _INTERVAL_SECONDS / 2:
                self._sample(frame, event, called)
            elif self.is_on:  # A tool has put it back, and Python calls it for every event.
                self._listen()
            if now > self._deadline:
                self.stop()
        except RecursionError:
            pass  # The job is near Python's limit, and has no room for a sample.
        except Exception as error:  # noqa: BLE001
            self.stop()
            self._failures.report(STACKS, error)

    def _sample(self, frame: FrameType, event: str, called: Any) -> None:
        usage = Usage(*(new - old for new, old in zip(_clocks(), self._last, strict=True)))  # type: ignore[arg-type]
        # The time up to a call is its caller's.
        frames = frames_of(_core.stack_from(frame.f_back if event == "call" else frame))
        if event in ("c_return", "c_exception"):
            frames += (native_frame(called),)
        self._samples.append((Stack(frames, *self._labels()), usage))
        self._last = _clocks()


def _clocks() -> tuple[float, float, float, int]:
    return perf_counter(), thread_time(), process_time(), torch_internals.operations_recorded()
