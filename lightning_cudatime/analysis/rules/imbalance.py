"""Ranks take turns at being last, or at getting a core."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import sqrt
from typing import TYPE_CHECKING, NamedTuple

from lightning_cudatime.analysis import advice, causes
from lightning_cudatime.analysis.causes import Cause
from lightning_cudatime.analysis.gpu_time import Evidence
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import LEAST_WAIT, WAIT_SHARE, Explanation, Rule
from lightning_cudatime.analysis.rules.straggler import SlowRank
from lightning_cudatime.analysis.segments import cut
from lightning_cudatime.model.phases import WAITS, logged_name
from lightning_cudatime.model.schema import Finding
from lightning_cudatime.words import duration

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job
    from lightning_cudatime.analysis.traces.traced import Traced

# A phase's cost is called imbalance if this part of it is waiting. With two ranks that strictly
# take turns it is a half, and with more ranks more.
_TURNS_PART = 0.4
# A loader or a hook is what varies if it has this part of the phase's varying time.
_VARYING_PART = 0.5
# Cores are the reason if a rank goes without one for this part of the wait.
_STARVED_PART = 0.5

_FOR_CROWDED_CORES = (
    "The ranks often wait for a free core: give the job more cores, or fewer threads and workers."
)
_CURES = {
    causes.INPUT: "Give the DataLoader workers ({workers}), which fetch ahead and even that out.",
    causes.IMBALANCE: "Give all ranks the same work in each step, as by batching samples of like "
    "length.",
}
_USUAL_CURE = "Take that work out of the iteration, or hand it to a background thread."


class Turns(NamedTuple):
    seconds: float
    rank: Rank  # One whose work varies as most ranks' does
    phase: str
    cause: Cause


def find_turns(ranks: Sequence[Rank], waits: float, straggler: SlowRank | None) -> Turns:
    """The part of `waits` that is spent on whichever rank is last this time.

    Two things must hold: the waits vary, and the ranks' work varies enough to explain that. Either
    alone is an uneven network, or batches that are long on all ranks at once.
    """
    others = [rank for rank in ranks if not straggler or rank is not straggler.rank]
    typical = sorted(others, key=lambda rank: sum(rank.variances().values()))[len(others) // 2]
    variances, known = typical.variances(), typical.phases
    # How far the last of n ranks can lie above their mean (Samuelson's inequality), and ever has.
    possible = sqrt(sum(variances.values()) * (len(ranks) - 1))
    seen = sum(known[name].max * known[name].frequency - known[name].device for name in variances)
    unavoidable = sum(min(rank.least_time_in([name]) for rank in ranks) for name in WAITS)
    phase = max(variances, key=variances.__getitem__)
    head_start = _head_start(typical, phase, straggler) if straggler else 0.0
    seconds = max(min(waits - unavoidable, possible - head_start, seen - head_start), 0.0)
    return Turns(seconds, typical, phase, _cause_in(typical, phase))


def is_behind(job: Job, cause: Cause, cost: float) -> bool:
    """Whether imbalance is the better name for what that cause costs."""
    if not job.turns or cause != job.turns.cause or not job.summary.sees_all_waits:
        return False
    if cause == causes.INPUT and job.input.workers:  # More of them is the cure.
        return False
    return job.turns.seconds >= _TURNS_PART * cost


def _head_start(rank: Rank, phase: str, straggler: SlowRank) -> float:
    """By how much the phase may vary at no cost, as the straggler is always that much later."""
    group = next(group for group in rank.between_waits() if phase in group)
    assured = straggler.rank.least_time_in(group) - rank.least_time_in(group)
    return max(min(assured, straggler.excess), 0.0)


def _cause_in(rank: Rank, phase: str) -> Cause:
    """A loader's or a hook's uneven time can be dropped. The step's can only be evened out."""
    times = rank.phases[phase]
    least = _VARYING_PART * (times.device - times.min * times.frequency)
    for segment in cut(rank, {}, Evidence()):
        if segment.phase == phase and segment.cause and segment.idle + segment.device >= least:
            return segment.cause
    return causes.IMBALANCE


class Imbalance(Rule):
    least_share, least_gain = WAIT_SHARE, LEAST_WAIT

    def in_traces(self, traced: Traced) -> Iterator[Finding]:
        wait = traced.trace.usual.communication - traced.communication
        wait += traced.lateness * (not traced.has_straggler)
        if wait >= WAIT_SHARE * traced.span > 0:
            text = (
                f"Ranks take turns at arriving last, and wait {duration(wait)}{traced.per_step} "
                "for each other. Give them batches of equal cost, as by grouping samples by length."
            )
            yield traced.finding(self.kind, Explanation(None, text, {"wait": wait}), wait)

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        if cause == causes.CROWDING or not job.turns:
            return _explain_crowding(job.slowest, cost)
        rank, seconds = job.turns.rank, job.turns.seconds
        times, phase = rank.phases[job.turns.phase], logged_name(job.turns.phase)
        what = f"{cause.subject} in {phase}" if cause.subject else phase
        # If it had been running, the others would not have waited.
        is_starved = rank.starved >= _STARVED_PART * seconds
        text = (
            f"Ranks take turns at being slow, and wait {duration(seconds)} an iteration for "
            f"whichever is last. What varies is {what}, from {duration(times.min)} to "
            f"{duration(times.max)}. "
        )
        cure = _FOR_CROWDED_CORES if is_starved else _CURES.get(cause, _USUAL_CURE)
        text += cure.format(workers=advice.of_loader(job.summary, "num_workers"))
        if cause == causes.INPUT and not is_starved:
            text += advice.splitting_first(job.input)
        evidence = {"name": cause.subject, "wait": seconds, "min": times.min, "max": times.max}
        is_pageable = cause == causes.TRANSFER and job.replay.of(causes.PINNING)
        return Explanation(phase, text, evidence, cure=causes.PINNING if is_pageable else None)


def _explain_crowding(rank: Rank, seconds: float) -> Explanation:
    text = (
        f"On {rank.row.host}, some ranks get a core less often than others, which costs "
        f"{duration(seconds)} an iteration. {_FOR_CROWDED_CORES}"
    )
    evidence = {"name": "cores", "wait": seconds, "core_wait": rank.window.core_wait}
    return Explanation(None, text, evidence)
