"""Sets the kernels' time, which NVML has read, against the marks. What is left over was idle."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Final, NamedTuple

from lightning_cudatime.analysis.causes import Cause
from lightning_cudatime.analysis.leads import builds_no_lead, seen_idle
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.model.phases import AUGMENT, STEP, TRANSFER, WAITS, WORK
from lightning_cudatime.model.schema import UNKNOWN_STEP, StepSettings, Summary

# Even a saturated card idles between its kernels, for up to this share of an iteration.
USUAL_GAPS: Final = 0.03


class GpuTime(NamedTuple):
    """In one rank's usual iteration."""

    work: float  # Kernels, without those in which NCCL waits for other ranks
    noise: float
    in_stalls: float  # So much of the work may belong to stalls, and leave the step more idle.
    starved: dict[str, float]  # Idle, and the host was not ahead. Only the phases' sum is measured.
    gaps: float  # Idle in the step, although the host was ahead

    @property
    def idle_in_step(self) -> float:
        return self.gaps + sum(self.starved.get(name, 0.0) for name in STEP)


class Evidence(NamedTuple):
    """What is known of one rank's iteration beyond its marks."""

    on_gpu: bool = False
    step: StepSettings = UNKNOWN_STEP
    gpu: GpuTime | None = None
    pinned_copy: float | None = None  # How long a pageable batch would take to copy if pinned
    claims: Mapping[str, Mapping[Cause, float]] = MappingProxyType({})  # On the step's own time

    def starved(self, phase: str) -> float:
        return self.gpu.starved.get(phase, 0.0) if self.gpu else 0.0


def gpu_time(rank: Rank, summary: Summary) -> GpuTime | None:
    use = rank.window.gpu
    if not use or use.kernel_time is None or use.noise is None:
        return None
    if not (summary.sees_all_waits or rank.waits_in_kernels):
        return None  # A hidden wait on the host looks like a step that is slow to launch.
    waits = [rank.phases[name] for name in WAITS if name in rank.phases]
    waiting = sum(it.device - it.exposed * (not rank.waits_in_kernels) for it in waits)
    kernels = use.kernel_time - rank.stalled(WAITS) * rank.waits_in_kernels
    work, noise = max(kernels - waiting, 0.0), use.noise

    occupied = {n: it.device - seen_idle(n, it) for n, it in rank.phases.items() if n in WORK}
    occupied.pop(TRANSFER, None)  # A copy is no kernel.
    idle = sum(occupied.values()) - work
    starved = _share_out(idle, rank) if idle > noise else {}
    return GpuTime(
        work=work,
        noise=noise,
        in_stalls=rank.stalled(STEP),
        starved=starved,
        gaps=idle - sum(starved.values()) if idle > noise else 0.0,
    )


def _share_out(idle: float, rank: Rank) -> dict[str, float]:
    """A phase starves the device only once its lead has run out. Those that end so come first."""
    launching = {name: it for name, it in rank.phases.items() if name in (AUGMENT, *STEP)}
    shares: dict[str, float] = {}
    is_saturated = idle <= USUAL_GAPS * rank.total
    for has_no_lead in (True,) if is_saturated else (True, False):
        room = {
            name: times.exposed - seen_idle(name, times)
            for name, times in launching.items()
            if builds_no_lead(times) == has_no_lead
        }
        if (whole := sum(room.values())) > 0:
            part = min((idle - sum(shares.values())) / whole, 1.0)
            shares |= {name: seconds * part for name, seconds in room.items()}
    return shares
