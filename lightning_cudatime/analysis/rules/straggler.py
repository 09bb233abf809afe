"""One rank's own work is longer than the others'. Waiting is no work, so it is never blamed."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import chain
from math import inf
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from lightning_cudatime.analysis import advice
from lightning_cudatime.analysis.causes import Cause
from lightning_cudatime.analysis.places import beyond, place_in
from lightning_cudatime.analysis.ranks import Rank, usual_rank
from lightning_cudatime.analysis.roles import FOREIGN
from lightning_cudatime.analysis.rule import LEAST_WAIT, WAIT_SHARE, Explanation, Rule, as_part_of
from lightning_cudatime.analysis.traces.traced import Traced
from lightning_cudatime.model import phases
from lightning_cudatime.model.phases import logged_name
from lightning_cudatime.model.schema import Finding, Hook
from lightning_cudatime.model.stacks import WORKERS
from lightning_cudatime.model.traces import Trace
from lightning_cudatime.words import duration, rank_list

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

# Only the slowest ranks can set the pace, so only so many stragglers and others are replayed.
MOST_REPLAYED = 4
# The others must have waited for this part of a rank's excess, or their rows are of another time.
_WAITED_PART = 0.5
# A hook or a lack of cores is taken for the reason if it is this part of it.
_REASONS_PART = 0.5

_CURES = {
    phases.DATA: "Check that host's storage and free cores, and what its share of the data holds.",
    phases.TRANSFER: "Check that device's PCIe link, and that the rank runs on the cores nearest "
    "to it.",
}
_USUAL_CURE = (
    "Check whether its batches are larger than the others', and whether its device is "
    "throttled or shared. If it is the hardware, move the job off it."
)


class SlowRank(NamedTuple):
    rank: Rank
    excess: float
    phase: str  # The one in which it differs most

    @property
    def cause(self) -> Cause:
        return Cause("straggler", self.rank.row.rank)


def find_stragglers(job: Job) -> list[SlowRank]:
    """The slowest comes first. At least one rank is none."""
    trains, sees_all_waits = job.stage == "train", job.summary.sees_all_waits
    if len(job.ranks) == 1:
        return []
    if sees_all_waits:
        found = _slower_in(phases.WORK, job, waited_for=trains)
        if trains and not found:
            # Ranks that work equally long may be slow between different waits. So may starved ones.
            groups = (_slower_in(it, job, waited_for=True) for it in job.ranks[0].between_waits())
            found = [it for it in chain(*groups) if it.rank.starved < _REASONS_PART * it.excess]
    else:
        # A hidden wait looks like work, so only what all ranks begin together can be compared.
        found = _slower_in(phases.INPUT, job, waited_for=False)
        for names in ([phases.BACKWARD], [phases.OPTIMIZER, phases.AFTER_STEP]) if trains else ():
            found += _slower_in(names, job, waited_for=True)
    worst = {it.rank: it for it in sorted(found, key=lambda it: it.excess)}
    return sorted(worst.values(), key=lambda slow: -slow.excess)[: len(job.ranks) - 1]


def _slower_in(names: Collection[str], job: Job, *, waited_for: bool) -> list[SlowRank]:
    usual = usual_rank(job.ranks, names)
    usual_time, noise = usual.time_in(names), usual.noise(names)
    waits = usual.waits + usual.stalled(phases.WAITS)
    found = []
    for rank in job.ranks:
        excess = rank.time_in(names) - usual_time
        least = max(WAIT_SHARE * rank.total, LEAST_WAIT, noise)
        most = waits / _WAITED_PART if waited_for else inf
        if least + rank.starved_beside(usual) < excess <= most:
            _, phase = max((rank.time_in([name]) - usual.time_in([name]), name) for name in names)
            found.append(SlowRank(rank, excess, phase))
    return found


class Straggler(Rule):
    def in_iterations(self, job: Job) -> Iterator[Finding]:
        """The others wait for the slowest alone, so it bears the whole cost."""
        cost = job.iter_time - job.period(job.straggling)
        for place, slow in enumerate(job.stragglers[:MOST_REPLAYED]):
            # Where waits are hidden, only a part of the rank's excess may have been seen.
            predicted = job.period([slow.cause]) if job.summary.sees_all_waits else None
            finding = job.finding(self.kind, _explain(job, slow), cost, predicted)
            yield as_part_of(self.kind, finding) if place else finding
        traced = job.traced_waits()
        if traced and traced.has_straggler and not job.stragglers:
            excess = job.untraced(traced, traced.lateness)
            yield job.finding(self.kind, _explain_late(traced), excess, job.iter_time - excess)

    def in_traces(self, traced: Traced) -> Iterator[Finding]:
        if traced.has_straggler:
            yield traced.finding(self.kind, _explain_late(traced), traced.lateness, traced.lateness)


def _explain_late(traced: Traced) -> Explanation:
    def parts(trace: Trace) -> dict[str, float]:
        rest = "idle time" if trace.card else "time outside operators"
        return {
            "compute": trace.usual.compute,
            "time in copies": trace.usual.copies,
            "wait for the loader": trace.idle.loader,
            rest: trace.usual.idle - trace.idle.loader,
        }

    own, others = parts(traced.trace), [parts(it) for it in traced.traces if it not in traced.late]
    usual = {name: median(it.get(name, 0.0) for it in others) for name in own}
    part = max(own, key=lambda name: own[name] - usual[name])
    peers = sorted(it.rank or 0 for it in traced.late if it is not traced.trace)
    text = (
        f"In the trace, rank {traced.trace.rank} arrives last at the collectives"
        f"{f', with {rank_list(peers)}' if peers else ''}, and the others wait "
        f"{duration(traced.lateness)}{traced.per_step} for it. Its {part} is "
        f"{duration(own[part])}, and theirs {duration(usual[part])}. Give it no more work than the "
        "others, or see whether its machine is slower."
    )
    return Explanation(None, text, {"excess": traced.lateness}, traced.trace.rank)


def _explain(job: Job, slow: SlowRank) -> Explanation:
    row, phase = slow.rank.row, logged_name(slow.phase)
    parts = [name for name in phases.IN_ORDER if logged_name(name) == phase]
    usual = usual_rank(job.ranks, parts)
    seconds, usual_seconds = slow.rank.time_in(parts), usual.time_in(parts)
    text = f"Rank {row.rank} ({row.host}, {row.device}) "
    if slow.rank is job.slowest:
        text += f"keeps the others waiting {duration(slow.excess)} an iteration"
    else:
        text += f"is slow too, by {duration(slow.excess)} an iteration"
    text += f": its {phase} is {duration(seconds)}, the faster ranks' {duration(usual_seconds)}."
    cure = _CURES.get(slow.phase, _USUAL_CURE)
    if hook := _hook_behind(slow, usual):
        text += f" Its host spends {duration(hook.mean)} in {hook.name}."
        cure = advice.for_hook(job.summary, hook.kind, row, hook.mean * slow.rank.window.iterations)
    name = hook.name if hook else None
    if slow.phase == phases.DATA and job.input.workers:
        text += place_in(row.profile(job.stage, WORKERS)).sentence("its loading", 1)
    elif hook or not job.on_gpu or slow.phase in phases.HOST_ONLY:
        more = beyond(*(job.place([slow.phase], name, it) for it in (slow.rank, usual)))
        text += more.sentence("the difference", 1)
        if more and more.sites[0].role == FOREIGN and not hook:
            cure = "Make that cheaper, or share it out among the ranks."
    if slow.rank is job.slowest and len(job.stragglers) > 1:
        text += f" In all, {len(job.stragglers):,} ranks are slow."
    evidence = {
        "host": row.host,
        "device": row.device,
        "name": name,
        "excess": slow.excess,
        "time": seconds,
        "usual_time": usual_seconds,
        "is_throttled": slow.rank in job.throttles,
    }
    return Explanation(phase, f"{text} {cure}", evidence, row.rank, "Then expect at best")


def _hook_behind(slow: SlowRank, usual: Rank) -> Hook | None:
    usual_hooks = usual.phases[slow.phase].hooks if slow.phase in usual.phases else []
    usual_means = {hook.name: hook.mean for hook in usual_hooks}
    least = _REASONS_PART * (slow.rank.time_in([slow.phase]) - usual.time_in([slow.phase]))
    hooks = slow.rank.phases[slow.phase].hooks
    return next((it for it in hooks if it.mean - usual_means.get(it.name, 0) >= least), None)
