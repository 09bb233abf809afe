"""Puts a cause that any single rank can have into words: the evidence, then one change."""

from __future__ import annotations

from math import ceil, floor, log10
from typing import Any, NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import advice, causes, legs
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.diagnosis.job import Job
from lightning_cudatime.diagnosis.stalls import Stalls
from lightning_cudatime.diagnosis.stretches import Stretch, lead_before
from lightning_cudatime.phases import logged_name
from lightning_cudatime.summary import FindingKind
from lightning_cudatime.words import counted, duration, listed

_MOST_NAMES = 4


class Explanation(NamedTuple):
    kind: FindingKind
    phase: str | None
    text: str
    evidence: dict[str, Any]
    rank: int | None = None


def explain(job: Job, cause: Cause, iter_time_after: float) -> Explanation:
    if cause == causes.INPUT:
        return _input_bound(job, iter_time_after)
    if cause == causes.TRANSFER:
        return _transfer_bound(job)
    return _host_sync(job) if cause == causes.SYNCS else _overhead_bound(job, cause)


def host_limit(job: Job, mended: Cause) -> str:
    """Names the host's longest work that a finding could remove."""
    others = (it for it in job.overlap.stretches if it.cause not in (None, mended))
    return _name(max(others, key=lambda stretch: stretch.host))


def _name(stretch: Stretch) -> str:
    return stretch.hook.name if stretch.hook else logged_name(stretch.leg)


def _device(job: Job) -> str:
    return "The GPU" if job.summary.clock == "cuda" else "The loop"


def _input_bound(job: Job, iter_time_after: float) -> Explanation:
    window, workers = job.overlap.window, job.input.workers
    fetch = window.legs[legs.DATA]
    text = f"{_device(job)} waits {duration(fetch.device)} an iteration for its batch"
    if window.has_bursts:
        text += f", in bursts of up to {duration(fetch.max)}"
    if fetch.host - fetch.device >= limits.LEAST_GAIN:
        text += f", of the {duration(fetch.host)} that a fetch takes"
    text += f". {advice.describe_loaders(job.input)}"

    cores = min(rank.row.cores for rank in job.ranks)
    evidence = {"wait": fetch.device, "num_workers": workers, "cores": cores}
    if job.workers_keep_up():
        text += f" {advice.for_handover(job.input)}"
        return Explanation("input_bound", legs.DATA, text, evidence)

    # Workers that are waited for never rest, so together they make one batch an iteration.
    batch_time = workers * job.typical.total if workers else fetch.host
    needed = ceil(batch_time * limits.WORKER_MARGIN / max(iter_time_after, limits.LEAST_GAIN))
    needed = max(needed, workers + 1)
    text += f" {advice.for_workers(job.input, batch_time, needed, cores)}"
    evidence |= {"batch_time": batch_time, "workers_needed": needed}
    return Explanation("input_bound", legs.DATA, text, evidence)


def _transfer_bound(job: Job) -> Explanation:
    seconds = job.overlap.window.legs[legs.TRANSFER].device
    size, pinned = job.input.batch_bytes, job.input.pinned
    rate = size / seconds / 1e9 if size else None
    text = f"Moving a batch to the device takes {duration(seconds)}"
    if rate:
        memory = "pinned" if pinned else "not pinned"
        digits = max(2, 1 - floor(log10(rate)))
        text += f": {size:,} bytes at {rate:.{digits}f} GB/s, from memory that is {memory}"
    change = advice.for_transfer(job.summary, job.input)
    evidence = {"time": seconds, "bytes": size, "gigabytes_per_second": rate, "pinned": pinned}
    return Explanation("transfer_bound", legs.TRANSFER, f"{text}. {change}", evidence)


def _overhead_bound(job: Job, cause: Cause) -> Explanation:
    stretches = sorted(job.overlap.of(cause), key=lambda it: -(it.host + it.device))
    main, phase = stretches[0], logged_name(stretches[0].leg)
    host, device = sum(it.host for it in stretches), sum(it.device for it in stretches)
    name, change = cause.subject, advice.for_hook(main.hook.kind if main.hook else None)
    words = advice.wording(job.summary)
    if cause == causes.AUGMENTATION:
        name, change = words.augmentation, advice.FOR_AUGMENTATION
    elif cause == causes.LOOP:
        hooks = list(dict.fromkeys(it.hook.name for it in stretches if it.hook))[:_MOST_NAMES]
        name = words.loop + (f", with small hooks such as {listed(hooks)}," if hooks else "")
        change = words.for_loop

    if job.summary.clock == "cuda" and device > host:
        text = f"{duration(device)} of GPU work an iteration is queued in {phase}, "
        text += f"{'most likely ' * bool(main.hook)}by {str(name).rstrip(',')}. {change}"
    else:
        text = f"{name} takes {duration(host)} an iteration, in {phase}. "
        text += f"{_device(job)} waits for it. {change}"
        lead = lead_before(job.overlap.window.legs[main.leg])
        if main.hook and limits.LEAST_LEAD <= lead < main.host:
            text += f" If it calls .item() or the like, {duration(lead)} of that is its own wait"
            text += " for the GPU, and dropping the call may be enough."
    evidence = {"name": cause.subject, "host_time": host}
    return Explanation("overhead_bound", phase, text, evidence)


def _host_sync(job: Job) -> Explanation:
    overlap, known = job.overlap, job.overlap.window.legs
    drains = sorted(overlap.of(causes.SYNCS), key=lambda it: -lead_before(known[it.leg]))
    places = [f"{it.hook.name} ({logged_name(it.leg)})" if it.hook else it.leg for it in drains]
    main, name = drains[0], drains[0].hook.name if drains[0].hook else None
    leg = known[main.leg]
    # In forward, the lead that it should have built is lost too.
    lost = lead_before(leg) + (leg.device if main.leg == legs.FORWARD else 0.0)
    work = _name(max(overlap.stretches, key=lambda stretch: stretch.idle))
    text = (
        f"The host waits for the GPU in {listed(dict.fromkeys(map(logged_name, places)))}, and so "
        f"loses a head start of up to {duration(lost)}. The GPU then stands idle for "
        f"{duration(overlap.idle)} of host work that it could hide, mostly {work}. "
        f"{advice.for_sync(job.summary, main.leg, main.hook.kind if main.hook else None)}"
    )
    evidence = {"name": name, "lead_lost": lost, "idle": overlap.idle, "exposes": work}
    return Explanation("host_sync", logged_name(main.leg), text, evidence)


def stall(stalls: Stalls) -> Explanation:
    worst, phase = stalls.worst, logged_name(stalls.worst.leg)
    mean = worst.excess / worst.count
    culprit = f", in {advice.name_of(worst.kind, worst.name)}" if worst.name else ""
    where = "" if stalls.rank is None else f" on rank {stalls.rank}"
    steps = f"step{'s' * (len(worst.steps) > 1)} {listed(worst.steps)}"
    text = (
        f"{worst.count:,} of {counted(stalls.iterations, 'iteration')} stalled{where} for "
        f"{duration(mean)}{' on average' * (worst.count > 1)}{culprit} ({phase}), "
        f"{'the longest ' * (worst.count > len(worst.steps))}at {steps}. "
        f"{advice.for_stall(worst.leg, worst.kind)}"
    )
    evidence = {"name": worst.name, "times": worst.count, "mean": mean, "steps": worst.steps}
    return Explanation("stall", phase, text, evidence, stalls.rank)


def launch_bound(job: Job, seconds: float) -> Explanation:
    lead = job.overlap.window.legs[legs.BACKWARD].lead
    text = (
        "The GPU finishes kernels as fast as Python can launch them, and so waits for the host "
        f"through {duration(seconds)} of the step: after backward the host is only "
        f"{duration(lead)} ahead. Use larger batches, which cost no more launches, or else launch "
        "less with torch.compile or CUDA graphs (mode='reduce-overhead'). How much of that time "
        "the GPU really needs cannot be told, and a sync in each of the two passes looks the same."
    )
    evidence = {"step_time": seconds, "lead": lead}
    return Explanation("launch_bound", legs.EVALUATION_STEP, text, evidence)


def compute_bound(job: Job, *, has_slowed: bool) -> Explanation:
    step = job.slowest.time_in(legs.STEP)
    share = step / job.iter_time if step else 0.0
    unclear = job.overlap.unclear_leg() if job.summary.clock == "cuda" and step else None
    waiting = job.slowest.waits / job.iter_time if step else 0.0
    waits_much = waiting >= limits.WAIT_SHARE
    text = f"The step takes {share:.0%} of an iteration's {duration(job.iter_time)}"
    if waits_much:
        text += f", and waiting for other ranks {waiting:.0%}. That has several small causes, and"
        text += " none is worth a change alone."
    else:
        text += ", and no other cost is large enough to be worth a change."
    if not job.summary.sees_all_waits:
        text += " The step includes waits for other ranks, so whether one is slow cannot be told."
    elif not (has_slowed or unclear or waits_much) and share >= 1 - limits.LARGE_SHARE:
        text = f"The run is healthy. {text}"

    workers, headroom = job.input.workers, None if unclear else job.overlap.fetch_headroom()
    limit = workers * job.slowest.total if workers else None
    if limit:
        text += f" With num_workers={workers}, the loader stays hidden until a batch takes a worker"
        text += f" {duration(limit)}."
    elif headroom is not None and headroom >= limits.LEAST_LEAD:
        text += f" Each fetch could take up to {duration(headroom)} longer before it shows."
    elif headroom is not None:
        text += " Nothing hides the loader, so any more time in it would show in full."
    if unclear:
        text += f" {advice.for_no_lead(unclear)}"
    evidence = {"step_time": step, "fetch_headroom": headroom, "most_batch_time": limit}
    return Explanation("compute_bound", legs.EVALUATION_STEP, text, evidence)
