"""How far chance may have moved a steady mean: the half-width of its 95% confidence interval.

Neighbouring iterations are not independent, so the samples are the means of a few long batches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import sqrt

Block = tuple[int, Mapping[int, int]]  # A count of consecutive iterations, and their sums by column

# Student's t at 97.5%, by the number of batches.
_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}
_MOST_BATCHES = max(_T)


def noise_of(loaders: Sequence[Sequence[Block]]) -> dict[int, float]:
    """In nanoseconds, by column. Empty unless a loader has two blocks."""
    iterations = sum(count for blocks in loaders for count, _ in blocks)
    squares: dict[int, float] = defaultdict(float)
    for blocks in loaders:
        counts, columns = _batched(blocks)
        if len(counts) > 1:
            for column, sums in columns.items():
                squares[column] += _noise_of_total(counts, sums) ** 2
    return {column: sqrt(square) / iterations for column, square in squares.items()}


def _batched(blocks: Sequence[Block]) -> tuple[dict[int, int], dict[int, list[int]]]:
    """The count in each batch that has any, and each column's sums by batch."""
    total, before = sum(count for count, _ in blocks), 0
    counts: dict[int, int] = defaultdict(int)
    columns: dict[int, list[int]] = defaultdict(lambda: [0] * _MOST_BATCHES)
    for count, sums in blocks:
        batch = int((before + count / 2) * _MOST_BATCHES / total)
        counts[batch] += count
        for column, length in sums.items():
            columns[column][batch] += length
        before += count
    return counts, columns


def _noise_of_total(counts: Mapping[int, int], sums: Sequence[int]) -> float:
    total = sum(counts.values())
    mean = sum(sums) / total
    spread = sum(count * (sums[batch] / count - mean) ** 2 for batch, count in counts.items())
    return _T[len(counts)] * sqrt(total * spread / (len(counts) - 1))
