"""What is known of one rank's iteration beyond its marks."""

from __future__ import annotations

from typing import Final, NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import legs
from lightning_cudatime.diagnosis.gpu_time import GpuTime, gpu_time
from lightning_cudatime.diagnosis.ranks import Rank
from lightning_cudatime.diagnosis.throttling import Throttle
from lightning_cudatime.summary import StepSettings, Summary


class Evidence(NamedTuple):
    step: StepSettings
    gpu: GpuTime | None = None
    throttle: Throttle | None = None
    pinned_copy: float | None = None  # How long a pageable batch would take to copy if pinned

    def starved(self, leg: str) -> float:
        return self.gpu.starved.get(leg, 0.0) if self.gpu else 0.0


MARKS_ALONE: Final = Evidence(StepSettings())


def evidence_of(rank: Rank, summary: Summary, stage: str, throttle: Throttle | None) -> Evidence:
    if summary.clock != "cuda":
        return MARKS_ALONE
    input = summary.stages[stage].input
    pageable = input.batch_bytes or 0 if input.pinned is False else 0
    rate = rank.row.card and rank.row.card.link_rate
    # A card whose pageable copies beat its PCIe link has another way to the host's memory.
    if not rate or pageable > limits.MOST_PER_LINK_RATE * rate * rank.time_in([legs.TRANSFER]):
        rate = limits.USUAL_LINK_RATE
    return Evidence(
        step=summary.step_settings if stage == "train" else StepSettings(),
        gpu=gpu_time(rank, summary),
        throttle=throttle,
        pinned_copy=pageable / rate if pageable > limits.LEAST_BLOCKING_COPY else None,
    )
