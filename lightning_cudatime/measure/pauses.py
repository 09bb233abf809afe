"""Looks at the loop's stack from another thread while no iteration ends, as in a slow start.

No burst can be started there, and none could last as long without slowing the job. Another thread
looks only when it gets the GIL, so it cannot tell shares among stretches of a few milliseconds. It
does find a function that takes seconds, as each look stands for all the time since the last.
"""

from __future__ import annotations

from threading import Event, get_ident
from typing import TYPE_CHECKING

from lightning_cudatime.measure.frames import frames_of_loop
from lightning_cudatime.model.phases import SECONDS
from lightning_cudatime.model.schema import OWN_CALLBACK
from lightning_cudatime.model.stacks import (
    BETWEEN,
    NO_SAMPLES,
    STALLS,
    STARTUP,
    WARM_UP,
    Stack,
    Topic,
    Usage,
)

if TYPE_CHECKING:
    from lightning_cudatime.measure.session import Session

_LEAST_SECONDS = 0.3  # What is shorter is no finding by itself.
_STALL_FACTOR = 2.0
# Between two looks. That grows with the pause, so a compilation of minutes gets a few hundred.
_LEAST_GAP_SECONDS, _GAP_PART = 0.03, 0.02
_TURN_NANOSECONDS = 10**9
_GAPS_SHARE, _ENOUGH_SECONDS = 0.1, 3.0  # Of the run, and of such gaps to have seen
_WARM_UP_ITERATIONS = 8


class Pauses:
    def __init__(self, session: Session) -> None:
        """Create it on the loop's thread."""
        self._session, self._recorder = session, session.recorder
        self._thread, self._closed = get_ident(), Event()
        self._watched, self._last_look = -1, 0  # The pause's start, and the last look at it
        self.usual: dict[str, tuple[int, float]] = {}  # Each stage's iterations, and their length

    def is_worth_watching(self) -> bool:
        return self._topic() is not None or self._has_unseen_gaps()

    def watch(self) -> None:
        """For about a second at most, so that it keeps no run alive that has been dropped."""
        recorder, hunts = self._recorder, self._has_unseen_gaps()
        start = before = recorder.age()
        while before - start < _TURN_NANOSECONDS and (hunts or self._topic()):
            length = 0.0 if hunts else (before - recorder.last_boundary()) * SECONDS
            if self._closed.wait(min(max(_LEAST_GAP_SECONDS, _GAP_PART * length), 1.0)):
                return
            now = recorder.age()
            is_in_a_gap = hunts and recorder.phase() is None
            if topic := (None, BETWEEN) if is_in_a_gap else self._topic():
                self._look(topic, before, now)
            before = now

    def close(self) -> None:
        self._closed.set()

    def _look(self, topic: Topic, before: int, now: int) -> None:
        began = self._recorder.last_boundary()
        if now - began < _LEAST_SECONDS / SECONDS and topic[1] == STARTUP:
            return
        stack = Stack(frames_of_loop(self._thread), *self._session.whereabouts())
        if self._recorder.last_boundary() == began and stack.frames:
            is_new = began != self._watched
            seconds = (now - (before if is_new else self._last_look)) * SECONDS
            self._session.stacks.add(topic, is_new, [(stack, Usage(seconds))])
            self._watched, self._last_look = began, now

    def _topic(self) -> Topic | None:
        recorder, stage = self._recorder, self._session.marker.stage
        if not recorder.last_boundary():
            return None, STARTUP
        seconds = (recorder.age() - recorder.last_boundary()) * SECONDS
        if seconds < _LEAST_SECONDS or self._session.tracer.is_on:
            return None
        if recorder.phase() is None or not stage:
            return None, BETWEEN
        count, usual = self.usual.get(stage, (0, 0.0))
        if count < _WARM_UP_ITERATIONS:
            return stage, WARM_UP
        return (stage, STALLS) if seconds >= _STALL_FACTOR * usual else None

    def _has_unseen_gaps(self) -> bool:
        """Hooks between short epochs add up, and yet each may be over before the monitor looks."""
        seen = self._session.stacks.samples.get((None, BETWEEN), NO_SAMPLES)
        if sum(usage.wall for _, usage in seen.stacks) >= _ENOUGH_SECONDS:
            return False
        in_hooks = sum(
            calls.sum
            for (kind, name), is_early, calls in self._session.outside_calls()
            if not is_early and kind in ("callback", "module") and name != OWN_CALLBACK
        )
        return in_hooks >= max(_GAPS_SHARE * self._recorder.age(), _LEAST_GAP_SECONDS / SECONDS)
