"""The update takes much of the step. The cure is one that is true of this optimizer and model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from lightning_cudatime.analysis import advice, roles
from lightning_cudatime.analysis.causes import Cause, Claim
from lightning_cudatime.analysis.leads import builds_no_lead
from lightning_cudatime.analysis.places import place_in
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import LEAST_GAIN, LEAST_SHARE, Explanation, Rule
from lightning_cudatime.model.phases import FORWARD, OPTIMIZER
from lightning_cudatime.model.stacks import USUAL
from lightning_cudatime.words import counted, duration, listed

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

_CAUSE = Cause("optimizer_bound")
# Of the step. With the second, it must also take the third times as long as forward.
_LARGE_PART, _LEAST_PART, _PER_FORWARD = 0.3, 0.2, 1.5
_LEAST_SECONDS = 2 * LEAST_GAIN
_MAIN_PART = 0.5  # Of the update's time, or of the parameters
# What fused=True leaves of the update on a CPU, as measured on MLPs of 0.1 to 9 million parameters.
_LEFT_BY_FUSING = {roles.UNFUSED_ADAM: 0.2, roles.UNFUSED_SGD: 0.6}


class _Cure(NamedTuple):
    name: str
    text: str
    left: float | None = None  # The part of the update that remains, if that is known


def claim(job: Job, rank: Rank, left: Mapping[str, float]) -> Iterator[Claim]:
    update, step = left.get(OPTIMIZER, 0.0), sum(left.values())
    outweighs = update >= _LEAST_PART * step and update >= _PER_FORWARD * left.get(FORWARD, step)
    if update < _LEAST_SECONDS or not (update >= _LARGE_PART * step or outweighs):
        return
    # Without a lead, the time is the host's. And a sharded update waits for other ranks.
    if (job.on_gpu and builds_no_lead(rank.phases[OPTIMIZER])) or not job.summary.sees_all_waits:
        return
    yield OPTIMIZER, _CAUSE, update * (1 - (_cure(job, rank).left or 0))


def _cure(job: Job, rank: Rank) -> _Cure:
    parameters, profile = rank.row.setup.parameters, rank.row.profile(job.stage, USUAL)
    load = profile.phases.get(OPTIMIZER) if profile else None
    way = max(load.roles, key=load.roles.__getitem__) if load else None
    place = place_in(profile, [OPTIMIZER])
    fusing = None
    if way in _LEFT_BY_FUSING:  # One of torch's optimizers that can be fused was seen not to be.
        text = "It passes over their memory many times. Give it fused=True, which does so once"
        text += "." if job.on_gpu else ", and on a CPU needs torch 2.4."
        fusing = _Cure("not fused", text, None if job.on_gpu else _LEFT_BY_FUSING[way])

    if way == roles.CLIPPING and not job.on_gpu:
        text = (
            "Most of it is the clipping of gradients. Clip all of them in one call, or not at all."
        )
        return _Cure("clipping", text + place.sentence("it"))
    if parameters and parameters.embedded >= _MAIN_PART * parameters.elements > 0:
        share = parameters.embedded / parameters.elements
        text = (
            f"{share:.0%} of them are in embedding tables such as {parameters.largest_table!r}, "
            "whose gradients are dense, so each step updates every row."
        )
        sparse = (
            "the tables sparse=True and an optimizer that takes sparse gradients, as SparseAdam"
        )
        if fusing:
            return fusing._replace(
                text=f"{text} {fusing.text} To update only a batch's rows, give {sparse}."
            )
        return _Cure("embedding", f"{text} Give {sparse}.")
    if fusing:
        return fusing
    accumulate = advice.by_framework(
        job.summary,
        trainer="Trainer(accumulate_grad_batches=...)",
        transformers="gradient_accumulation_steps",
        loop="gradient accumulation",
    )
    text = "It is fused already. " if way == roles.FUSED else ""
    if place and way == roles.OTHER_WORK and not job.on_gpu:
        text = f"{place.sentence('it')} "
        if place.sites[0].is_users:
            text += "Make that cheaper, or do it less often. "
    text += f"An update costs the same for any batch, so use larger batches, or {accumulate}."
    return _Cure("batch size", text.lstrip())


class OptimizerBound(Rule):
    least_share = 2 * LEAST_SHARE

    def predict(self, job: Job, cure: Cause, cost: float) -> float | None:
        return None if _cure(job, job.typical).left is None else super().predict(job, cure, cost)

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        rank, cure = job.typical, _cure(job, job.typical)
        setup, seconds = rank.row.setup, rank.time_in([OPTIMIZER])
        names = f" ({listed(dict.fromkeys(setup.optimizers))})" if setup.optimizers else ""
        text = (
            f"The optimizer{names} takes {duration(seconds)} an iteration, where forward takes "
            f"{duration(rank.time_in([FORWARD]))}. "
        )
        if it := setup.parameters:
            text += "It has " if setup.optimizers else "The model trains "
            text += f"{it.elements:,} parameters in {counted(it.tensors, 'tensor')}. "
        evidence = {"name": cure.name, "time": seconds, "parameters": it and it.elements}
        return Explanation(OPTIMIZER, text + cure.text, evidence, outlook="Then expect")
