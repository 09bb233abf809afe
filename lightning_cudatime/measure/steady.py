"""Which of a loader's iterations are steady, and how far chance may have moved their mean."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from math import sqrt

from lightning_cudatime._core import Series
from lightning_cudatime.model.phases import COLUMNS, DATA, ITERATION, LOADER_START, SYNC
from lightning_cudatime.model.schema import Statistic, Unsteady
from lightning_cudatime.model.statistics import iterations_in

# How far above the later iterations one must lie to be slow. Less is within ordinary jitter.
_SLOW_FACTOR = 1.25
# Recompilation and the first optimizer step come a few iterations after the first compilation.
_CALM_ITERATIONS = 5

# Student's t at 97.5%, by the number of samples.
_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}
MOST_GROUPS = max(_T)

Group = tuple[int, Mapping[int, int]]  # A count of consecutive iterations, and their sums by column


def warm_up_of(series: Series, stepless: int) -> int:
    """How many of its first iterations are in no steady figure. So many have held no step."""
    wholes, fetches = (series.opening_lengths(COLUMNS[name]) for name in (ITERATION, DATA))
    # Without the fetch: a loader's start is set apart, and its bursts are no warm-up.
    lengths = [(it or 0) - (fetch or 0) for it, fetch in zip(wholes, fetches, strict=True)]
    if not stepless:
        return count_warm_up(lengths)
    # The one after them has only the last fetch of its window.
    return max(min(stepless + max(count_warm_up(lengths[stepless:]), 1), len(lengths) - 1), 0)


def count_warm_up(lengths: Sequence[int]) -> int:
    """Warm-up starts with a slow first iteration, and ends before the first few calm ones."""
    if len(lengths) < 3:
        return 0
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


def find_unsteady(
    series: Series, warm_up: int, times: Mapping[str, Statistic], names: Sequence[str]
) -> Unsteady:
    """`times` are the series' own, and `names` those of the columns."""
    if not times:
        return Unsteady()
    sums, iterations = Counter({name: it.sum for name, it in times.items()}), iterations_in(times)
    left_out = Counter({names[column]: it for column, it in series.opening_sum(warm_up).items()})
    warm_up_sum, steady_count = left_out[ITERATION], iterations - warm_up

    # A start costs what its first batch takes longer than any other.
    starts = times[LOADER_START].count if LOADER_START in times else 0
    usual_fetch = (sums[DATA] - sums[LOADER_START]) / max(iterations - starts, 1)
    opening_starts = series.opening_lengths(COLUMNS[LOADER_START])
    early_starts = warm_up - opening_starts[:warm_up].count(None)
    early = max(round(left_out[LOADER_START] - early_starts * usual_fetch), 0)
    later = sums[LOADER_START] - left_out[LOADER_START] - (starts - early_starts) * usual_fetch
    later = max(round(later), 0)
    first = max(round(next(filter(None, opening_starts[:1]), 0) - usual_fetch), 0)

    # Without waits: a rank also waits for its peers' loaders to start.
    warm_up_work = warm_up_sum - left_out[SYNC] - early
    left_out.update(dict.fromkeys((ITERATION, DATA, LOADER_START), later))

    # Each sampled iteration counts as the mean of the others, which leaves that as it is.
    count, by_column = series.sampled(warm_up)
    sampled = Counter({names[column]: it for column, it in by_column.items()})
    sampled.subtract(dict.fromkeys((ITERATION, DATA, LOADER_START), sampled[LOADER_START]))
    for name in sums if 0 < count < steady_count else ():
        others = sums[name] - left_out[name] - sampled[name]
        left_out[name] += sampled[name] - round(others * count / (steady_count - count))

    steady = sums - left_out
    steady_work = (steady[ITERATION] - steady[SYNC]) / steady_count
    excess = max(round(warm_up_work - warm_up * steady_work), 0)
    return Unsteady(warm_up, warm_up_sum, excess, early + later, dict(left_out), first)


def noise_of(loaders: Sequence[Sequence[Group]]) -> dict[int, float]:
    """The half-width of each column's 95% confidence interval, if a loader has two groups.

    Neighbouring iterations are not independent, so the samples are the means of a few long groups.
    """
    iterations = sum(count for groups in loaders for count, _ in groups)
    squares: dict[int, float] = defaultdict(float)
    for groups in (groups for groups in loaders if len(groups) > 1):
        total = sum(count for count, _ in groups)
        for column in set().union(*(sums for _, sums in groups)):
            samples = [(count, sums.get(column, 0)) for count, sums in groups]
            mean = sum(length for _, length in samples) / total
            spread = sum(count * (length / count - mean) ** 2 for count, length in samples)
            squares[column] += _T[len(groups)] ** 2 * total * spread / (len(groups) - 1)
    return {column: sqrt(square) / iterations for column, square in squares.items()}
