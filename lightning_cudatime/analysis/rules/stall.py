"""A few iterations are far longer than their neighbours, or the hooks between epochs are long.

The core picks out such iterations as they finish, by the limits in measure/clocks.py.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from lightning_cudatime.analysis import advice
from lightning_cudatime.analysis.causes import Cause
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import (
    LARGE_SHARE,
    LEAST_SHARE,
    LEAST_TOTAL,
    Explanation,
    Rule,
    is_large,
)
from lightning_cudatime.model.phases import DATA, GRADIENT_SYNC, WAITS, logged_name
from lightning_cudatime.model.schema import Finding, Stall, Summary
from lightning_cudatime.words import counted, duration, listed

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

# Stalls are put down to one rank if it has this part of them, at least so many times.
_ONE_RANKS_PART = 2 / 3
_LEAST_STALLS_OF_ONE_RANK = 2


class Stalls(NamedTuple):
    seconds: float  # What they add to the mean iteration
    iterations: int  # The ones that this mean is over
    rank: int | None  # If they are one rank's
    worst: Stall  # As the rank that lost most has them


def pool_stalls(ranks: Sequence[Rank]) -> dict[str, Stalls]:
    """By the name of a hook, or else of a phase. Where one rank stalls, the others stall in a wait.

    Waits that no rank's stall explains come last.
    """
    by_culprit: dict[str, dict[Rank, list[Stall]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        for stall in rank.stalls:
            culprit = stall.name or (GRADIENT_SYNC if stall.leg in WAITS else stall.leg)
            by_culprit[culprit][rank].append(stall)
    waits = by_culprit.pop(GRADIENT_SYNC, {})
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
            and most >= _ONE_RANKS_PART * sum(own.values())
            and worst.count >= _LEAST_STALLS_OF_ONE_RANK
        )
        blamed = rank.row.rank if is_its_own else None
        pooled[culprit] = Stalls(seconds, rank.window.iterations, blamed, worst)

    rank = min(ranks, key=waited.__getitem__)
    if waited[rank]:
        worst = _merged(waits[rank])
        pooled[GRADIENT_SYNC] = Stalls(waited[rank], rank.window.iterations, None, worst)
    return pooled


def _mean(rank: Rank, stalls: Sequence[Stall]) -> float:
    return sum(stall.excess for stall in stalls) / rank.window.iterations


def _merged(stalls: Sequence[Stall]) -> Stall:
    """A collection strikes in any phase. The costliest, which comes first, stands for all."""
    count, excess = sum(it.count for it in stalls), sum(it.excess for it in stalls)
    return replace(stalls[0], count=count, excess=excess)


class Stalled(Rule):
    def in_iterations(self, job: Job) -> Iterator[Finding]:
        unnamed = sum(it.seconds for it in job.stalls.values() if not it.worst.name)
        for culprit, stalls in job.stalls.items():
            if (
                stalls.seconds >= LEAST_SHARE * job.iter_time
                and stalls.seconds * stalls.iterations >= LEAST_TOTAL
                and (stalls.worst.name or unnamed >= LARGE_SHARE * job.iter_time)
            ):
                after = job.period([Cause(self.kind, culprit)])
                yield job.finding(
                    self.kind, _explain(stalls), stalls.seconds, after, iterations=stalls.iterations
                )

    def in_run(self, summary: Summary, main_stage: str) -> Iterator[Finding]:
        hooks = [
            cost
            for cost in summary.outside_iterations
            if cost.during == "other" and cost.kind not in ("loader_start", "sanity_check", "wait")
        ]
        # One of them may only have waited for the device to finish the last iterations.
        seconds = min(sum(cost.sum for cost in hooks), summary.run["other"])
        if is_large(summary, seconds):
            most = min(hooks, key=lambda cost: abs(cost.sum - seconds))
            text = (
                f"Hooks between loops and epochs took {duration(seconds)}. The costliest is "
                f"{_name_of(most.kind, most.name)}, with up to {duration(most.max)} at a time. "
                f"{advice.for_hook(most.kind)}"
            )
            evidence = {"name": most.name, "times": round(most.sum / most.max) if most.max else 0}
            yield self.run_finding(summary, main_stage, seconds, text, evidence)


def _explain(stalls: Stalls) -> Explanation:
    worst, phase = stalls.worst, logged_name(stalls.worst.leg)
    mean = worst.excess / worst.count
    culprit = f", in {_name_of(worst.kind, worst.name)}" if worst.name else ""
    where = "" if stalls.rank is None else f" on rank {stalls.rank}"
    steps = f"step{'s' * (len(worst.steps) > 1)} {listed(worst.steps)}"
    text = (
        f"{worst.count:,} of {counted(stalls.iterations, 'iteration')} stalled{where} for "
        f"{duration(mean)}{' on average' * (worst.count > 1)}{culprit} ({phase}), "
        f"{'the longest ' * (worst.count > len(worst.steps))}at {steps}. {_cure(worst)}"
    )
    evidence = {"name": worst.name, "times": worst.count, "mean": mean, "steps": worst.steps}
    return Explanation(phase, text, evidence, stalls.rank)


def _name_of(kind: str | None, name: str) -> str:
    return f"checkpointing by {name}" if kind == "checkpoint" else name


def _cure(stall: Stall) -> str:
    if stall.kind:
        return advice.for_hook(stall.kind)
    if stall.leg == DATA:
        return "Prefetch enough batches to outlast a stall: num_workers times prefetch_factor."
    if stall.leg in WAITS:
        return "No rank was late, so look at the network at those steps, with NCCL_DEBUG=INFO."
    return (
        "Look at what is special there: a new input shape, which is compiled or tuned "
        "again, or work that is done every so many steps."
    )
