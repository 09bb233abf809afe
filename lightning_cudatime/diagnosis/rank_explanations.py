"""Puts a cause that takes several ranks into words: the evidence, then one change."""

from __future__ import annotations

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import advice, gpu_explanations, legs
from lightning_cudatime.diagnosis.explanations import Explanation
from lightning_cudatime.diagnosis.imbalance import Imbalance
from lightning_cudatime.diagnosis.job import Job
from lightning_cudatime.diagnosis.ranks import Rank, Straggler, usual_rank
from lightning_cudatime.diagnosis.throttling import Throttle
from lightning_cudatime.phases import NAMES, SYNC, logged_name
from lightning_cudatime.summary import Hook
from lightning_cudatime.words import counted, duration


def straggler(job: Job, found: Straggler) -> Explanation:
    row, phase = found.rank.row, logged_name(found.leg)
    parts = [name for name in legs.IN_ORDER if logged_name(name) == phase]
    usual = usual_rank(job.ranks, parts)
    seconds, usual_seconds = found.rank.time_in(parts), usual.time_in(parts)
    text = f"Rank {row.rank} ({row.host}, {row.device}) "
    if found.rank is job.slowest:
        text += f"keeps the others waiting {duration(found.excess)} an iteration"
    else:
        text += f"is slow too, by {duration(found.excess)} an iteration"
    if found.idles:
        text += f": its GPU stands idle in the step, most likely in {phase}, and theirs do not."
    else:
        text += (
            f": its {phase} is {duration(seconds)}, the faster ranks' {duration(usual_seconds)}."
        )
    if hook := None if found.idles else _hook_behind(found, usual):
        text += f" Its host spends {duration(hook.mean)} in {hook.name}."
    if throttle := throttle_behind(job, found):
        text += f" Its card {gpu_explanations.describe(throttle)}"
    if found.rank is job.slowest and len(job.stragglers) > 1:
        text += f" In all, {len(job.stragglers):,} ranks are slow."
    if throttle:
        text += f" {advice.for_throttle(throttle.reason)}"
    elif found.idles:
        text += f" {advice.FOR_SLOW_HOST}"
    else:
        text += f" {advice.for_hook(hook.kind) if hook else advice.for_straggler(found.leg)}"
    evidence = {
        "host": row.host,
        "device": row.device,
        "name": hook.name if hook else None,
        "excess": found.excess,
        "time": seconds,
        "usual_time": usual_seconds,
        "is_throttled": throttle is not None,
    }
    return Explanation("straggler", phase, text, evidence, row.rank)


def throttle_behind(job: Job, found: Straggler) -> Throttle | None:
    """Only if it can account for the delay. A card that waits for its loader may be slow too."""
    throttle = job.throttles.get(found.rank)
    own, usual = found.rank.window.gpu, usual_rank(job.ranks, [found.leg]).window.gpu
    if not (throttle and found.leg in legs.STEP and own and own.clock and usual and usual.clock):
        return None
    lost = (1 - own.clock / usual.clock) * found.rank.time_in(legs.STEP)
    return throttle if lost >= limits.MAJORITY * found.excess else None


def _hook_behind(found: Straggler, usual: Rank) -> Hook | None:
    usual_leg = usual.window.legs.get(found.leg)
    usual_means = {hook.name: hook.mean for hook in usual_leg.hooks} if usual_leg else {}
    excess = found.rank.time_in([found.leg]) - usual.time_in([found.leg])
    hooks = found.rank.window.legs[found.leg].hooks
    least = limits.MAJORITY * excess
    return next((it for it in hooks if it.mean - usual_means.get(it.name, 0) >= least), None)


def imbalance(found: Imbalance) -> Explanation:
    seconds, rank, name, cause, masked = found
    seconds += masked
    leg, phase, subject = rank.window.legs[name], logged_name(name), cause.subject
    text = (
        f"Ranks take turns at being slow, and wait {duration(seconds)} an iteration for whichever "
        f"is last. What varies is {f'{subject} in {phase}' if subject else phase}, from "
        f"{duration(leg.min)} to {duration(leg.max)}. "
    )
    # If it had been running, the others would not have waited.
    if rank.starved >= limits.WAITED_PART * seconds:
        text += advice.FOR_CROWDED_CORES
    else:
        text += advice.for_imbalance(cause)
    evidence = {"name": subject, "wait": seconds, "min": leg.min, "max": leg.max}
    return Explanation("imbalance", phase, text, evidence)


def crowding(rank: Rank, seconds: float) -> Explanation:
    text = (
        f"On {rank.row.host}, some ranks get a core less often than others, which costs "
        f"{duration(seconds)} an iteration. {advice.FOR_CROWDED_CORES}"
    )
    evidence = {"name": "cores", "wait": seconds, "core_wait": rank.window.core_wait}
    return Explanation("imbalance", None, text, evidence)


def communication(job: Job, seconds: float) -> Explanation:
    share = seconds / job.iter_time
    text = (
        f"Each of the {counted(job.summary.world_size, 'rank')} waits {duration(seconds)} an "
        f"iteration for gradients after its backward, even when it is the last. That part of the "
        f"exchange, {share:.0%} of the iteration, is not hidden behind backward. "
        f"{advice.for_exchange(job.summary)}"
    )
    evidence = {"wait": seconds, "exposed_share": share}
    return Explanation("communication_bound", NAMES[SYNC], text, evidence)
