"""What the three public timers share."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any, Generic, Protocol, TypeVar

from lightning_cudatime.failures import THE_REST, TRACING, Failures, warn
from lightning_cudatime.model.schema import Summary
from lightning_cudatime.running.run import Run

_NO_RUN_TO_TRACE = (
    "profile() is ignored, because no run is under way. To trace a run that is still to start, "
    "give the timer profile=range(...)."
)


class Adapter(Protocol):
    run: Run
    failures: Failures

    def close(self, error: BaseException | None) -> Summary | None: ...


A = TypeVar("A", bound=Adapter)


class Timer:
    _last_summary: Summary | None = None

    def summary(self) -> Summary:
        """Sums up the run that is under way, or else the last one. It runs no collective.

        In mid-epoch, it has the other ranks' iterations up to the last epoch's end.

        Raises:
            RuntimeError: If no run has started in this process, or its summary has failed.
        """
        summary = run.summary() if (run := self._current_run()) else self._earlier_summary()
        if summary is None:
            raise RuntimeError(f"There is no summary. {self._why_no_summary()}")
        return summary

    def profile(self) -> None:
        """Takes a kernel trace of the next few steps. Call it on every rank, at the same step.

        The answer joins the findings, and the trace is saved in the run folder.
        """
        if run := self._current_run():
            run.failures.run(TRACING, run.orders.order_next_steps)
        else:
            warn(_NO_RUN_TO_TRACE)

    def _current_run(self) -> Run | None:
        raise NotImplementedError

    def _earlier_summary(self) -> Summary | None:
        return self._last_summary

    def _why_no_summary(self) -> str:
        return "Either a warning has said why, or this timer has not run."


class SelfClosingTimer(Timer, Generic[A]):
    """No framework tells it of the process's exit, so it listens for that itself."""

    _adapter: A | None = None
    _error_at_exit: BaseException | None = None  # How a run has ended that nothing has closed

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in that of a model that holds the timer, is closed and has no summary."""
        left_out = "_adapter", "_last_summary"
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def _current_run(self) -> Run | None:
        return self._adapter.run if self._adapter else None

    def _open(self, adapter: A) -> None:
        self._adapter = adapter
        atexit.register(self._close_at_exit)

    def _close_at_exit(self) -> None:
        """With no collective, since the other ranks may be gone."""
        self._close(getattr(sys, "last_value", None) or self._error_at_exit)

    def _close(self, error: BaseException | None) -> None:
        atexit.unregister(self._close_at_exit)
        adapter, self._adapter = self._adapter, None
        if adapter and adapter.run.process == os.getpid():  # A forked child's exit ends no run.
            self._last_summary = adapter.failures.run(THE_REST, adapter.close, error)
