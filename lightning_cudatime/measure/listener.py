"""Tells the timer when something starts and stops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ContextDecorator
from dataclasses import dataclass

from lightning_cudatime.failures import TIMING, Failures

Event = Callable[[], object]


@dataclass(eq=False)
class Listener(ContextDecorator):
    """A `with` block that never raises. Each iteration enters a dozen, so it calls no helper."""

    failures: Failures
    on_start: Sequence[Event]
    on_stop: Sequence[Event]
    name: str

    def __enter__(self) -> str:
        try:
            for event in self.on_start if self.failures.is_timing else ():
                event()
        except Exception as error:  # noqa: BLE001
            self.failures.report(TIMING, error)
        return self.name

    def __exit__(self, kind: object = None, value: object = None, traceback: object = None) -> None:
        try:
            for event in self.on_stop if self.failures.is_timing else ():
                event()
        except Exception as error:  # noqa: BLE001
            self.failures.report(TIMING, error)
