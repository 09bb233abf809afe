"""Shares the step's own time out among the causes that lie inside it, so that none counts twice."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_cudatime.analysis.causes import Cause
from lightning_cudatime.analysis.leads import own_time
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rules import (
    contention,
    optimizer_bound,
    padding,
    python_bound,
    slow_setting,
)
from lightning_cudatime.model.phases import STEP

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job


def claims_on(job: Job, rank: Rank) -> dict[str, dict[Cause, float]]:
    """By phase. Each rule is shown what the ones before it have left of each phase."""
    known = {name: it for name, it in rank.phases.items() if name in STEP}
    left = {name: it.device if job.on_gpu else own_time(it) for name, it in known.items()}
    rules = [slow_setting.claim]
    if not slow_setting.distorts_the_step(job, rank):
        rules = [contention.claim, python_bound.claim, optimizer_bound.claim, padding.claim]
    claims: dict[str, dict[Cause, float]] = {name: {} for name in left}
    for rule in rules:
        for phase, cause, wanted in list(rule(job, rank, left)):
            if (seconds := min(wanted, left.get(phase, 0.0))) > 0:
                claims[phase][cause] = seconds
                left[phase] -= seconds
    return claims
