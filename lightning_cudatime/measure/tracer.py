"""Carries out the orders for kernel traces on one rank, between its iterations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock, get_ident
from typing import TYPE_CHECKING

from lightning_cudatime.failures import STACKS, TRACING
from lightning_cudatime.measure import torch_internals
from lightning_cudatime.measure.listener import Listener
from lightning_cudatime.measure.recording import Recording
from lightning_cudatime.measure.sampler import another_profiler_is_on
from lightning_cudatime.model.phases import SECONDS
from lightning_cudatime.model.traces import MOST_STEPS, Order, Tracing

if TYPE_CHECKING:
    from lightning_cudatime.measure.session import Session

# Where waits are hidden, one rank's trace cannot tell communication from waiting for a slow rank.
_RANKS_TO_COMPARE = 8
_LEAST_SECONDS_BETWEEN = 5.0  # CUPTI may still be tearing itself down.
_ANOTHER_PROFILER = "it was not taken, because another profiler is active."
_GAVE_WAY = "it was cut short, because another profiler has started."
_NOTHING_MEASURED = "it has no iteration that was measured."
_MOST_SECONDS_TO_GIVE_WAY = 5.0

Folder = TemporaryDirectory[str]


class Tracer:
    """Every rank follows each order, since those that are not traced wait for those that are."""

    def __init__(self, session: Session) -> None:
        self._session, self._recorder = session, session.recorder
        self._pause = session.listener(callee=("wait", "taking a trace"))
        self._lock, self._orders = Lock(), list[Order]()
        self._order: Order | None = None  # From its warm-up to the step after its last
        self._recording: Recording | None = None
        self._is_concluded, self._iterations, self._stopped_at = False, 0, -inf
        self._thread, self._is_wanted_elsewhere, self._is_taken_over = get_ident(), False, False
        self._before: tuple[int, float] | None = None
        self.result: Tracing | None = None
        self.named_ranks: list[int] = []  # By the findings
        # What only an adapter can tell
        self.next_step: Callable[[str], int] = session.marker.next_step
        self.has_a_rival = False  # A profiler that may start at any step
        # Is given what has become of an order, and the folder with its trace
        self.hand_over: Callable[[Tracing, Folder | None], object] = lambda *_: None

    @property
    def is_on(self) -> bool:
        return self._order is not None

    def accept(self, order: Order) -> bool:
        """From any thread. Not if it is too near another order."""
        with self._lock:
            known = [*self._orders, *filter(None, [self._order])]
            if any(it.first - 2 < order.end and order.first - 2 < it.end for it in known):
                return False
            self._orders = sorted([*self._orders, order], key=lambda it: it.first)
            self._session.marker.before_iteration = self._session.failures.guard(
                TRACING, self._go_on
            )
        return True

    def end_epoch(self) -> None:
        if self._order and self.next_step(self._order.stage) >= self._order.end:
            self._conclude(self._order)

    def finish(self) -> None:
        """At the run's regular end."""
        if self._order:
            self._conclude(self._order, "the run ended before all its steps.")
        for order in self._orders if self._session.identity.rank == 0 else ():
            self._tell(order, f"it was not taken, because the run ended before step {order.first}.")
        self._orders = []

    def abandon(self) -> None:
        """It waits for nothing."""
        self._session.marker.before_iteration, self._orders = None, []
        recording, self._recording, self._order = self._recording, None, None
        self._recorder.set_tracing(False)
        if recording:
            recording.stop(waits_for_device=False, is_taken_over=self._is_taken_over)

    def _go_on(self, stage: str) -> None:
        try:
            self._follow_orders(stage)
        except Exception:
            self.abandon()
            raise

    def _follow_orders(self, stage: str) -> None:
        if (order := self._order) and stage == order.stage and self.next_step(stage) > order.end:
            self._conclude(order)
            self._order = None
            self._recorder.set_tracing(False)
        if not (order := self._order or self._start_an_order(stage)):
            return
        step, recording = self.next_step(order.stage), self._recording
        if self._is_wanted_elsewhere:
            self._conclude(order, _GAVE_WAY)
        if stage != order.stage:  # Another loop may be of any length.
            self._recorder.set_tracing(False)
            if recording and recording.began is not None:
                self._conclude(order, f"it ends where a {stage} loop began.", may_start_anew=True)
            return
        self._recorder.set_tracing(True)
        self._iterations += step >= order.first
        if step >= order.end or self._iterations > MOST_STEPS:
            self._conclude(order)
        elif self._session.identity.rank in order.ranks and not self._is_concluded:
            self._record(order, step)

    def _start_an_order(self, stage: str) -> Order | None:
        with self._lock:
            if not self._orders:
                self._session.marker.before_iteration = None
                return None
            order, step = self._orders[0], self.next_step(self._orders[0].stage)
            if stage != order.stage or step < order.first - 1:
                return None
            self._order = order = replace(order, ranks=order.ranks or self._usual_ranks())
            del self._orders[0]
        self._session.marker.end_iteration()
        self._session.failures.run(STACKS, self._session.reviews.bursts.finish)
        self._is_concluded, self._iterations = False, 0
        self._is_wanted_elsewhere = self._is_taken_over = False
        self._before = self._before or self._usual_iteration(stage)
        if step > order.first:
            self._conclude(order, f"it was not taken, because step {order.first} had passed.")
        return order

    def _usual_ranks(self) -> list[int]:
        compared = _RANKS_TO_COMPARE if self._session.hider_of_waits else 1
        return sorted({*range(min(compared, self._session.identity.world_size)), *self.named_ranks})

    def _record(self, order: Order, step: int) -> None:
        if not self._recording:
            if obstacle := self._obstacle():
                self._conclude(order, obstacle)
                return
            with self._between_iterations():
                self._recording = Recording(self._session, self._give_way)
        if step >= order.first and self._recording.began is None:
            with self._between_iterations():
                self._recording.start()

    def _obstacle(self) -> str | None:
        if self.has_a_rival or another_profiler_is_on() or torch_internals.is_profiler_warming_up():
            return _ANOTHER_PROFILER
        since = self._recorder.age() * SECONDS - self._stopped_at
        if self._session.is_cuda and since < _LEAST_SECONDS_BETWEEN:
            return f"it was not taken, because the last was under {_LEAST_SECONDS_BETWEEN:g} s ago."
        return None

    def _give_way(self) -> None:
        """On the thread that is about to start another profiler."""
        order, recording = self._order, self._recording
        if order and get_ident() == self._thread:
            self._session.failures.run(TRACING, self._conclude, order, _GAVE_WAY, is_between=False)
        elif recording:
            self._is_wanted_elsewhere = True
            self._is_taken_over = not recording.has_stopped.wait(_MOST_SECONDS_TO_GIVE_WAY)

    def _conclude(
        self,
        order: Order,
        problem: str | None = None,
        *,
        is_between: bool = True,
        may_start_anew: bool = False,
    ) -> None:
        recording, self._recording = self._recording, None
        was_concluded, self._is_concluded = self._is_concluded, True
        if not recording:
            return None if was_concluded else self._tell(order, problem)
        with self._between_iterations() if is_between else self._pause:
            recording.stop(is_taken_over=self._is_taken_over)
            folder = TemporaryDirectory(prefix="cudatime-trace-")
            steps = [] if self._is_taken_over else recording.export(Path(folder.name), order.stage)
        if steps:
            self._stopped_at = self._recorder.age() * SECONDS
            cut = problem or f"it ends after {MOST_STEPS} iterations."
            return self._tell(order, None if steps[-1] == order.end - 1 else cut, folder)
        folder.cleanup()
        self._is_concluded = not may_start_anew
        return None if may_start_anew else self._tell(order, problem or _NOTHING_MEASURED)

    def _between_iterations(self) -> Listener:
        """The profiler's start and stop take up to seconds, which belong to no iteration."""
        self._session.marker.end_iteration()
        return self._pause

    def _tell(self, order: Order, problem: str | None, folder: Folder | None = None) -> None:
        rank = self._session.identity.rank
        if rank == 0 or rank in order.ranks:
            self.hand_over(Tracing(order, problem, before=self._before), folder)

    def _usual_iteration(self, stage: str) -> tuple[int, float] | None:
        self._recorder.read_finished_marks()
        loaders = [series for series in self._recorder.copy_series() if series.key[0] == stage]
        window, _ = self._session.steady_window(stage, loaders)
        if not (window and window.usual_iterations):
            return None
        return window.usual_iterations, sum(times.device for times in window.legs.values())
