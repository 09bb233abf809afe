"""Compares ranks by their own work. Waiting is not work, so a rank that waits is never blamed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from math import inf, sqrt
from typing import NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import legs
from lightning_cudatime.summary import Leg, RankRow, Window

_NO_TIME = Leg(1, 0, 0, 0, 0, 0, 0, 0, [])


class Rank:
    """One rank's usual iteration."""

    def __init__(self, row: RankRow, window: Window, *, waits_in_kernels: bool = False) -> None:
        """`waits_in_kernels` is NCCL's way: the device waits for others, and the host goes on."""
        self.row, self.waits_in_kernels = row, waits_in_kernels
        self.window = _with_waits_apart(
            _with_launches_apart(window) if waits_in_kernels else window
        )
        self.total = sum(leg.device for leg in self.window.legs.values())
        self.waits = self.time_in(legs.WAITS)
        self.work = self.total - self.waits
        self.starved = (window.core_wait or 0) * self.total  # Its wait for a free core

    def time_in(self, names: Iterable[str]) -> float:
        known = self.window.legs
        return sum(known[name].device for name in names if name in known)

    def least_time_in(self, names: Iterable[str]) -> float:
        known = self.window.legs
        return sum(known[name].min * known[name].frequency for name in names if name in known)

    def laps(self) -> list[list[str]]:
        """Its work from each wait to the next. Ranks start each lap level with one another."""
        laps: list[list[str]] = [[]]
        for name in legs.IN_ORDER:
            if name not in legs.WAITS:
                laps[-1].append(name)
            elif name in self.window.legs:
                laps.append([])
        *others, last = laps  # The last runs on into the next iteration.
        return [last + others[0], *others[1:]] if others else laps

    def stalled(self, names: Collection[str] = legs.IN_ORDER) -> float:
        """What stalls in those legs add to the mean iteration."""
        excess = sum(stall.excess for stall in self.window.stalls if stall.leg in names)
        return excess / self.window.iterations

    def pinning_lags(self) -> bool:
        return (self.window.awaits_pinning or 0) >= limits.MAJORITY

    def starved_beside(self, other: Rank) -> float:
        """How much longer it waits for a core. On a busy machine that falls on a rank by chance."""
        return max(self.starved - other.starved, 0.0)

    def workers_keep_up(self) -> bool:
        return (self.window.stocked or 0) >= limits.STOCKED_SHARE and not self.window.has_bursts

    def variances(self, names: Collection[str] = legs.WORK) -> dict[str, float]:
        known = self.window.legs.items()
        return {name: it.frequency * it.deviation**2 for name, it in known if name in names}

    def noise(self, names: Collection[str] = legs.WORK) -> float:
        """How far its mean in those legs could be off by chance."""
        variance = sum(self.variances(names).values())
        samples = max(self.window.iterations / limits.ITERATIONS_PER_SAMPLE, 1)
        return limits.STANDARD_ERRORS * sqrt(variance / samples)


def _with_waits_apart(window: Window) -> Window:
    """Moves what hooks wait for other ranks to the wait between steps."""
    known = dict(window.legs)
    for name, leg in window.legs.items():
        hook = next((hook for hook in leg.hooks if hook.kind == "wait"), None)
        if hook and name not in legs.WAITS:
            # The rest of the hook's time was a wait for the device.
            waited = min(hook.mean, leg.exposed)
            others = [other for other in leg.hooks if other is not hook]
            known[name] = replace(_lengthened(leg, -waited), hooks=others)
            known[legs.STEP_SYNC] = _lengthened(known.get(legs.STEP_SYNC, _NO_TIME), waited)
    stalls = [
        replace(stall, leg=legs.STEP_SYNC, kind=None, name=None) if stall.kind == "wait" else stall
        for stall in window.stalls
    ]
    return replace(window, legs=known, stalls=stalls)


def _with_launches_apart(window: Window) -> Window:
    """Moves the host's copying into and out of DDP's buckets to the pass that it belongs to."""
    known = dict(window.legs)
    for wait, work in ((legs.BUFFER_SYNC, legs.FORWARD), (legs.GRADIENT_SYNC, legs.BACKWARD)):
        if wait in known and work in known:
            most = limits.MOST_COPYING_PER_PASS * known[work].host
            copying = min(known[wait].exposed, most)
            known[wait] = _lengthened(known[wait], -copying)
            known[work] = _lengthened(known[work], copying)
    return replace(window, legs=known)


def _lengthened(leg: Leg, by: float) -> Leg:
    return replace(leg, device=leg.device + by, host=leg.host + by, exposed=leg.exposed + by)


class Straggler(NamedTuple):
    rank: Rank
    excess: float
    leg: str  # The one in which it differs most
    idles: bool = False  # Its phases are as long as its peers', but its GPU stands idle in them.


def usual_rank(ranks: Sequence[Rank], names: Collection[str] = legs.WORK) -> Rank:
    ascending = sorted(ranks, key=lambda rank: rank.time_in(names))
    return ascending[int((len(ranks) - 1) * limits.USUAL_QUANTILE)]


def find_stragglers(
    ranks: Sequence[Rank], *, in_lockstep: bool, sees_all_waits: bool
) -> list[Straggler]:
    """The slowest comes first. At least one rank is none."""
    if sees_all_waits:
        found = _slower_in(legs.WORK, ranks, waited_for=in_lockstep)
        if in_lockstep and not found:
            # Ranks that work equally long may be slow in different laps. But so may starved ones.
            in_laps = (_slower_in(lap, ranks, waited_for=True) for lap in ranks[0].laps())
            found = [it for it in chain(*in_laps) if it.rank.starved < limits.MAJORITY * it.excess]
    else:
        # A hidden wait looks like work, so only what all ranks begin together can be compared.
        found = _slower_in(legs.INPUT, ranks, waited_for=False)
        for names in ([legs.BACKWARD], [legs.OPTIMIZER, legs.AFTER_STEP]) if in_lockstep else ():
            found += _slower_in(names, ranks, waited_for=True, sees_all_waits=False)
    worst = {it.rank: it for it in sorted(found, key=lambda it: it.excess)}
    return sorted(worst.values(), key=lambda it: -it.excess)[: len(ranks) - 1]


def _slower_in(
    names: Collection[str], ranks: Sequence[Rank], *, waited_for: bool, sees_all_waits: bool = True
) -> list[Straggler]:
    usual = usual_rank(ranks, names)
    usual_time, noise = usual.time_in(names), usual.noise(names)
    waits = usual.waits + usual.stalled(legs.WAITS)
    found = []
    for rank in ranks:
        excess = rank.time_in(names) - usual_time
        least = max(limits.WAIT_SHARE * rank.total, limits.LEAST_WAIT, noise)
        # NCCL's broadcast is no barrier: a rank early in its ring goes on, to wait out of sight.
        waited = waits if sees_all_waits else max(waits, usual.total - (rank.total - excess))
        most = waited / limits.WAITED_PART if waited_for else inf
        if least + rank.starved_beside(usual) < excess <= most:
            _, leg = max((rank.time_in([name]) - usual.time_in([name]), name) for name in names)
            found.append(Straggler(rank, excess, leg))
    return found


def least_waits(ranks: Sequence[Rank]) -> dict[str, float]:
    """In each of the waits, what even the rank that waits least has to."""
    return {name: min(rank.time_in([name]) for rank in ranks) for name in legs.WAITS}
