"""Turns the core's digests into a rank's usual iteration and its stalls."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import sqrt

from lightning_cudatime._core import Digest, LegSums, Stalls, Sums
from lightning_cudatime.phases import DATA, NAMES
from lightning_cudatime.phases import SECONDS_PER_NANOSECOND as SECONDS
from lightning_cudatime.summary import Hook, Leg, Payer, Stall, Window
from lightning_cudatime.thresholds import BURST_PERIOD, BURST_PERIOD_PER_WORKER

# These keep a rank's row short.
_MOST_HOOKS_IN_A_LEG = 4
_MOST_CULPRITS = 6
_MOST_STEPS = 5

_MOST_TIMED_STALLS = 100


@dataclass(frozen=True)
class TimedStall:
    """One stall, in nanoseconds."""

    step: int
    start: int
    excess: int
    leg: str
    name: str | None


def window_of(digests: Sequence[Digest], payers: Sequence[Payer], workers: int) -> Window | None:
    """`digests` has one for each of the stage's loaders. What no mark tells is left unknown."""
    usual = [digest.usual for digest in digests]
    stalls: dict[tuple[int, int | None], list[Stalls]] = defaultdict(list)
    for digest in digests:
        for culprit, of_culprit in digest.stalls.items():
            stalls[culprit].append(of_culprit)
    iterations = _count(usual) + _count(each.sums for group in stalls.values() for each in group)

    # Workers that cannot keep up hand their batches over in bursts. That is usual, and no stall.
    slow_fetches = [each.sums for each in stalls.get((DATA, None), [])]
    period = max(BURST_PERIOD, BURST_PERIOD_PER_WORKER * workers)
    has_bursts = _count(slow_fetches) > 1 and _count(slow_fetches) * period >= iterations
    if has_bursts:
        del stalls[DATA, None]
        usual += slow_fetches
    if not _count(usual):
        return None

    found = [
        _stall(NAMES[column], None if payer is None else payers[payer], group)
        for (column, payer), group in stalls.items()
    ]
    found.sort(key=lambda stall: -stall.excess)
    legs = _legs(usual, payers)
    return Window(
        iterations, legs, found[:_MOST_CULPRITS], has_bursts, stocked=None, core_wait=None
    )


def timed_stalls(
    digests: Sequence[Digest], payers: Sequence[Payer], *, has_bursts: bool
) -> list[TimedStall]:
    """The longest, one by one."""
    stalls = [
        TimedStall(
            step, start, excess, NAMES[column], None if payer is None else payers[payer].name
        )
        for digest in digests
        for (column, payer), of_culprit in digest.stalls.items()
        if not (has_bursts and (column, payer) == (DATA, None))
        for excess, step, start in of_culprit.longest
    ]
    return sorted(stalls, key=lambda stall: -stall.excess)[:_MOST_TIMED_STALLS]


def _count(parts: Iterable[Sums]) -> int:
    return sum(part.count for part in parts)


def _legs(parts: Sequence[Sums], payers: Sequence[Payer]) -> dict[str, Leg]:
    iterations = _count(parts)
    legs: dict[int, list[LegSums]] = defaultdict(list)
    calls: Counter[tuple[int, int]] = Counter()
    for part in parts:
        calls.update(part.calls)
        for column, sums in part.legs.items():
            legs[column].append(sums)
    hooks: dict[int, list[Hook]] = defaultdict(list)
    for (payer, column), length in calls.most_common():
        if length and len(hooks[column]) < _MOST_HOOKS_IN_A_LEG:
            hooks[column].append(Hook(*payers[payer], length * SECONDS / iterations))
    return {NAMES[column]: _leg(legs[column], iterations, hooks[column]) for column in sorted(legs)}


def _leg(parts: Sequence[LegSums], iterations: int, hooks: list[Hook]) -> Leg:
    count = sum(part.device.count for part in parts)
    device = sum(part.device.sum for part in parts)
    variance = sum(part.squares for part in parts) / count - (device / count) ** 2
    return Leg(
        frequency=count / iterations,
        device=device * SECONDS / iterations,
        host=sum(part.host for part in parts) * SECONDS / iterations,
        exposed=sum(part.exposed for part in parts) * SECONDS / iterations,
        lead=sum(part.lead for part in parts) * SECONDS / iterations,
        min=min(part.device.min for part in parts) * SECONDS,
        max=max(part.device.max for part in parts) * SECONDS,
        deviation=sqrt(max(variance, 0)) * SECONDS,
        hooks=hooks,
    )


def _stall(leg: str, payer: Payer | None, parts: Sequence[Stalls]) -> Stall:
    longest = sorted((it for part in parts for it in part.longest), key=lambda it: -it[0])
    return Stall(
        leg=leg,
        kind=payer.kind if payer else None,
        name=payer.name if payer else None,
        count=_count(part.sums for part in parts),
        excess=sum(part.excess for part in parts) * SECONDS,
        steps=sorted(step for _, step, _ in longest[:_MOST_STEPS]),
    )
