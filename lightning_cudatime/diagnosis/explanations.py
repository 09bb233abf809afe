"""Puts a cause that any single rank can have into words: the evidence, then one change."""

from __future__ import annotations

from math import ceil, floor, log10
from typing import Any, NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import advice, causes, legs
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.diagnosis.job import Job
from lightning_cudatime.diagnosis.leads import lead_before
from lightning_cudatime.diagnosis.stalls import Stalls
from lightning_cudatime.diagnosis.stretches import Stretch
from lightning_cudatime.phases import logged_name
from lightning_cudatime.summary import USERS_CODE, FindingKind
from lightning_cudatime.words import counted, duration, listed

_MOST_NAMES = 4


class Explanation(NamedTuple):
    kind: FindingKind
    phase: str | None
    text: str
    evidence: dict[str, Any]
    rank: int | None = None
    outlook: str = "With that cost gone, expect"  # The prediction follows.


def explain(job: Job, cause: Cause, iter_time_after: float) -> Explanation:
    if cause == causes.INPUT:
        return _input_bound(job, iter_time_after)
    return _transfer_bound(job) if cause == causes.TRANSFER else _overhead_bound(job, cause)


def name_of(stretch: Stretch) -> str:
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
    if job.pinning_lags():
        text += f" {advice.FOR_PINNING}"
        return Explanation("input_bound", legs.DATA, text, {**evidence, "name": "pinning"})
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
    if (pinned_copy := job.overlap.evidence.pinned_copy) is None or not size:
        return Explanation("transfer_bound", legs.TRANSFER, f"{text}. {change}", evidence)
    if any(stretch.drains for stretch in job.overlap.of(causes.PINNING)):
        text += ". Such a copy also makes the host wait for all that the GPU has queued"
    text += f". {change}"
    if pinned_copy < seconds:
        text += f" From pinned memory it should run at about {size / pinned_copy / 1e9:.2g} GB/s."
    evidence["pinned_time"] = min(pinned_copy, seconds)
    return Explanation("transfer_bound", legs.TRANSFER, text, evidence, outlook="Then expect")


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
        has_sync = any(it.drains and it.leg == main.leg for it in job.overlap.stretches)
        if main.hook and limits.LEAST_LEAD <= lead < main.host and not has_sync:
            text += f" If it calls .item() or the like, {duration(lead)} of that is its own wait"
            text += " for the GPU, and dropping the call may be enough."
            text += f" {advice.FOR_A_FULL_QUEUE}" * (main.hook.kind in USERS_CODE)
    evidence = {"name": cause.subject, "host_time": host}
    return Explanation("overhead_bound", phase, text, evidence)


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
