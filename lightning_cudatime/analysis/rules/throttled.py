"""A card runs below the clock that it should have. What that costs is not known."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lightning_cudatime.analysis.ranks import USUAL_QUANTILE, Rank
from lightning_cudatime.analysis.rule import Explanation, Rule
from lightning_cudatime.model.phases import COMPUTE
from lightning_cudatime.model.schema import THROTTLES, Finding, GpuUse
from lightning_cudatime.words import counted

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

# A card is throttled if it says so in this part of the readings, or loses this part of its speed.
_THROTTLED_PART, _LEAST_LOSS = 0.25, 0.03
# It works at its power cap if it says so in this part of them.
_CAPPED_PART = 0.5
# Cards of one model differ by a tenth at most. One that works at its power cap can be a third
# slower than peers that only wait for it.
_FAR_BELOW_PEERS, _FAR_BELOW_UNCAPPED_PEERS = 0.8, 0.65

# What is said of the card, and the cure
_WORDS = {
    "heat": ("is slowed by heat", "Check its cooling, or move the job off it."),
    "power_brake": (
        "is slowed by a power brake",
        "Check the machine's power supply, or move the job off it.",
    ),
    "hardware_slowdown": (
        "is slowed by its hardware, against heat or a surge of power",
        "Check its cooling and power supply, or move the job off it.",
    ),
    "power_cap": (
        "is held far back by its power cap",
        "Compare its power limit with the others', in nvidia-smi -q -d POWER.",
    ),
    None: (
        "has a low clock",
        "See whether its clocks were locked, in nvidia-smi -q -d CLOCK, or move the job off it.",
    ),
}


class Throttle(NamedTuple):
    reason: str | None  # None if the card gives none
    share: float  # Of the time
    clock: float  # In that share
    usual_clock: float
    has_peers: bool  # The usual clock is theirs, and otherwise the card's highest.

    @property
    def loss(self) -> float:
        """The part of its clock's cycles that it goes without."""
        return self.share * max(1 - self.clock / self.usual_clock, 0.0)


def find_throttles(ranks: Sequence[Rank]) -> dict[Rank, Throttle]:
    by_model: dict[str, dict[Rank, GpuUse]] = defaultdict(dict)
    for rank in ranks:
        if (use := rank.window.gpu) and use.clock:
            by_model[rank.row.device.partition(" ")[2]][rank] = use
    found: dict[Rank, Throttle | None] = {}
    for cards in by_model.values():
        sound = [use for use in cards.values() if use.throttled < _THROTTLED_PART]
        clocks = sorted(((use.clock or 0, _is_capped(use)) for use in sound), reverse=True)
        usual = clocks[int((len(clocks) - 1) * USUAL_QUANTILE)] if clocks else None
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
        if use.throttled >= _THROTTLED_PART or found.loss >= _LEAST_LOSS:
            return found
    if not (peers and use.clock):
        return None
    alone_at_cap = _is_capped(use) and not peers[1]
    if use.clock < peers[0] * (_FAR_BELOW_UNCAPPED_PEERS if alone_at_cap else _FAR_BELOW_PEERS):
        return Throttle("power_cap" if _is_capped(use) else None, 1.0, use.clock, peers[0], True)
    return None


def _is_capped(use: GpuUse) -> bool:
    return use.clock_limits.get("power_cap", 0) >= _CAPPED_PART


class Throttled(Rule):
    def in_iterations(self, job: Job) -> Iterator[Finding]:
        if job.throttles:
            slowest = max(job.throttles, key=lambda rank: job.throttles[rank].loss)
            yield job.finding(self.kind, _explain(job, slowest), 0.0)


def _explain(job: Job, rank: Rank) -> Explanation:
    throttle, row = job.throttles[rank], rank.row
    has_ranks = job.summary.world_size > 1
    state, cure = _WORDS[throttle.reason]
    whose = f" of rank {row.rank} ({row.host}, {row.device})" if has_ranks else ""
    when = f" for {throttle.share:.0%} of the time" if throttle.share < 0.995 else ""
    usual = "its peers run at" if throttle.has_peers else "its highest clock is"
    text = (
        f"The card{whose} {state}{when}: it runs at {throttle.clock:,.0f} MHz, and {usual} "
        f"{throttle.usual_clock:,.0f} MHz."
    )
    if len(job.throttles) > 1:
        text += f" In all, {counted(len(job.throttles), 'card')} are throttled."
    evidence = {
        "name": throttle.reason,
        "clock": throttle.clock,
        "usual_clock": throttle.usual_clock,
        "throttled_share": throttle.share,
        "cards": len(job.throttles),
    }
    blamed = row.rank if has_ranks and len(job.throttles) < len(job.ranks) else None
    return Explanation(COMPUTE, f"{text} {cure}", evidence, blamed)
