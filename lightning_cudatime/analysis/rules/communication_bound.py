"""Even the rank that comes last waits for gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_cudatime.analysis import advice
from lightning_cudatime.analysis.causes import Cause
from lightning_cudatime.analysis.rule import LEAST_WAIT, WAIT_SHARE, Explanation, Rule
from lightning_cudatime.model.phases import SYNC
from lightning_cudatime.words import counted, duration

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job


class CommunicationBound(Rule):
    def least_cost(self, job: Job, cause: Cause) -> float:
        return max(WAIT_SHARE * job.iter_time, LEAST_WAIT)

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        share = cost / job.iter_time
        cure = advice.by_framework(
            job.summary,
            trainer="Trainer(accumulate_grad_batches=...)",
            loop="gradient accumulation under no_sync()",
        )
        if job.on_gpu:
            cure += ", or half as much with " + advice.by_framework(
                job.summary,
                trainer="DDPStrategy(ddp_comm_hook=bf16_compress_hook)",
                loop="register_comm_hook(None, bf16_compress_hook)",
            )
        text = (
            f"Each of the {counted(job.summary.world_size, 'rank')} waits {duration(cost)} an "
            "iteration for gradients after its backward, even when it is the last. That part of "
            f"the exchange, {share:.0%} of the iteration, is not hidden behind backward. "
            f"Exchange less often with {cure}."
        )
        return Explanation(SYNC, text, {"wait": cost, "exposed_share": share})
