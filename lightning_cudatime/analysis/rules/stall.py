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
from lightning_cudatime.analysis.places import NOWHERE, Place, beyond, place_in
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.roles import FOREIGN, MODEL, UNCLEAR
from lightning_cudatime.analysis.rule import (
    LARGE_SHARE,
    LEAST_SHARE,
    LEAST_TOTAL,
    Explanation,
    Rule,
    is_large,
)
from lightning_cudatime.analysis.sites import OUTSIDE
from lightning_cudatime.model.phases import (
    BACKWARD,
    COMPUTE,
    DATA,
    GRADIENT_SYNC,
    PASSES,
    WAITS,
    logged_name,
)
from lightning_cudatime.model.schema import OWN_CALLBACK, Finding, RankRow, Stall, Summary
from lightning_cudatime.model.stacks import BETWEEN, STALLS, USUAL, WORKERS
from lightning_cudatime.words import counted, duration, listed

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

# Stalls are put down to one rank if it has this part of them, at least so many times.
_ONE_RANKS_PART = 2 / 3
_LEAST_STALLS_OF_ONE_RANK = 2
_OVER_LATENESS = 2  # Then at most half of a stall can be a wait for a late rank.
_SHORT_EPOCH = 8  # Batches
_NO_HOOKS = ("loader_start", "sanity_check", "wait")


class Stalls(NamedTuple):
    seconds: float  # What they add to the mean iteration
    iterations: int  # The ones that this mean is over
    rank: int | None  # If they are one rank's
    worst: Stall  # As the rank that lost most has them
    row: RankRow  # That rank's


def pool_stalls(summary: Summary, stage: str, ranks: Sequence[Rank]) -> dict[str, Stalls]:
    """By the name of a hook, or else of a phase. Where one rank stalls, the others stall in a wait.

    Waits that no rank's stall explains come last.
    """
    start = summary.stages[stage].loader_start
    between = start.inside_iterations + start.outside_iterations + summary.run["other"]
    # How long after the others a rank may begin an epoch's first step
    lateness = between / max(start.times - 1, 1) if summary.world_size > 1 else 0.0

    by_culprit: dict[str, dict[Rank, list[Stall]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        for stall in rank.stalls:
            if stall.opens_epochs and stall.excess / stall.count < _OVER_LATENESS * lateness:
                continue  # It may be a wait for a late rank, in a collective that is not marked.
            # Work that comes every so many steps may lengthen either pass.
            phase = COMPUTE if stall.period and stall.leg in PASSES else stall.leg
            culprit = stall.name or (GRADIENT_SYNC if phase in WAITS else phase)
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
        pooled[culprit] = Stalls(seconds, rank.window.iterations, blamed, worst, rank.row)

    rank = min(ranks, key=waited.__getitem__)
    if waited[rank]:
        worst = _merged(waits[rank])
        pooled[GRADIENT_SYNC] = Stalls(waited[rank], rank.window.iterations, None, worst, rank.row)
    return pooled


def _mean(rank: Rank, stalls: Sequence[Stall]) -> float:
    return sum(stall.excess for stall in stalls) / rank.window.iterations


def _merged(stalls: Sequence[Stall]) -> Stall:
    """A collection strikes in any phase. The costliest, which comes first, stands for all."""
    count, excess = sum(it.count for it in stalls), sum(it.excess for it in stalls)
    opens = all(it.opens_epochs for it in stalls)
    first = next(it for it in stalls if it.opens_epochs == opens)
    return replace(first, count=count, excess=excess)


class Stalled(Rule):
    def in_iterations(self, job: Job) -> Iterator[Finding]:
        unnamed = sum(it.seconds for it in job.stalls.values() if not it.worst.name)
        for culprit, stalls in job.stalls.items():
            worst, seconds, iterations = stalls.worst, stalls.seconds, stalls.iterations
            if seconds < LEAST_SHARE * job.iter_time or seconds * iterations < LEAST_TOTAL:
                continue
            has_a_pattern = worst.name or worst.period or _opens_most_epochs(job, worst)
            if has_a_pattern or unnamed >= LARGE_SHARE * job.iter_time:
                explanation, after = _explain(job, stalls), job.period([Cause(self.kind, culprit)])
                yield job.finding(self.kind, explanation, seconds, after, iterations=iterations)

    def in_run(self, summary: Summary, main_stage: str) -> Iterator[Finding]:
        costs = [cost for cost in summary.outside_iterations if cost.during == "other"]
        hooks = [it for it in costs if it.kind not in _NO_HOOKS and it.name != OWN_CALLBACK]
        row, stage = summary.ranks[0], summary.stages[main_stage]
        # One of them may only have waited for the device to finish the last iterations.
        seconds = min(sum(cost.sum for cost in hooks), summary.run["other"])
        if is_large(summary, seconds):
            most = min(hooks, key=lambda cost: abs(cost.sum - seconds))
            place = place_in(row.profile(None, BETWEEN), hook=most.name)
            place = place or place_in(row.profile(main_stage, USUAL), [OUTSIDE], most.name)
            text = (
                f"Hooks between loops and epochs took {duration(seconds)}. The costliest is "
                f"{_name_of(most.kind, most.name)}, with up to {duration(most.max)} at a time."
                f"{place.sentence('it', 1)} "
            )
            if most.name.endswith("dataloader") and row.setup.reloads_loaders:
                text += advice.FOR_RELOADING
            else:
                text += advice.for_hook(summary, most.kind, row, most.sum)
            evidence = {"name": most.name, "times": round(most.sum / most.max) if most.max else 0}
            yield self.run_finding(summary, main_stage, seconds, text, evidence | place.evidence())
            return

        epochs = stage.loader_start.times
        own = sum(cost.sum for cost in costs if cost.name == OWN_CALLBACK)
        seconds = summary.run["other"] - sum(it.sum for it in costs if it.kind in _NO_HOOKS)
        batches = stage.iterations / summary.world_size / max(epochs, 1)
        if main_stage == "train" and batches <= _SHORT_EPOCH and is_large(summary, seconds):
            text = (
                f"An epoch has only {batches:.0f} batch{'es' * (batches >= 1.5)}, so the time "
                f"between the {epochs:,} epochs adds up to {duration(seconds)}"
                f"{f', with {duration(own)} for this timer' * (own >= LEAST_SHARE * seconds)}. "
                "Make them longer, as with a sampler that draws many batches for each."
            )
            evidence = {"name": "short epochs", "times": epochs}
            yield self.run_finding(summary, main_stage, seconds, text, evidence)


def _opens_most_epochs(job: Job, stall: Stall) -> bool:
    epochs = job.summary.stages[job.stage].loader_start.times
    return stall.opens_epochs and stall.count >= max(2, epochs // 2)


def _explain(job: Job, stalls: Stalls) -> Explanation:
    worst, phase = stalls.worst, logged_name(stalls.worst.leg)
    mean, place = worst.excess / worst.count, _place(job, stalls)
    culprit = f", in {_name_of(worst.kind, worst.name)}" if worst.name else ""
    where = "" if stalls.rank is None else f" on rank {stalls.rank}"
    steps = f"step{'s' * (len(worst.steps) > 1)} {listed(worst.steps)}"
    text = (
        f"{worst.count:,} of {counted(stalls.iterations, 'iteration')} stalled{where} for "
        f"{duration(mean)}{' on average' * (worst.count > 1)}{culprit} ({phase}), "
        f"{'the longest ' * (worst.count > len(worst.steps))}at {steps}."
    )
    if worst.opens_epochs:
        text += " That is an epoch's first iteration, without its fetch."
    elif worst.period:
        text += f" That comes every {worst.period:,} steps."
    text += place.sentence(
        "the extra time" if worst.leg != DATA or not job.input.workers else "loading"
    )
    text += f" {_cure(job, stalls, place)}"
    evidence = {"name": worst.name, "times": worst.count, "mean": mean, "steps": worst.steps}
    evidence |= {"period": worst.period, "opens_epochs": worst.opens_epochs}
    return Explanation(phase, text, evidence | place.evidence(), stalls.rank)


def _place(job: Job, stalls: Stalls) -> Place:
    worst, row = stalls.worst, stalls.row
    if worst.leg in WAITS or worst.kind == "garbage_collection":
        return NOWHERE
    if worst.leg == DATA and job.input.workers:
        return place_in(row.profile(job.stage, WORKERS))
    phases = PASSES if worst.leg in PASSES else [worst.leg]
    slow = place_in(row.profile(job.stage, STALLS), phases, worst.name)
    usual = place_in(row.profile(job.stage, USUAL), phases, worst.name)
    extra = beyond(slow, usual)
    # What the user has added comes first. A longer backward only follows from it.
    sites = sorted(extra.sites, key=lambda site: site.phase == BACKWARD and site.role == MODEL)
    return Place(sites, extra.whole) or extra


def _name_of(kind: str | None, name: str) -> str:
    return f"checkpointing by {name}" if kind == "checkpoint" else name


def _cure(job: Job, stalls: Stalls, place: Place) -> str:
    if (stall := stalls.worst).kind:
        return advice.for_hook(job.summary, stall.kind, stalls.row, stall.excess)
    if stall.leg == DATA:
        workers = advice.of_loader(job.summary, "num_workers")
        each = advice.of_loader(job.summary, "prefetch_factor")
        cure = f"Prefetch enough batches to outlast a stall: {workers} times {each}."
        return cure + advice.splitting_first(job.input)
    if stall.leg in WAITS:
        how = ", with NCCL_DEBUG=INFO" * ("nccl" in (job.summary.backend or ""))
        return f"No rank was late, so look at the network at those steps{how}."
    is_added_work = any(it.is_users and it.role in (FOREIGN, UNCLEAR) for it in place.sites[:1])
    recurs = _opens_most_epochs(job, stall)
    if recurs and job.input.restarts_workers and not is_added_work:
        return (
            "Look at what the step does only then. If there is nothing, the workers that have just "
            f"started slow it down: set {advice.of_loader(job.summary, 'persistent_workers')}=True."
        )
    if stall.period or recurs:
        return "Do that work less often, or make it cheaper."
    if job.typical.row.setup.tunes_convolutions:
        return "cuDNN tunes its convolutions for each new input shape, so look at the shapes there."
    return "Make that cheaper." if place else "Look at what is special in those batches."
