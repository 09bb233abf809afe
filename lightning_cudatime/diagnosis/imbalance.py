"""Tells waiting for whichever rank is last this time from waiting for the network."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import causes, legs
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.diagnosis.ranks import Rank, Straggler
from lightning_cudatime.diagnosis.stretches import cut
from lightning_cudatime.summary import Window


class Imbalance(NamedTuple):
    seconds: float
    rank: Rank  # One whose work varies as most ranks' does
    leg: str
    cause: Cause
    masked: float  # How much more it would be without the straggler


def find_imbalance(ranks: Sequence[Rank], waits: float, straggler: Straggler | None) -> Imbalance:
    """The part of `waits` that is spent on whichever rank is last this time.

    Two things must hold: the waits vary, and the ranks' work varies enough to explain that. Either
    alone is an uneven network, or batches that are long on all ranks at once.
    """
    others = [rank for rank in ranks if not straggler or rank is not straggler.rank]
    typical = sorted(others, key=lambda rank: sum(rank.variances().values()))[len(others) // 2]
    variances = typical.variances()
    # How far the last of n ranks can lie above their mean (Samuelson's inequality), and ever has.
    possible = sqrt(sum(variances.values()) * (len(ranks) - 1))
    known = typical.window.legs
    seen = sum(known[name].max * known[name].frequency - known[name].device for name in variances)
    unavoidable = sum(min(rank.least_time_in([name]) for rank in ranks) for name in legs.WAITS)
    leg = max(variances, key=variances.__getitem__)
    head_start = _head_start(typical, leg, straggler) if straggler else 0.0
    seconds = max(min(waits - unavoidable, possible - head_start, seen - head_start), 0.0)
    masked = min(max(min(_wait_by_chance(typical, len(ranks)), seen) - seconds, 0.0), head_start)
    return Imbalance(seconds, typical, leg, _cause_in(typical.window, leg), masked)


def _wait_by_chance(rank: Rank, count: int) -> float:
    """For the last of so many like it, if their work varies normally (Blom's approximation).

    A wait is the difference of two ranks' work, so its variance is twice that which they do not
    have in common.
    """
    variance = min(_recurring_variance(rank, legs.WORK), _recurring_variance(rank, legs.WAITS) / 2)
    return sqrt(variance) * NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def _recurring_variance(rank: Rank, names: Collection[str]) -> float:
    """Without each leg's longest: DDP regroups its gradients in one forward, and waits in it."""
    total = 0.0
    for name, variance in rank.variances(names).items():
        leg = rank.window.legs[name]
        others = max(leg.frequency * rank.window.iterations - 1, 1)
        of_longest = leg.frequency * (leg.max - leg.device / leg.frequency) ** 2 / others
        total += max(variance - of_longest, 0.0)
    return total


def _head_start(rank: Rank, leg: str, straggler: Straggler) -> float:
    """By how much the leg may vary at no cost, as the straggler is always that much later."""
    lap = next(lap for lap in rank.laps() if leg in lap)
    assured = straggler.rank.least_time_in(lap) - rank.least_time_in(lap)
    return max(min(assured, straggler.excess), 0.0)


def _cause_in(window: Window, name: str) -> Cause:
    """A loader's or a hook's uneven time can be dropped. The step's can only be evened out."""
    leg = window.legs[name]
    varying = leg.device - leg.min * leg.frequency
    for stretch in cut(window, {}):
        is_most = stretch.idle + stretch.device >= limits.MAJORITY * varying
        if stretch.leg == name and stretch.cause and is_most:
            return stretch.cause
    return causes.IMBALANCE
