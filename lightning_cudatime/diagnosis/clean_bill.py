"""What is said when nothing is found. Only a GPU that was measured busy is called healthy."""

from __future__ import annotations

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import advice, legs
from lightning_cudatime.diagnosis.explanations import Explanation
from lightning_cudatime.diagnosis.job import Job
from lightning_cudatime.words import duration


def compute_bound(job: Job, *, has_slowed: bool) -> Explanation:
    step = job.slowest.time_in(legs.STEP)
    share = step / job.iter_time if step else 0.0
    unclear = job.overlap.unclear_leg() if job.summary.clock == "cuda" and step else None
    waiting = job.slowest.waits / job.iter_time if step else 0.0
    text = f"The step takes {share:.0%} of an iteration's {duration(job.iter_time)}"
    if waiting >= limits.WAIT_SHARE:
        text += f", and waiting for other ranks {waiting:.0%}. That has several small causes, and"
        text += " none is worth a change alone."
    else:
        text += ", and no other cost is large enough to be worth a change."
    text += f" {_inside_the_step(job)}"
    if not job.summary.sees_all_waits:
        text += " The step includes waits for other ranks, so whether one is slow cannot be told."
    elif _is_busy(job) and not (has_slowed or job.throttles) and waiting < limits.WAIT_SHARE:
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
    if unclear and not _is_busy(job):
        text += f" {advice.for_no_lead(unclear)}"
    evidence = {"step_time": step, "fetch_headroom": headroom, "most_batch_time": limit}
    return Explanation("compute_bound", legs.EVALUATION_STEP, text, evidence)


def _is_busy(job: Job) -> bool:
    """On the slowest rank. The others may rest while they wait for it."""
    gpu = job.overlap.evidence.gpu
    return (
        gpu is not None
        and gpu.work - gpu.noise - gpu.in_stalls >= (1 - limits.LARGE_SHARE) * job.iter_time
    )


def _inside_the_step(job: Job) -> str:
    if job.summary.clock != "cuda":
        return "How well the step uses the device is not seen on the host's clock."
    if not (gpu := job.overlap.evidence.gpu):
        return (
            f"Whether the GPU works or idles in the step was not seen, as {job.why_unmeasured()}."
        )
    busy, noise = min(gpu.work / job.iter_time, 1), gpu.noise / job.iter_time
    doubt = f", give or take {noise:.0%}" * (noise >= limits.USUAL_GAPS)
    what = "works" if job.summary.sees_all_waits else "runs kernels, NCCL's included,"
    return f"The GPU {what} for {busy:.0%} of the time{doubt}."
