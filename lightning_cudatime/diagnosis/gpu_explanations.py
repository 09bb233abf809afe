"""Puts a cause that needs a GPU into words: the evidence, then one change."""

from __future__ import annotations

from typing import Any

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import advice, causes, legs
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.diagnosis.explanations import Explanation, name_of
from lightning_cudatime.diagnosis.job import Job
from lightning_cudatime.diagnosis.leads import lead_before, own_time
from lightning_cudatime.diagnosis.ranks import Rank
from lightning_cudatime.diagnosis.stretches import Stretch
from lightning_cudatime.diagnosis.syncs import reads_bar_values
from lightning_cudatime.diagnosis.throttling import Throttle
from lightning_cudatime.phases import logged_name
from lightning_cudatime.words import counted, duration, listed

_REASONS = {
    "heat": "is slowed by heat",
    "power_brake": "is slowed by a power brake",
    "hardware_slowdown": "is slowed by its hardware, against heat or a surge of power",
    "power_cap": "is held far back by its power cap",
}


def host_sync(job: Job) -> Explanation:
    overlap, known = job.overlap, job.overlap.window.legs
    drains = sorted(
        overlap.of(causes.SYNCS),
        key=lambda it: (it.cause != causes.SYNCS, -lead_before(known[it.leg])),
    )
    main, name = drains[0], drains[0].hook.name if drains[0].hook else None
    leg = known[main.leg]
    # In forward, the lead that it should have built is lost too.
    lost = lead_before(leg) + (leg.device if main.leg == legs.FORWARD else 0.0)
    most = max(overlap.stretches, key=lambda stretch: stretch.idle)
    work, places = name_of(most), list(dict.fromkeys(map(_place, drains)))
    sentences = [
        f"The host {'seems to wait' if main.is_inferred else 'waits'} for the GPU in "
        f"{listed(places)}, and so loses a head start of up to {duration(lost)}.",
        f"The GPU then stands idle for {duration(overlap.idle)} of host work that it could hide, "
        f"mostly {'launching the kernels of ' * (most.leg in legs.STEP and not most.hook)}{work}.",
        *["Each of these syncs must go."] * (len(places) > 1),
        *dict.fromkeys(_for_sync(job, drain) for drain in drains),
    ]
    evidence = {"name": name, "lead_lost": lost, "idle": overlap.idle, "exposes": work}
    return Explanation("host_sync", logged_name(main.leg), " ".join(sentences), evidence)


def _place(drain: Stretch) -> str:
    phase = logged_name(drain.leg)
    return f"{drain.hook.name} ({phase})" if drain.hook else phase


def _for_sync(job: Job, drain: Stretch) -> str:
    step, hook = job.overlap.evidence.step, drain.hook
    if drain.cause == causes.PAGEABLE_SYNC:
        return advice.FOR_PAGEABLE
    if hook and step.bar_keys and reads_bar_values(hook):
        return advice.for_bar_values(step.bar_keys)
    if not hook and drain.leg == legs.OPTIMIZER and step.scaler_syncs:
        return advice.FOR_SCALER
    return advice.for_sync(job.summary, drain.leg, hook.kind if hook else None, name_of(drain))


def launch_bound(job: Job) -> Explanation:
    gpu = job.overlap.evidence.gpu
    assert gpu
    text = (
        f"The GPU runs kernels for {duration(gpu.work)} of an iteration's "
        f"{duration(job.iter_time)}, and stands idle for {duration(gpu.idle_in_step)} inside the "
        "step, "
    )
    if gpu.gaps > limits.MAJORITY * gpu.idle_in_step:
        text += f"although the host is ahead of it. {advice.FOR_GAPS}"
    else:
        text += f"waiting for Python to launch the next kernel. {advice.FOR_LAUNCHES}"
    if job.typical.waits_in_kernels:
        text += " The kernels' time includes those of NCCL that run beside the step."
    evidence = _of_step(job) | {"kernel_time": gpu.work, "idle": gpu.idle_in_step}
    return Explanation("launch_bound", legs.EVALUATION_STEP, text, evidence)


def unmeasured_launch_bound(job: Job, seconds: float) -> Explanation:
    text = (
        f"The host never gets ahead of the GPU in {duration(seconds)} of the step. So the GPU "
        "waits for Python to launch kernels, unless the step waits for the GPU. What that costs "
        f"was not measured, as {job.why_unmeasured()}. {advice.FOR_LAUNCHES}"
    )
    evidence = _of_step(job) | {"step_time": seconds, "kernel_time": None, "idle": None}
    return Explanation("launch_bound", legs.EVALUATION_STEP, text, evidence)


def _of_step(job: Job) -> dict[str, Any]:
    """The evidence that every launch_bound has."""
    known = job.overlap.window.legs
    passes = (legs.BACKWARD, legs.FORWARD, legs.EVALUATION_STEP)
    lead = next((known[name].lead for name in passes if name in known), 0.0)
    return {"step_time": job.typical.time_in(legs.STEP), "lead": lead}


def small_kernels(job: Job, cause: Cause) -> Explanation:
    """Of the optimizer, or of a hook."""
    main = max(job.overlap.of(cause), key=lambda it: it.host)
    phase = logged_name(main.leg)
    host = main.hook.mean if main.hook else own_time(job.overlap.window.legs[main.leg])
    if cause == causes.UPDATE:
        text = (
            f"The optimizer holds the host for {duration(host)}, until the GPU has caught up. "
            f"{advice.for_update(job.summary, job.overlap.evidence.step)}"
        )
    else:
        text = (
            f"{cause.subject} holds the host for {duration(host)} in {phase}, and gives the "
            f"GPU kernels for only a part of that time. {advice.FOR_SMALL_KERNELS}"
        )
    evidence = _of_step(job) | {"name": cause.subject, "host_time": host}
    found = Explanation("launch_bound", phase, text, evidence)
    # Fewer kernels also take the GPU less time, by an amount that is not known.
    return found._replace(outlook="Then expect at most") if cause == causes.UPDATE else found


def throttled(job: Job, rank: Rank) -> Explanation:
    throttle, row = job.throttles[rank], rank.row
    has_ranks = job.summary.world_size > 1
    text = f"The card{f' of rank {row.rank} ({row.host}, {row.device})' * has_ranks} "
    text += describe(throttle)
    if len(job.throttles) > 1:
        text += f" In all, {counted(len(job.throttles), 'card')} are throttled."
    evidence = {
        "name": throttle.reason,
        "clock": throttle.clock,
        "usual_clock": throttle.usual_clock,
        "throttled_share": throttle.share,
        "cards": len(job.throttles),
    }
    text += f" {advice.for_throttle(throttle.reason)}"
    is_one_ranks = has_ranks and len(job.throttles) < len(job.ranks)
    blamed = row.rank if is_one_ranks else None
    outlook = "At that clock, expect no less than"
    return Explanation("throttled", legs.EVALUATION_STEP, text, evidence, blamed, outlook)


def describe(throttle: Throttle) -> str:
    """A sentence without its subject."""
    what = _REASONS.get(throttle.reason or "", "has a low clock")
    when = f" for {throttle.share:.0%} of the time" * (throttle.share < 0.995)
    usual = "its peers run at" if throttle.has_peers else "its highest clock is"
    return (
        f"{what}{when}: it runs at {throttle.clock:,.0f} MHz, and {usual} "
        f"{throttle.usual_clock:,.0f} MHz."
    )
