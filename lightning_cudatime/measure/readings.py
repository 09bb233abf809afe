"""The card's samples in a form that adds up, and what follows from the sums."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import sqrt
from operator import add
from typing import TYPE_CHECKING

from lightning_cudatime._core import OPENING_ITERATIONS
from lightning_cudatime.model.phases import SECONDS
from lightning_cudatime.model.schema import THROTTLES, GpuUse

if TYPE_CHECKING:
    from lightning_cudatime.measure.nvml import Reading

# Fewer of NVML's samples, or samples of fewer iterations, may all be of one phase.
_LEAST_SAMPLES, _LEAST_ITERATIONS = 5, 3
# Another process spoils the readings if it is on the card for this part of them.
_SHARED_PART = 0.05
# Samples follow one another without a gap, so their errors partly cancel.
_STANDARD_ERRORS = 2.5
_RECENT_SAMPLES = 256  # Over 40 s
_ROUNDING = 0.005  # NVML gives whole percents.


@dataclass
class Readings:
    """Each sum is weighted by the samples' lengths, in nanoseconds."""

    # Of the samples that have a busy share
    count: int = 0
    time: int = 0
    iterations: float = 0.0
    busy: float = 0.0
    squares: float = 0.0
    shared: int = 0
    # Of those that have a clock
    clocked: int = 0
    clock: int = 0
    throttled: int = 0
    throttled_clock: int = 0
    limited: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, time: int, iterations: float, share: float | None, reading: Reading) -> Readings:
        one = cls()
        if share is not None:
            one = cls(1, time, iterations, time * share, time * share**2, time * reading.is_shared)
        if reading.clock:
            one.clocked, one.clock = time, time * reading.clock
            one.limited.update(dict.fromkeys(reading.limits, time))
            if any(limit in THROTTLES for limit in reading.limits):
                one.throttled, one.throttled_clock = one.clocked, one.clock
        return one

    def __add__(self, other: Readings) -> Readings:
        return Readings(*map(add, vars(self).values(), vars(other).values()))

    def obstacle(self) -> str | None:
        """Why these do not tell how busy the job keeps the card."""
        if self.shared > _SHARED_PART * self.time:
            return "another process is on the card"
        if self.count < _LEAST_SAMPLES or self.iterations < _LEAST_ITERATIONS:
            return "too few readings fell within steady iterations"
        return None

    def busy_share(self) -> float:
        return self.busy / self.time

    def use(self, *, is_known: bool) -> GpuUse | None:
        """`is_known` says whether the busy share is."""
        if not (is_known or self.clocked):
            return None
        return GpuUse(
            kernel_time=self.busy / self.iterations * SECONDS if is_known else None,
            noise=self._noise() * self.time / self.iterations * SECONDS if is_known else None,
            clock=self.clock / self.clocked if self.clocked else None,
            clock_limits={limit: time / self.clocked for limit, time in self.limited.items()},
            throttled=self.throttled / self.clocked if self.clocked else 0.0,
            throttled_clock=self.throttled_clock / self.throttled if self.throttled else None,
        )

    def _noise(self) -> float:
        variance = max(self.squares / self.time - self.busy_share() ** 2, 0.0)
        return _STANDARD_ERRORS * sqrt(variance / self.count) + _ROUNDING


class SeriesReadings:
    """One loader's. Those of its first iterations stay apart, as any of them may be warm-up."""

    def __init__(self) -> None:
        self._run: dict[int, Readings] = defaultdict(Readings)
        self._epoch: dict[int, Readings] = defaultdict(Readings)
        self._epoch_start = 0
        self._recent: deque[tuple[int, Readings]] = deque(maxlen=_RECENT_SAMPLES)

    def add(self, iteration: int, start: int, readings: Readings) -> None:
        place = min(iteration, OPENING_ITERATIONS)
        self._run[place] += readings
        if start >= self._epoch_start:  # An epoch's last samples are read after its end.
            self._epoch[place] += readings
        self._recent.append((iteration, readings))

    def steady(self, warm_up: int) -> Readings:
        return _since(self._run.items(), warm_up)

    def since(self, iteration: int) -> Readings:
        return _since(self._recent, iteration)

    def take_epoch(self, warm_up: int, now: int) -> Readings:
        epoch, self._epoch, self._epoch_start = self._epoch, defaultdict(Readings), now
        return _since(epoch.items(), warm_up)


def _since(by_iteration: Iterable[tuple[int, Readings]], first: int) -> Readings:
    return sum((part for iteration, part in by_iteration if iteration >= first), Readings())
