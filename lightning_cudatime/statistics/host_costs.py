"""One rank's host time by payer, inside its iterations and outside."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from lightning_cudatime._core import OutsideCalls, Period
from lightning_cudatime.phases import NAMES, OTHER, PARENTS, SECONDS_PER_NANOSECOND, SeriesKey
from lightning_cudatime.statistics.tally import Statistic
from lightning_cudatime.summary import HostCost, Payer


class HostCosts:
    def __init__(self, rank: int, payers: Callable[[], Sequence[Payer]]) -> None:
        self._rank = rank
        self._payers = payers
        self._by_stage: dict[str, dict[tuple[int, str], Statistic]] = {}

    def add(self, periods: Mapping[SeriesKey, Period]) -> None:
        for (stage, _), period in periods.items():
            known = self._by_stage.setdefault(stage, {})
            for (number, column), native in period.calls.items():
                # Most callbacks run on both sides of the step, and are one cost.
                during = NAMES[OTHER if PARENTS[column] == OTHER else column]
                key, fresh = (number, during), Statistic.of(native)
                known[key] = known[key] + fresh if key in known else fresh

    def in_stage(self, stage: str) -> list[HostCost]:
        return self._costs(self._by_stage.get(stage, {}).items())

    def outside_iterations(self, outside: OutsideCalls) -> list[HostCost]:
        return self._costs(
            ((number, during), Statistic.of(native))
            for during, calls in (("startup", outside.before_first), ("other", outside.later))
            for number, native in calls.items()
        )

    def _costs(self, calls: Iterable[tuple[tuple[int, str], Statistic]]) -> list[HostCost]:
        """The costliest comes first."""
        payers, second = self._payers(), SECONDS_PER_NANOSECOND
        costs = [
            HostCost(
                *payers[number], during, self._rank, it.count, it.sum * second, it.max * second
            )
            for (number, during), it in calls
        ]
        return sorted(costs, key=lambda cost: -cost.sum)
