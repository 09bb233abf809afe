"""Finds the cards that run below the clock which they should have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis.ranks import Rank
from lightning_cudatime.summary import THROTTLES, GpuUse


class Throttle(NamedTuple):
    reason: str | None  # A ClockLimit, or None if the card gives none
    share: float  # Of the time
    clock: float  # In that share
    usual_clock: float
    has_peers: bool  # The usual clock is theirs, and otherwise the card's highest.

    @property
    def loss(self) -> float:
        """The part of its kernels' time that it costs, if they all scale with the clock."""
        return self.share * max(1 - self.clock / self.usual_clock, 0.0)


def find_throttles(ranks: Sequence[Rank]) -> dict[Rank, Throttle]:
    by_model: dict[str, dict[Rank, GpuUse]] = defaultdict(dict)
    for rank in ranks:
        if (use := rank.window.gpu) and use.clock:
            by_model[rank.row.device.partition(" ")[2]][rank] = use
    found: dict[Rank, Throttle | None] = {}
    for cards in by_model.values():
        sound = [use for use in cards.values() if use.throttled < limits.THROTTLED_PART]
        clocks = sorted(((use.clock or 0, _is_capped(use)) for use in sound), reverse=True)
        usual = clocks[int((len(clocks) - 1) * limits.USUAL_QUANTILE)] if clocks else None
        found |= {rank: _throttle(rank, use, usual) for rank, use in cards.items()}
    return {rank: throttle for rank, throttle in found.items() if throttle}


def _throttle(rank: Rank, use: GpuUse, peers: tuple[float, bool] | None) -> Throttle | None:
    """`peers` is the usual card's clock, and whether it is at its power cap."""
    if use.throttled_clock:
        # A hardware slowdown comes with heat or a power brake, which say more.
        reason = max(THROTTLES, key=lambda it: use.clock_limits.get(it, 0))
        highest = rank.row.card and rank.row.card.max_clock
        has_peers = bool(peers) and peers != (use.clock, _is_capped(use))
        usual = peers[0] if peers and has_peers else highest or use.throttled_clock
        found = Throttle(reason, use.throttled, use.throttled_clock, usual, has_peers)
        if use.throttled >= limits.THROTTLED_PART or found.loss >= limits.LEAST_THROTTLED_LOSS:
            return found
    if not (peers and use.clock):
        return None
    alone_at_cap = _is_capped(use) and not peers[1]
    if use.clock < peers[0] * (
        limits.FAR_BELOW_UNCAPPED_PEERS if alone_at_cap else limits.FAR_BELOW_PEERS
    ):
        return Throttle("power_cap" if _is_capped(use) else None, 1.0, use.clock, peers[0], True)
    return None


def _is_capped(use: GpuUse) -> bool:
    return use.clock_limits.get("power_cap", 0) >= limits.MAJORITY
