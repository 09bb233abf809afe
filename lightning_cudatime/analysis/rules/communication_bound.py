"""Even the rank that comes last waits for gradients, or for sharded weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lightning_cudatime.analysis import advice
from lightning_cudatime.analysis.causes import COMMUNICATION, Cause
from lightning_cudatime.analysis.rule import LEAST_WAIT, WAIT_SHARE, Explanation, Rule
from lightning_cudatime.analysis.traces import phrases
from lightning_cudatime.model.phases import SYNC
from lightning_cudatime.model.schema import Finding
from lightning_cudatime.words import counted, duration

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job
    from lightning_cudatime.analysis.traces.traced import Traced


_FOR_GRADIENTS = (
    "If it reduces gradients, use larger batches, or accumulate over several without reducing."
)
_FOR_COLLECTIVE = {
    "all_gather": "Use larger batches. If it gathers sharded weights, keep them for backward "
    "(reshard_after_forward=False, or ZeRO stage 2), or shard over fewer ranks.",
    "reduce_scatter": _FOR_GRADIENTS,
    "all_reduce": _FOR_GRADIENTS,
}
_FOR_ANY = "Send less, or start it earlier, so that it runs beside compute."
_NOTICEABLY_SLOWER = 1.25


class CommunicationBound(Rule):
    least_share, least_gain = WAIT_SHARE, LEAST_WAIT

    def in_iterations(self, job: Job) -> Iterator[Finding]:
        if not (traced := job.traced_waits()):
            return
        cost = job.untraced(traced, _exposed(traced))
        if cost >= self.least_cost(job, COMMUNICATION):
            explanation = _in_trace(traced, cost, f" of an iteration's {duration(job.iter_time)}")
            if job.on_gpu and traced.span > _NOTICEABLY_SLOWER * job.iter_time:
                remark = " Tracing slowed the host, which may have exposed a part of it."
                explanation = explanation._replace(text=explanation.text + remark)
            yield job.finding(self.kind, explanation, cost)

    def in_traces(self, traced: Traced) -> Iterator[Finding]:
        if (cost := _exposed(traced)) >= WAIT_SHARE * traced.span > 0:
            yield traced.finding(self.kind, _in_trace(traced, cost, traced.per_step), cost)

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        share = cost / job.iter_time
        cure = advice.by_framework(
            job.summary,
            trainer="Trainer(accumulate_grad_batches=...)",
            transformers="gradient_accumulation_steps",
            loop="gradient accumulation under no_sync()",
        )
        if job.on_gpu:
            cure += ", or half as much with " + advice.by_framework(
                job.summary,
                trainer="DDPStrategy(ddp_comm_hook=bf16_compress_hook)",
                transformers="Accelerate's DistributedDataParallelKwargs(comm_hook=...)",
                loop="register_comm_hook(None, bf16_compress_hook)",
            )
        text = (
            f"Each of the {counted(job.summary.world_size, 'rank')} waits {duration(cost)} an "
            "iteration for gradients after its backward, even when it is the last. That part of "
            f"the exchange, {share:.0%} of the iteration, is not hidden behind backward. "
            f"Exchange less often with {cure}."
        )
        return Explanation(SYNC, text, {"wait": cost, "exposed_share": share})


def _exposed(traced: Traced) -> float:
    return traced.communication + traced.trace.idle.gloo


def _in_trace(traced: Traced, cost: float, of_what: str) -> Explanation:
    trace = traced.trace
    text = f"Communication that no compute hides takes {duration(cost)}{of_what}"
    text += ", even on the rank that arrives last." if traced.has_all_ranks else "."
    text += phrases.top_collectives(trace)
    if not traced.has_all_ranks:
        text += (
            " That includes any wait for a slower rank, which only all ranks' traces would tell."
        )
    name = trace.collectives[0].name if trace.collectives else ""
    evidence = {"wait": cost, "exposed_share": _exposed(traced) / traced.span, "collective": name}
    return Explanation(SYNC, f"{text} {_FOR_COLLECTIVE.get(name, _FOR_ANY)}", evidence)
