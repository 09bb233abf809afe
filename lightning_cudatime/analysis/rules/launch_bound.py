"""The GPU idles inside the step, or an optimizer launches a kernel for each parameter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning_cudatime.analysis import advice, causes, leads
from lightning_cudatime.analysis.causes import Cause
from lightning_cudatime.analysis.gpu_time import USUAL_GAPS, Evidence, GpuTime
from lightning_cudatime.analysis.leads import FULL_QUEUE, LEAST_LEAD, own_time
from lightning_cudatime.analysis.rule import LARGE_SHARE, LEAST_SHARE, Explanation, Rule, as_part_of
from lightning_cudatime.analysis.traces import phrases
from lightning_cudatime.model import phases
from lightning_cudatime.model.phases import BACKWARD, COMPUTE, FORWARD, OPTIMIZER
from lightning_cudatime.model.schema import Finding, PhaseTimes, Summary
from lightning_cudatime.words import duration

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job
    from lightning_cudatime.analysis.traces.traced import Traced

# The optimizer is blamed only if this part of its phase is its own, and not hooks'.
_OPTIMIZERS_OWN_PART = 0.5
# The message blames gaps between kernels, and not Python, if they are this part of the idle time.
_GAPS_PART = 0.5
# Forward has no more kernels than backward. Time beyond this multiple of it is not launches.
_MOST_FORWARD_PER_BACKWARD = 2.0

_KIND = causes.LAUNCHES.kind
_FOR_LAUNCHES = (
    "Use larger batches, which cost no more launches, or else launch less with torch.compile or "
    "CUDA graphs (mode='reduce-overhead'). Python's own work in the step, or a sync in the middle "
    "of a pass, has the same effect."
)
_FOR_GAPS = (
    "So either its kernels are too small to fill it, which larger batches or torch.compile would "
    "cure, or the step copies memory, as in offloading, or waits for a copy on another stream."
)


def updates_one_by_one(optimizer: PhaseTimes, evidence: Evidence) -> bool:
    """Its small kernels then fill the launch queue, which holds the host as a sync would."""
    step = evidence.step
    if step.optimizer_is_batched or own_time(optimizer) < _OPTIMIZERS_OWN_PART * optimizer.host:
        return False
    if step.scaler_syncs:  # Without its sync the queue would hold the host, so one cure has both.
        return step.optimizer_is_batched is False
    has_no_other_cause = step.scaler_syncs is False and leads.lead_before(optimizer) >= LEAST_LEAD
    return leads.outlasts_lead(optimizer) and (
        has_no_other_cause or evidence.starved(OPTIMIZER) > leads.tolerance(optimizer)
    )


def why_unmeasured(job: Job) -> str:
    """Why the kernels' time is not known."""
    if reason := job.typical.row.stages[job.stage].gpu_busy_reason:
        return reason
    if job.replay.evidence.gpu:
        return "NCCL's kernels run beside backward, and count as busy too"
    if job.typical.window.gpu and job.typical.window.gpu.kernel_time is not None:
        return "a rank that waits for others there looks idle too"
    return "too few readings are of the latest iterations"


class LaunchBound(Rule):
    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        host = own_time(job.typical.phases[OPTIMIZER])
        evidence = _of_step(job) | {"name": cause.subject, "host_time": host}
        text = f"The optimizer holds the host for {duration(host)}, until the GPU has caught up. "
        text += _for_update(job)
        # Fewer kernels also take the GPU less time, by an amount that is not known.
        return Explanation(OPTIMIZER, text, evidence, outlook="Then expect at most")

    def in_traces(self, traced: Traced) -> Iterator[Finding]:
        trace = traced.trace
        gaps = max(trace.idle.queued - USUAL_GAPS * traced.span, 0.0)
        if not (trace.card and traced.matters(idle := trace.idle.launches + gaps)):
            return
        text = f"The GPU stands idle for {duration(idle)}{traced.per_step}, "
        if gaps > _GAPS_PART * idle:
            text += f"and no launch is seen that it waits for. {_FOR_GAPS}"
        elif trace.pauses > _GAPS_PART * idle:
            text += (
                "mostly in long pauses in which the host launches nothing. So it does other work "
                "there, such as loading or logging. Move that to a worker, or do it less often."
            )
        else:
            text += (
                f"waiting for the host to launch the next kernel.{_launches(traced)} "
                f"{_FOR_LAUNCHES} A profiler slows the host, so this costs less without one."
            )
        evidence = {"kernel_time": trace.usual.compute, "idle": idle, "launches": trace.launches}
        yield traced.finding(self.kind, Explanation(COMPUTE, text, evidence), idle)

    def lacks(self, finding: Finding, summary: Summary) -> str:
        return "which modules launch most"

    def add_trace(self, finding: Finding, traced: Traced) -> tuple[str, dict[str, Any]]:
        text, calls = _launches(traced), traced.trace.blocking_calls
        if calls and traced.matters(traced.trace.idle.blocking):
            text += f" The host also waits in {phrases.blocking_calls(calls, ' a step')}."
        return text, {"launches": traced.trace.launches}


def _launches(traced: Traced) -> str:
    count = phrases.amount(traced.trace.launches)
    text = f" The trace has {count} launch{'es' * (count != '1')}{traced.per_step}."
    return text + phrases.top_launchers(traced.trace)


def in_what_is_left(
    job: Job, fixed: set[Cause], found: Sequence[tuple[str, float]]
) -> Iterator[Finding]:
    """The step's launches are the hardest cause to cure, so they get what the others have left.

    `found` has the kind and the cost of each cause that is in `fixed`.
    """
    gpu = job.replay.evidence.gpu
    if not gpu or gpu.idle_in_step <= LEAST_SHARE * job.iter_time:
        if (seconds := _unmeasured_launches(job)) and seconds >= LARGE_SHARE * job.iter_time:
            yield job.finding(_KIND, _explain_unmeasured(job, seconds), 0.0)
        return
    together = job.period(job.straggling) - job.period({*fixed, causes.LAUNCHES})
    cost = together - sum(cost for _, cost in found)
    finding = job.finding(_KIND, _explain_idle_step(job, gpu), cost)
    if cost < LEAST_SHARE * job.iter_time:
        if not found or any(kind == _KIND for kind, _ in found):
            return
        finding = as_part_of(found[0][0], finding)
    floor = f"The kernels' own {duration(gpu.work)} is the floor for an iteration"
    yield replace(finding, predicted_iter_time=gpu.work, message=f"{finding.message} {floor}.")


def _unmeasured_launches(job: Job) -> float:
    """How long the host sets the pace in passes of which no reading tells the idle time."""
    known = job.typical.phases
    if not job.on_gpu or BACKWARD not in known:
        return 0.0
    if job.replay.evidence.gpu:
        is_masked = job.typical.waits_in_kernels and leads.builds_no_lead(known[BACKWARD])
        return known[BACKWARD].exposed if is_masked else 0.0
    busy = {
        name: sum(it.device for it in job.replay.segments if it.phase == name and not it.hook)
        for name in phases.TRAINING_STEP
    }
    slack = min(leads.CAUGHT_UP_PART * sum(busy.values()), FULL_QUEUE)
    caught_up = {name for name, times in known.items() if times.lead <= slack}
    if not {FORWARD, BACKWARD} <= caught_up:
        return 0.0
    forward = min(busy[FORWARD], _MOST_FORWARD_PER_BACKWARD * busy[BACKWARD])
    return forward + busy[BACKWARD] + (busy[OPTIMIZER] if OPTIMIZER in caught_up else 0.0)


def _explain_idle_step(job: Job, gpu: GpuTime) -> Explanation:
    text = (
        f"The GPU runs kernels for {duration(gpu.work)} of an iteration's "
        f"{duration(job.iter_time)}, and stands idle for {duration(gpu.idle_in_step)} inside the "
        "step, "
    )
    if gpu.gaps > _GAPS_PART * gpu.idle_in_step:
        text += f"although the host is ahead of it. {_FOR_GAPS}"
    else:
        functions = job.place([FORWARD, COMPUTE]).sentence("the host's time in forward")
        text += f"waiting for Python to launch the next kernel.{functions} {_FOR_LAUNCHES}"
    if job.typical.waits_in_kernels:
        text += " The kernels' time includes those of NCCL that run beside the step."
    evidence = _of_step(job) | {"kernel_time": gpu.work, "idle": gpu.idle_in_step}
    return Explanation(COMPUTE, text, evidence)


def _explain_unmeasured(job: Job, seconds: float) -> Explanation:
    text = (
        f"The host never gets ahead of the GPU in {duration(seconds)} of the step. So the GPU "
        "waits for Python to launch kernels, unless the step waits for the GPU. What that costs "
        f"was not measured, as {why_unmeasured(job)}. {_FOR_LAUNCHES}"
    )
    evidence = _of_step(job) | {"step_time": seconds, "kernel_time": None, "idle": None}
    return Explanation(COMPUTE, text, evidence)


def _of_step(job: Job) -> dict[str, Any]:
    """The evidence that every launch_bound has."""
    known = job.typical.phases
    lead = next((known[name].lead for name in (BACKWARD, FORWARD, COMPUTE) if name in known), 0.0)
    return {"step_time": job.typical.time_in(phases.STEP), "lead": lead}


def _for_update(job: Job) -> str:
    step, cure = job.replay.evidence.step, "Give it foreach=True or fused=True"
    queue = "a few kernels for each parameter, which fill the launch queue"
    if step.scaler_syncs:
        return (
            f"It has foreach=False, and so launches {queue}. The gradient scaler also reads from "
            "the GPU there. Give the optimizer fused=True, which cures both."
        )
    if step.optimizer_is_batched is False:
        return f"It has foreach=False, and so launches {queue}. {cure}."
    return (
        f"Most likely it launches {queue}. {cure}, or use one that has those. A sync looks the "
        f"same, and {advice.SYNC_FINDER} would show it: the usual causes are "
        f"{advice.syncs_in_update(job.summary)}."
    )
