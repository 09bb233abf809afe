"""Pools the ranks' stalls by culprit. Where one rank stalls, the others stall in a wait."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import legs
from lightning_cudatime.diagnosis.ranks import Rank
from lightning_cudatime.summary import Stall


class Stalls(NamedTuple):
    seconds: float  # What they add to the mean iteration
    iterations: int  # The ones that this mean is over
    rank: int | None  # If they are one rank's
    worst: Stall  # As the rank that lost most has them


def pool_stalls(ranks: Sequence[Rank]) -> dict[str, Stalls]:
    """By the name of a hook, or else of a leg. Waits that no rank's stall explains come last."""
    by_culprit: dict[str, dict[Rank, list[Stall]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        for stall in rank.window.stalls:
            culprit = legs.GRADIENT_SYNC if _is_wait(stall) else stall.name or stall.leg
            by_culprit[culprit][rank].append(stall)
    waits = by_culprit.pop(legs.GRADIENT_SYNC, {})
    waited = {rank: _mean(rank, waits.get(rank, [])) for rank in ranks}

    pooled: dict[str, Stalls] = {}
    for culprit, by_rank in by_culprit.items():
        own = Counter({rank: _mean(rank, stalls) for rank, stalls in by_rank.items()})
        # They add up if ranks stall in turn, which shows in their waits, and not if all at once.
        seconds = min(sum(own.values()), max(own[rank] + waited[rank] for rank in ranks))
        waited = {rank: max(wait - (seconds - own[rank]), 0) for rank, wait in waited.items()}
        ((rank, most),) = own.most_common(1)
        worst = _merged(by_rank[rank])
        is_its_own = (
            len(ranks) > 1
            and most >= limits.ONE_RANKS_PART * sum(own.values())
            and worst.count >= limits.LEAST_STALLS_OF_ONE_RANK
        )
        blamed = rank.row.rank if is_its_own else None
        pooled[culprit] = Stalls(seconds, rank.window.iterations, blamed, worst)

    rank = min(ranks, key=waited.__getitem__)
    if waited[rank]:
        worst = _merged(waits[rank])
        pooled[legs.GRADIENT_SYNC] = Stalls(waited[rank], rank.window.iterations, None, worst)
    return pooled


def _is_wait(stall: Stall) -> bool:
    return stall.leg in legs.WAITS and stall.name is None


def _mean(rank: Rank, stalls: Sequence[Stall]) -> float:
    return sum(stall.excess for stall in stalls) / rank.window.iterations


def _merged(stalls: Sequence[Stall]) -> Stall:
    """A collection strikes in any leg. The costliest, which comes first, stands for all."""
    first = stalls[0]
    count, excess = sum(it.count for it in stalls), sum(it.excess for it in stalls)
    return Stall(first.leg, first.kind, first.name, count, excess, first.steps)
