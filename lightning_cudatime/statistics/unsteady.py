"""Sets apart what a loader's iterations do not spend every time: warm-up, and starting it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lightning_cudatime.phases import DATA, LOADER_START, NAMES, SYNC, WHOLE
from lightning_cudatime.statistics.tally import Statistic, iterations_in, sums_of

_DATA, _START, _SYNC = NAMES[DATA], NAMES[LOADER_START], NAMES[SYNC]

# How far above the later iterations one must lie to be slow. Less is within ordinary jitter.
_SLOW_FACTOR = 1.25
# Recompilation and the first optimizer step come a few iterations after the first compilation.
_CALM_ITERATIONS = 5


@dataclass(frozen=True)
class Unsteady:
    """On one rank, in nanoseconds."""

    warm_up_iterations: int = 0
    warm_up_sum: int = 0
    warm_up_excess: int = 0
    loader_start: int = 0
    sums: dict[str, int] = field(default_factory=dict)  # What the steady figures leave out

    @classmethod
    def total(cls, parts: Collection[Unsteady]) -> Unsteady:
        names = dict.fromkeys(name for part in parts for name in part.sums)
        return cls(
            sum(part.warm_up_iterations for part in parts),
            sum(part.warm_up_sum for part in parts),
            sum(part.warm_up_excess for part in parts),
            sum(part.loader_start for part in parts),
            {name: sum(part.sums.get(name, 0) for part in parts) for name in names},
        )


def find_unsteady(times: Mapping[str, Statistic], opening: Sequence[Mapping[str, int]]) -> Unsteady:
    """`times` has all of one loader's iterations, and `opening` the first of them one by one."""
    if not times:
        return Unsteady()
    sums, iterations = Counter(sums_of(times)), iterations_in(times)
    warm_up = opening[: count_warm_up(opening)]
    left_out: Counter[str] = Counter()
    for iteration in warm_up:
        left_out.update(iteration)
    warm_up_sum = left_out[WHOLE]

    # A start costs what its first batch takes longer than any other.
    starts = times[_START].count if _START in times else 0
    usual_fetch = (sums[_DATA] - sums[_START]) / max(iterations - starts, 1)
    starts_in_warm_up = sum(_START in iteration for iteration in warm_up)
    early = max(round(left_out[_START] - starts_in_warm_up * usual_fetch), 0)
    later = sums[_START] - left_out[_START] - (starts - starts_in_warm_up) * usual_fetch
    later = max(round(later), 0)

    # Without waits: a rank also waits for its peers' loaders to start.
    warm_up_work = warm_up_sum - left_out[_SYNC] - early
    left_out.update(dict.fromkeys((WHOLE, _DATA, _START), later))
    steady = sums - left_out
    steady_work = (steady[WHOLE] - steady[_SYNC]) / (iterations - len(warm_up))
    excess = max(round(warm_up_work - len(warm_up) * steady_work), 0)
    return Unsteady(len(warm_up), warm_up_sum, excess, early + later, dict(left_out))


def count_warm_up(opening: Sequence[Mapping[str, int]]) -> int:
    """Warm-up starts with a slow first iteration, and ends before the first calm stretch."""
    if len(opening) < 3:
        return 0
    # Without the fetch: a loader's start is set apart, and its bursts are no warm-up.
    lengths = [times[WHOLE] - times.get(_DATA, 0) for times in opening]
    # The last third says what is usual. Its 90th percentile lets slow iterations that keep coming
    # back, such as the updates under gradient accumulation, pass as usual too.
    candidates = len(lengths) - max(len(lengths) // 3, 2)  # The very last batch may be a short one.
    later = sorted(lengths[candidates:])
    limit = _SLOW_FACTOR * later[round(0.9 * (len(later) - 1))]
    if lengths[0] <= limit:
        return 0
    count = 1
    for index in range(1, candidates):
        if index - count == _CALM_ITERATIONS:
            break
        if lengths[index] > limit:
            count = index + 1
    return count
