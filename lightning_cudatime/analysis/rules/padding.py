"""Much of each batch is padding, which the model computes like any token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from lightning_cudatime.analysis.causes import Cause, Claim
from lightning_cudatime.analysis.leads import builds_no_lead
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import LARGE_SHARE, Explanation, Rule
from lightning_cudatime.model.phases import COMPUTE, OPTIMIZER
from lightning_cudatime.words import counted

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

_CAUSE = Cause("padding")
_LEAST_SHARE = 0.25  # Of the positions. Batches of like lengths still have up to about the second.
_SHARE_LEFT = 0.08
_SCALING_PART = 0.9  # Of a pass. The rest is the same for a batch of any length.
_MASK_TOLERANCE = 0.15  # Masks are read in only a few batches.


def _share(job: Job, rank: Rank) -> float:
    if not (padding := rank.row.stages[job.stage].padding):
        return 0.0
    share = 1 - padding.tokens / padding.positions
    # If the mask disagrees, length_fn counts something else, such as the tokens that have a label.
    masked = job.input.masked
    return masked if masked is not None and share > masked + _MASK_TOLERANCE else share


def claim(job: Job, rank: Rank, left: Mapping[str, float]) -> Iterator[Claim]:
    if (share := _share(job, rank)) < _LEAST_SHARE:
        return
    passes = [name for name in left if name != OPTIMIZER]
    if job.on_gpu and all(builds_no_lead(rank.phases[name]) for name in passes):
        return  # Shorter batches need as many launches.
    for name in passes:
        yield name, _CAUSE, _SCALING_PART * left[name] * (1 - (1 - share) / (1 - _SHARE_LEFT))


def hint(job: Job) -> str | None:
    """For a job that does not count its tokens."""
    masked, rates = job.input.masked, job.summary.stages[job.stage].throughput
    if masked is None or masked < _SHARE_LEFT or rates.tokens_per_second is not None:
        return None
    return (
        f"In the batches that were looked at, {masked:.0%} of the attention mask is padding. To "
        'learn what that costs, pass length_fn=lambda batch: batch["attention_mask"].sum().'
    )


class Padded(Rule):
    least_share = LARGE_SHARE

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        padding, share = job.typical.row.stages[job.stage].padding, _share(job, job.typical)
        assert padding
        text = (
            f"{share:.0%} of the positions are padding: length_fn has counted "
            f"{counted(padding.tokens, 'token')} in the {padding.positions:,} of the first "
            f"{padding.batches:,} batches. Pad each batch only to its longest sample, and bucket "
            "the samples by length, or pack them."
        )
        evidence = {"padding": share, "tokens": padding.tokens, "positions": padding.positions}
        return Explanation(COMPUTE, text, evidence, outlook="Then expect about")
