"""Cuts a rank's usual iteration into segments, and gives each the cause that it is there for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from lightning_cudatime.analysis import causes
from lightning_cudatime.analysis.causes import Cause, Segment
from lightning_cudatime.analysis.gpu_time import Evidence
from lightning_cudatime.analysis.leads import COLLAPSED_PART, lead_before, own_time, seen_idle
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import LEAST_SHARE
from lightning_cudatime.analysis.rules import host_sync, input_bound, launch_bound, transfer_bound
from lightning_cudatime.model import phases
from lightning_cudatime.model.schema import PhaseTimes

_CAUSE_OF_PHASE = {
    # Unless it is named below, a phase outside the step is an overhead of its own.
    **{name: Cause("overhead_bound", name) for name in phases.WORK if name not in phases.STEP},
    phases.DATA: causes.INPUT,
    phases.TRANSFER: causes.TRANSFER,
    phases.AUGMENT: causes.AUGMENTATION,
    phases.BEFORE_STEP: causes.LOOP,
    phases.AFTER_STEP: causes.LOOP,
}


def cut(rank: Rank, waits: Mapping[str, float], evidence: Evidence) -> list[Segment]:
    """`waits` stands for the rank's own, which depend on the others."""
    segments: list[Segment] = []
    for name in filter(rank.phases.__contains__, phases.IN_ORDER):
        if name in phases.WAITS:
            segments += _cut_wait(name, rank.phases[name], waits)
        else:
            segments += _cut_work(name, rank, evidence)

    # Hooks that are too small to be findings may be one together.
    seconds: dict[Cause | None, float] = defaultdict(float)
    for segment in segments:
        seconds[segment.cause] += segment.host + segment.device
    for place, it in enumerate(segments):
        is_small = seconds[it.cause] < LEAST_SHARE * rank.total
        if it.cause and it.cause.kind == "overhead_bound" and it.hook and is_small:
            segments[place] = it._replace(cause=causes.LOOP)
    return segments


def _cut_wait(name: str, times: PhaseTimes, waits: Mapping[str, float]) -> Iterator[Segment]:
    wait = waits.get(name, 0.0)
    if name == phases.GRADIENT_SYNC:
        # No exchange gets quicker than the broadcast of one number between steps.
        removable = max(wait - waits.get(phases.STEP_SYNC, 0.0) * times.frequency, 0.0)
        yield Segment(name, causes.COMMUNICATION, device=removable)
        wait -= removable
    yield Segment(name, None, device=wait)
    if times.lead <= COLLAPSED_PART * (lead_before(times) + times.device):
        yield Segment(name, None, drains=True)  # Lightning reads its broadcast on the host.


def _cut_work(name: str, rank: Rank, evidence: Evidence) -> Iterator[Segment]:
    """Lightning calls hooks at a phase's start, so the phase's own work comes last."""
    times = rank.phases[name]
    parts = [
        Segment(name, Cause("overhead_bound", it.name), it.mean, hook=it) for it in times.hooks
    ]
    parts.append(Segment(name, _CAUSE_OF_PHASE.get(name), own_time(times)))
    is_pageable = name == phases.TRANSFER and evidence.pinned_copy is not None
    hidden, parts = ([], parts) if is_pageable else host_sync.split(name, times, parts, evidence)

    idle = seen_idle(name, times)
    blamed = parts if name in phases.HOST_ONLY else parts[:-1]
    host = sum(part.host for part in blamed)
    parts[: len(blamed)] = [it._replace(idle=idle * it.host / host if host else 0) for it in blamed]
    parts = hidden + parts
    launcher = _launcher_in(name, parts)
    parts[launcher] = parts[launcher]._replace(device=times.device - idle)

    *hooks, own = parts
    yield from hooks
    if name in phases.STEP:
        yield from _cut_step(own, rank, evidence)
    elif is_pageable:
        yield from transfer_bound.cut_pageable_copy(own, times, evidence.pinned_copy or 0.0)
    elif name == phases.DATA:
        yield from input_bound.cut_fetch(own, times)
    else:
        yield own


def _cut_step(own: Segment, rank: Rank, evidence: Evidence) -> Iterator[Segment]:
    """Into the host's launches and the device's kernels, where the readings tell them apart."""
    name, times, gpu = own.phase, rank.phases[own.phase], evidence.gpu
    starved = evidence.starved(name)
    gaps = 0.0
    if gpu and gpu.gaps:  # Shared out by the kernels' time
        in_step = (it for it in phases.STEP if it in rank.phases)
        whole = sum(rank.phases[it].device - evidence.starved(it) for it in in_step)
        gaps = (own.device - starved) * min(gpu.gaps / whole, 1.0) if whole else 0.0
    kernels = own.device - starved - gaps
    # What the host has left queued cannot have run while it was still launching.
    last = min(times.lead, kernels) if starved else 0.0

    cause = causes.LAUNCHES if gpu else None
    if name == phases.OPTIMIZER and launch_bound.updates_one_by_one(times, evidence):
        cause = causes.UPDATE
    free, host = kernels - last, own.host
    claims = {} if cause == causes.UPDATE else evidence.claims.get(name, {})
    for claimant, seconds in claims.items():
        seconds = min(seconds, free)
        on_host = 0.0 if evidence.on_gpu else seconds
        yield Segment(name, claimant, host=on_host, device=seconds)
        free, host = free - seconds, host - on_host
    yield Segment(name, None, device=free)
    yield Segment(name, cause, host=host, device=gaps, idle=starved)
    yield Segment(name, None, device=last)


def _launcher_in(name: str, parts: Sequence[Segment]) -> int:
    """The part that has queued the phase's kernels. Around the step, Lightning queues none."""
    if name in (phases.BEFORE_STEP, phases.AFTER_STEP):
        for place, part in enumerate(parts):
            if part.hook and part.hook.is_users_code and not part.drains:
                return place
    return len(parts) - 1
