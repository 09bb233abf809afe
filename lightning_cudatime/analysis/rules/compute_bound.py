"""What is said when no other rule finds anything. Only a GPU that was seen busy is healthy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lightning_cudatime.analysis.advice import SYNC_FINDER, of_loader
from lightning_cudatime.analysis.gpu_time import USUAL_GAPS
from lightning_cudatime.analysis.leads import LEAST_LEAD
from lightning_cudatime.analysis.rule import WAIT_SHARE, Explanation, Rule
from lightning_cudatime.analysis.rules import padding
from lightning_cudatime.analysis.rules.launch_bound import why_unmeasured
from lightning_cudatime.analysis.traces import phrases
from lightning_cudatime.model.phases import (
    BACKWARD,
    COMPUTE,
    FORWARD,
    OPTIMIZER,
    STEP,
    TRAINING_STEP,
)
from lightning_cudatime.model.schema import Finding, Summary
from lightning_cudatime.words import counted, duration, listed

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job
    from lightning_cudatime.analysis.traces.traced import Traced

# Of an iteration. The rest is about what small costs that are no findings can add up to.
_HEALTHY_BUSY_SHARE = 0.85
_HEALTHY = "The run is healthy."
_MOST_FORWARD_PER_BACKWARD = 1.5  # If all of the model is trained


class ComputeBound(Rule):
    def lacks(self, finding: Finding, summary: Summary) -> str | None:
        if not summary.sees_all_waits:
            return "the communication that nothing hides"
        return None if finding.message.startswith(_HEALTHY) else "the costliest operators"

    def add_trace(self, finding: Finding, traced: Traced) -> tuple[str, dict[str, Any]]:
        return phrases.top_operators(traced.trace), _top_operator(traced)


def of_traces(traced: Traced) -> Finding:
    trace, usual = traced.trace, traced.trace.usual
    what = "The GPU computes" if trace.card else "Operators run"
    text = f"{what} for {usual.compute / (usual.span or 1):.0%} of the time."
    if not trace.card and usual.idle > usual.compute:
        text += " Most of the rest is Python's own work or waiting, which sampled stacks explain."
    text += phrases.top_operators(trace)
    checked = ["launches", "blocking calls", "copies"] * bool(trace.card)
    checked += ["the loader"] * bool(trace.idle.loader or trace.card)
    checked += ["communication"] * bool(trace.collectives)
    text += f" Nothing large was found in {listed(checked)}." if checked else ""
    if left_out := [it.times.span for it in trace.steps if not it.is_steady]:
        text += f" That leaves out {counted(len(left_out), 'step')} of {duration(sum(left_out))}."
    return traced.finding("compute_bound", Explanation(COMPUTE, text, _top_operator(traced)), 0.0)


def _top_operator(traced: Traced) -> dict[str, Any]:
    return {"operator": next((it.name for it in traced.trace.operators), None)}


def finding(job: Job) -> Finding:
    step = job.slowest.time_in(STEP)
    share = step / job.iter_time if step else 0.0
    unclear = job.replay.unclear_phase() if job.on_gpu and step else None
    waiting = job.slowest.waits / job.iter_time if step else 0.0
    text = f"The step takes {share:.0%} of an iteration's {duration(job.iter_time)}"
    if waiting >= WAIT_SHARE:
        text += f", and waiting for other ranks {waiting:.0%}, for several small causes"
    text += f". {_parts(job)}{_functions(job)}{_on_the_card(job)}"
    if traced := job.traced_waits():
        exposed = duration(job.untraced(traced, traced.communication))
        text += f" The step includes {exposed} of communication that no compute hides."
    elif not job.summary.sees_all_waits:
        text += " The step includes waits for other ranks, so whether one is slow cannot be told."
    elif _is_busy(job) and not (job.whole or padding.hint(job)) and waiting < WAIT_SHARE:
        text = f"{_HEALTHY} {text}"
    text += f" Nothing large was found in {listed(_checked(job))}."

    workers, headroom = job.input.workers, None if unclear else job.replay.fetch_headroom()
    limit = workers * job.slowest.total if workers else None
    if limit:
        text += (
            f" With {of_loader(job.summary, 'num_workers')}={workers}, the loader stays "
            f"hidden until a batch takes a worker {duration(limit / job.input.window)}."
        )
    elif headroom is not None and headroom >= LEAST_LEAD:
        text += f" Each fetch could take up to {duration(headroom)} longer before it shows."
    elif headroom is not None:
        text += " Nothing hides the loader, so any more time in it would show in full."
    if unclear and not _is_busy(job):
        text += f" {doubt_about(unclear)}"
    evidence = {"step_time": step, "fetch_headroom": headroom, "most_batch_time": limit}
    evidence |= job.place([FORWARD, COMPUTE]).evidence()
    return job.finding("compute_bound", Explanation(COMPUTE, text, evidence), 0.0)


def doubt_about(phase: str) -> str:
    return (
        f"The host gets no head start in {phase}, so either it waits for the GPU there, which "
        f"{SYNC_FINDER} would show, or the GPU waits for it, which larger batches would cure."
    )


def _parts(job: Job) -> str:
    known = {name: it.device for name, it in job.slowest.phases.items() if name in TRAINING_STEP}
    if FORWARD not in known or BACKWARD not in known:
        return ""
    parts = (
        f"{name.partition('_')[0]} {duration(known[name])}"
        for name in TRAINING_STEP
        if name in known
    )
    text = f"Its parts are {listed(parts)}. "
    if known[FORWARD] > _MOST_FORWARD_PER_BACKWARD * known[BACKWARD] > 0:
        text += "Forward outlasts backward. If a frozen part is why, its outputs could be cached. "
    return text


def _functions(job: Job) -> str:
    what = "forward" if FORWARD in job.typical.phases else "the step"
    sentence = job.place([FORWARD, COMPUTE]).sentence(
        f"the host's time in {what}" if job.on_gpu else what, 3
    )
    return sentence.lstrip() or "Which functions have that time was not seen."


def _checked(job: Job) -> list[str]:
    row, stage = job.typical.row, job.typical.row.stages[job.stage]
    checks = {
        "the loader": True,
        "the transfer": True,
        "hooks": True,
        "stalls": True,
        "the start": True,
        "the optimizer": OPTIMIZER in job.typical.phases,
        "syncs": job.on_gpu,
        "padding": stage.padding,
        "recompiles": row.setup.compiles,
        "debug switches": row.setup.threads,
        "the wait for cores": job.typical.window.core_wait is not None,
        "the trend of time": True,
        "that of memory": row.memory,
    }
    return [name for name, was_made in checks.items() if was_made]


def _is_busy(job: Job) -> bool:
    """On the slowest rank. The others may rest while they wait for it."""
    gpu, least = job.replay.evidence.gpu, _HEALTHY_BUSY_SHARE * job.iter_time
    return gpu is not None and gpu.work - gpu.noise - gpu.in_stalls >= least


def _on_the_card(job: Job) -> str:
    if not job.on_gpu:
        return " How well the step uses the device is not seen on the host's clock."
    if not (gpu := job.replay.evidence.gpu):
        return (
            f" Whether the GPU works or idles in the step was not seen, as {why_unmeasured(job)}."
        )
    busy, noise = min(gpu.work / job.iter_time, 1), gpu.noise / job.iter_time
    doubt = f", give or take {noise:.0%}" * (noise >= USUAL_GAPS)
    what = "works" if job.summary.sees_all_waits else "runs kernels, NCCL's included,"
    return f" The GPU {what} for {busy:.0%} of the time{doubt}."
