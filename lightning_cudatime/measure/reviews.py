"""Now and then the loop's own thread reviews the run, and sees whether anything needs a look."""

from __future__ import annotations

from statistics import median
from typing import TYPE_CHECKING

from lightning_cudatime.failures import STACKS
from lightning_cudatime.measure.bursts import Bursts
from lightning_cudatime.measure.gauges import SETUP
from lightning_cudatime.measure.pauses import Pauses
from lightning_cudatime.model.phases import COLUMNS, ITERATION, SECONDS

if TYPE_CHECKING:
    from lightning_cudatime._core import Series
    from lightning_cudatime.measure.session import Session

# A review takes a few milliseconds, so they thin out: the gap is a part of the loop's time so far.
_LEAST_GAP_SECONDS, _GAP_PART, _LONGEST_GAP_SECONDS = 0.2, 0.25, 20.0
# Only this much of the time between two polls counts, or a slow start would put the next look off.
_MOST_SECONDS_A_POLL = 0.3


class Reviews:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.bursts, self.pauses = Bursts(session), Pauses(session)
        self._next = self._last_poll = self._loop_seconds = 0.0

    def go_on(self, stage: str) -> None:
        """Inside an iteration, whenever the loop polls."""
        session, run = self._session, self._session.failures.run
        session.gauges.follow_allocator(stage)
        if session.tracer.is_on:
            return
        now = session.recorder.age() * SECONDS
        self._loop_seconds += min(now - self._last_poll, _MOST_SECONDS_A_POLL)
        self._last_poll = now
        if now >= self._next:
            gap = max(_GAP_PART * self._loop_seconds, _LEAST_GAP_SECONDS)
            self._next = now + min(gap, _LONGEST_GAP_SECONDS)
            run(SETUP, session.gauges.read_setup, is_sampling=self.bursts.is_sampling)
            if session.gauges.needs_extra_readings():
                session.gauges.read()
            run(STACKS, self._review, stage)
        run(STACKS, self.bursts.go_on, stage)
        if STACKS in session.failures.off:
            self.bursts.abandon()
        elif self.bursts.needs_each_iteration:
            session.next_poll = 0

    def close(self) -> None:
        self.pauses.close()
        self._session.failures.run(STACKS, self.bursts.finish)
        self.bursts.abandon()

    def _review(self, stage: str) -> None:
        all_series = self._session.recorder.copy_series()
        self.pauses.usual = {it.key[0]: _count_and_length(it) for it in all_series}
        self.bursts.plan(stage, all_series)


def _count_and_length(series: Series) -> tuple[int, float]:
    whole = series.run.device.get(COLUMNS[ITERATION])
    lengths = list(filter(None, series.opening_lengths(COLUMNS[ITERATION])))
    if not (whole and lengths):
        return 0, 0.0
    # The first iterations count as their median, since a compilation may be most of their time.
    return whole[0], (whole[1] - sum(lengths) + len(lengths) * median(lengths)) / whole[0] * SECONDS
