"""How far chance may have moved a steady mean: the half-width of its 95% confidence interval.

Neighbouring iterations are not independent, so the samples are the means of a few long batches.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from math import sqrt

Block = tuple[int, Mapping[str, int]]  # A count of consecutive iterations, and their sums

# Student's t at 97.5%, by the number of batches.
_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}


def noise_of(loaders: Sequence[Sequence[Block]]) -> dict[str, float]:
    """In nanoseconds, by phase and region. Empty unless a loader has two blocks."""
    iterations = sum(count for blocks in loaders for count, _ in blocks)
    squares: dict[str, float] = defaultdict(float)
    for blocks in loaders:
        if len(batches := _batched(blocks)) > 1:
            for name in dict.fromkeys(name for _, sums in batches for name in sums):
                squares[name] += _noise_of_sum(batches, name) ** 2
    return {name: sqrt(square) / iterations for name, square in squares.items()}


def _batched(blocks: Sequence[Block]) -> list[Block]:
    total, before = sum(count for count, _ in blocks), 0
    counts: Counter[int] = Counter()
    sums: dict[int, Counter[str]] = defaultdict(Counter)
    for count, of_block in blocks:
        batch = int((before + count / 2) * max(_T) / total)
        counts[batch] += count
        sums[batch].update(of_block)
        before += count
    return [(count, sums[batch]) for batch, count in counts.items()]


def _noise_of_sum(batches: Sequence[Block], name: str) -> float:
    total = sum(count for count, _ in batches)
    mean = sum(sums.get(name, 0) for _, sums in batches) / total
    spread = sum(count * (sums.get(name, 0) / count - mean) ** 2 for count, sums in batches)
    return _T[len(batches)] * sqrt(total * spread / (len(batches) - 1))
