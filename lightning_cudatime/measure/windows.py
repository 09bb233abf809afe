"""Turns the core's digests into a rank's usual iteration and its stalls."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import sqrt

from lightning_cudatime._core import Digest, PhaseSums, Stalls, Sums
from lightning_cudatime.model.phases import COLUMNS, DATA, PHASES, SECONDS
from lightning_cudatime.model.schema import Hook, PhaseTimes, Stall, TimedStall, Window

# Slow fetches that come once in so many iterations are the loader's pace. N workers that cannot
# keep up are waited for once in N; twice that allows for the batches that they prefetch.
_BURST_PERIOD, _BURST_PERIOD_PER_WORKER = 16, 2
# These keep a rank's snapshot short.
_MOST_HOOKS_IN_A_PHASE, _MOST_CULPRITS, _MOST_STEPS, _MOST_TIMED_STALLS = 4, 6, 5, 100

_NAMES = list(PHASES)
_SLOW_FETCH = (COLUMNS[DATA], None)


def window_of(
    digests: Sequence[Digest], callees: Sequence[tuple[str, str]], workers: int
) -> tuple[Window | None, list[TimedStall]]:
    """With its longest stalls one by one. `digests` has one for each of the stage's loaders."""
    usual = [digest.usual for digest in digests]
    stalls: dict[tuple[int, int | None], list[Stalls]] = defaultdict(list)
    for digest in digests:
        for culprit, of_culprit in digest.stalls.items():
            stalls[culprit].append(of_culprit)
    iterations = _count(usual) + _count(each.sums for group in stalls.values() for each in group)

    # Workers that cannot keep up hand their batches over in bursts. That is usual, and no stall.
    slow_fetches = _count(each.sums for each in stalls.get(_SLOW_FETCH, []))
    period = max(_BURST_PERIOD, _BURST_PERIOD_PER_WORKER * workers)
    if has_bursts := slow_fetches > 1 and slow_fetches * period >= iterations:
        usual += (each.sums for each in stalls.pop(_SLOW_FETCH))
    if not _count(usual):
        return None, []

    found, timed = [], []
    for (column, callee), parts in stalls.items():
        phase, (kind, name) = _NAMES[column], (None, None) if callee is None else callees[callee]
        longest = sorted((it for part in parts for it in part.longest), key=lambda it: -it[0])
        count, excess = _count(part.sums for part in parts), sum(part.excess for part in parts)
        steps = sorted(step for _, step, _ in longest[:_MOST_STEPS])
        found.append(Stall(phase, kind, name, count, excess * SECONDS, steps))
        timed += [TimedStall(step, start, more, phase, name) for more, step, start in longest]
    found.sort(key=lambda stall: -stall.excess)
    timed.sort(key=lambda stall: -stall.excess)
    window = Window(
        iterations, _phases(usual, callees), found[:_MOST_CULPRITS], has_bursts, None, None
    )
    return window, timed[:_MOST_TIMED_STALLS]


def _count(parts: Iterable[Sums]) -> int:
    return sum(part.count for part in parts)


def _phases(parts: Sequence[Sums], callees: Sequence[tuple[str, str]]) -> dict[str, PhaseTimes]:
    iterations = _count(parts)
    sums: dict[int, list[PhaseSums]] = defaultdict(list)
    calls: Counter[tuple[int, int]] = Counter()
    for part in parts:
        calls.update(part.calls)
        for column, of_column in part.phases.items():
            sums[column].append(of_column)
    hooks: dict[int, list[Hook]] = defaultdict(list)
    for (callee, column), length in calls.most_common():
        if length and len(hooks[column]) < _MOST_HOOKS_IN_A_PHASE:
            hooks[column].append(Hook(*callees[callee], length * SECONDS / iterations))
    return {_NAMES[it]: _means(sums[it], iterations, hooks[it]) for it in sorted(sums)}


def _means(parts: Sequence[PhaseSums], iterations: int, hooks: list[Hook]) -> PhaseTimes:
    counts, sums, minima, maxima, _ = zip(*(part.device for part in parts), strict=True)
    count, device = sum(counts), sum(sums)
    variance = sum(part.squares for part in parts) / count - (device / count) ** 2
    return PhaseTimes(
        frequency=count / iterations,
        device=device * SECONDS / iterations,
        host=sum(part.host for part in parts) * SECONDS / iterations,
        exposed=sum(part.exposed for part in parts) * SECONDS / iterations,
        lead=sum(part.lead for part in parts) * SECONDS / iterations,
        min=min(minima) * SECONDS,
        max=max(maxima) * SECONDS,
        deviation=sqrt(max(variance, 0)) * SECONDS,
        hooks=hooks,
    )
