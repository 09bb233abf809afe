"""Sets the kernels' time, which NVML has read, against the marks. What is left over was idle."""

from __future__ import annotations

from typing import NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import legs
from lightning_cudatime.diagnosis.leads import builds_no_lead, seen_idle
from lightning_cudatime.diagnosis.ranks import Rank
from lightning_cudatime.summary import Summary

_LAUNCHING = (legs.AUGMENT, *legs.STEP)


class GpuTime(NamedTuple):
    """In one rank's usual iteration."""

    work: float  # Kernels, without those in which NCCL waits for other ranks
    noise: float
    in_stalls: float  # So much of the work may belong to stalls, and leave the step more idle.
    starved: dict[str, float]  # By leg: idle, and the host was not ahead. Only the sum is measured.
    gaps: float  # Idle in the step, although the host was ahead
    in_hooks: float  # Kernels in time that the marks take for idle

    @property
    def idle_in_step(self) -> float:
        return self.gaps + sum(self.starved.get(name, 0.0) for name in legs.STEP)


def gpu_time(rank: Rank, summary: Summary) -> GpuTime | None:
    use, known = rank.window.gpu, rank.window.legs
    if not use or use.kernel_time is None or use.noise is None:
        return None
    if not (summary.sees_all_waits or rank.waits_in_kernels):
        return None  # A hidden wait on the host looks like a step that is slow to launch.
    waits = [known[name] for name in legs.WAITS if name in known]
    waiting = sum(leg.device - leg.exposed * (not rank.waits_in_kernels) for leg in waits)
    kernels = use.kernel_time - rank.stalled(legs.WAITS) * rank.waits_in_kernels
    work, noise = max(kernels - waiting, 0.0), use.noise

    occupied = {n: leg.device - seen_idle(n, leg) for n, leg in known.items() if n in legs.WORK}
    copying = occupied.pop(legs.TRANSFER, 0.0)
    idle = sum(occupied.values()) - work
    starved = _share_out(idle, rank) if idle > noise else {}
    return GpuTime(
        work=work,
        noise=noise,
        in_stalls=rank.stalled(legs.STEP),
        starved=starved,
        gaps=idle - sum(starved.values()) if idle > noise else 0.0,
        in_hooks=max(-idle - copying - rank.stalled(legs.WORK), 0.0),
    )


def _share_out(idle: float, rank: Rank) -> dict[str, float]:
    """A leg can only starve the device after its lead has run out. Those that end so come first."""
    known = {name: leg for name, leg in rank.window.legs.items() if name in _LAUNCHING}
    shares: dict[str, float] = {}
    is_saturated = idle <= limits.USUAL_GAPS * rank.total
    for has_no_lead in (True,) if is_saturated else (True, False):
        room = {
            name: leg.exposed - seen_idle(name, leg)
            for name, leg in known.items()
            if builds_no_lead(leg) == has_no_lead
        }
        if (whole := sum(room.values())) > 0:
            part = min((idle - sum(shares.values())) / whole, 1.0)
            shares |= {name: seconds * part for name, seconds in room.items()}
    return shares
