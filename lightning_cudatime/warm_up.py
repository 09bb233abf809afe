"""Finds how many of a loader's first iterations were warm-up: tuning, compilation, allocation."""

from collections.abc import Mapping, Sequence

from lightning_cudatime.phases import ITERATION, LOADER_START

# How far above the later iterations one must lie to be slow. Less is within ordinary jitter.
_SLOW_FACTOR = 1.25
# Recompilation and the first optimizer step come a few iterations after the first compilation.
_CALM_ITERATIONS = 5


def count_warm_up(opening: Sequence[Mapping[int, int]]) -> int:
    """Warm-up starts with a slow first iteration, and ends before the first calm stretch."""
    if len(opening) < 2:
        return 0
    lengths = [times[ITERATION] - times.get(LOADER_START, 0) for times in opening]
    # The last third says what is usual. Its 90th percentile lets slow iterations that keep coming
    # back, such as the updates under gradient accumulation, pass as usual too.
    candidates = len(lengths) - max(len(lengths) // 3, 1)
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
