"""Tells the timer when something starts and stops."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ContextDecorator
from dataclasses import dataclass

from lightning_cudatime._core import Recorder
from lightning_cudatime.failures import TIMING, Failures

Event = Callable[[], object]


@dataclass(eq=False)
class Listener(ContextDecorator):
    """A `with` block that never raises. An iteration enters two dozen, so it is kept flat."""

    recorder: Recorder
    failures: Failures
    on_start: Event | None
    on_stop: Event | None
    callee: int | None  # Whose call it is. That lies inside both events, in the right phase.
    name: str

    def __enter__(self) -> str:
        try:
            if self.on_start and self.failures.is_timing:
                self.on_start()
            if self.callee is not None:
                self.recorder.enter_call(self.callee)
        except Exception as error:  # noqa: BLE001
            self.failures.report(TIMING, error)
        return self.name

    def __exit__(self, kind: object = None, value: object = None, traceback: object = None) -> None:
        try:
            if self.callee is not None:
                self.recorder.leave_call(self.callee)
            if self.on_stop and self.failures.is_timing:
                self.on_stop()
        except Exception as error:  # noqa: BLE001
            self.failures.report(TIMING, error)
