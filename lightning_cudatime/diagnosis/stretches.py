"""Cuts a rank's usual iteration into stretches of work for the host and for the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import causes, legs
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.diagnosis.evidence import MARKS_ALONE, Evidence
from lightning_cudatime.diagnosis.leads import lead_before, outlasts_lead, own_time, seen_idle
from lightning_cudatime.diagnosis.syncs import Drain, find_drain, forward_drains, updates_one_by_one
from lightning_cudatime.summary import USERS_CODE, Hook, Leg, Window

_CAUSE_OF_LEG = {
    legs.DATA: causes.INPUT,
    legs.TRANSFER: causes.TRANSFER,
    legs.AUGMENT: causes.AUGMENTATION,
    legs.BEFORE_STEP: causes.LOOP,
    legs.AFTER_STEP: causes.LOOP,
}


class Stretch(NamedTuple):
    leg: str
    cause: Cause | None  # None for what no finding would remove
    host: float = 0.0
    device: float = 0.0
    idle: float = 0.0  # How long the device was seen to wait for it
    drains: bool = False  # The host waits here for the device.
    hook: Hook | None = None
    is_inferred: bool = False  # From the readings, where no lead was seen to collapse


def cut(
    window: Window, waits: Mapping[str, float], evidence: Evidence = MARKS_ALONE
) -> list[Stretch]:
    """`waits` stands for the rank's own, which depend on the others."""
    stretches: list[Stretch] = []
    for name in filter(window.legs.__contains__, legs.IN_ORDER):
        if name in legs.WAITS:
            stretches += _cut_wait(name, window.legs[name], waits)
        else:
            stretches += _cut_work(name, window, evidence)

    # Hooks that are too small to be findings may be one together.
    seconds: dict[Cause | None, float] = defaultdict(float)
    for stretch in stretches:
        seconds[stretch.cause] += stretch.host + stretch.device
    least = limits.LEAST_SHARE * sum(leg.device for leg in window.legs.values())
    launching = _hook_that_launches(stretches, evidence)
    for place, it in enumerate(stretches):
        if it.cause and it.cause.kind == "overhead_bound" and it.hook and seconds[it.cause] < least:
            stretches[place] = it._replace(cause=causes.LOOP)
        elif it.hook and it is launching:
            stretches[place] = it._replace(cause=Cause("launch_bound", it.hook.name))
    return stretches


def _cut_wait(name: str, leg: Leg, waits: Mapping[str, float]) -> Iterator[Stretch]:
    wait = waits.get(name, 0.0)
    if name == legs.GRADIENT_SYNC:
        # No exchange gets quicker than the broadcast of one number between steps.
        removable = max(wait - waits.get(legs.STEP_SYNC, 0.0) * leg.frequency, 0.0)
        yield Stretch(name, causes.COMMUNICATION, device=removable)
        wait -= removable
    yield Stretch(name, None, device=wait)
    if leg.lead <= limits.COLLAPSED_PART * (lead_before(leg) + leg.device):
        yield Stretch(name, None, drains=True)  # Lightning reads its broadcast on the host.


def _cut_work(name: str, window: Window, evidence: Evidence) -> Iterator[Stretch]:
    """Lightning calls hooks at a phase's start, so the phase's own work comes last."""
    leg = window.legs[name]
    parts = [Stretch(name, Cause("overhead_bound", it.name), it.mean, hook=it) for it in leg.hooks]
    parts.append(Stretch(name, _CAUSE_OF_LEG.get(name), own_time(leg)))
    is_pageable = name == legs.TRANSFER and evidence.pinned_copy is not None
    drain = None if is_pageable else find_drain(name, leg, evidence)
    hidden, parts = _split_at(drain, name, leg, parts) if drain else ([], parts)

    idle = seen_idle(name, leg)
    blamed = parts if name in legs.HOST_ONLY else parts[:-1]
    host = sum(part.host for part in blamed)
    parts[: len(blamed)] = [it._replace(idle=idle * it.host / host if host else 0) for it in blamed]
    parts = hidden + parts
    launcher = _launcher_in(name, parts)
    parts[launcher] = parts[launcher]._replace(device=leg.device - idle)

    *hooks, own = parts
    yield from hooks
    if name in legs.STEP:
        yield from _cut_step(own, window, evidence)
    elif is_pageable:
        yield from _cut_pageable_copy(own, leg, evidence.pinned_copy or 0.0)
    elif name == legs.DATA and leg.min < min(limits.MOST_HANDOVER, limits.MAJORITY * own.idle):
        # The quickest fetch had its batch ready, and so shows what will be left of each.
        yield own._replace(host=own.host - leg.min, idle=own.idle - leg.min)
        yield Stretch(name, None, host=leg.min, idle=leg.min)
    else:
        yield own


def _split_at(
    drain: Drain, name: str, leg: Leg, parts: Sequence[Stretch]
) -> tuple[list[Stretch], list[Stretch]]:
    """The parts up to the host's wait, and the others without that wait."""
    earlier = [parts[place] for place in drain.earlier]
    later = {place: part for place, part in enumerate(parts) if place not in drain.earlier}
    wait = lead_before(leg) - sum(part.host for part in earlier)
    earlier.append(Stretch(name, drain.cause, drains=True, hook=drain.hook))
    if wait <= 0:  # They have outlasted the lead themselves, so nothing hides them.
        return [], [*earlier, *later.values()]
    for place in drain.waiting:
        part = later[place]
        cause = part.cause if drain.cause == causes.SYNCS else drain.cause
        later[place] = part._replace(cause=cause, host=max(part.host - wait, 0.0))
        wait = max(wait - part.host, 0.0)
    return earlier, list(later.values())


def _cut_step(own: Stretch, window: Window, evidence: Evidence) -> Iterator[Stretch]:
    """Into the host's launches and the device's kernels, where the readings tell them apart."""
    name, leg, gpu = own.leg, window.legs[own.leg], evidence.gpu
    drains = name == legs.FORWARD and forward_drains(window, evidence)
    starved = 0.0 if drains else evidence.starved(name)
    if drains:
        backward = window.legs[legs.BACKWARD]
        own = own._replace(host=own.device * backward.host / backward.device)

    gaps = 0.0
    if gpu and gpu.gaps:  # Shared out by the kernels' time
        in_step = (it for it in legs.STEP if it in window.legs)
        whole = sum(window.legs[it].device - evidence.starved(it) for it in in_step)
        gaps = (own.device - starved) * min(gpu.gaps / whole, 1.0) if whole else 0.0
    kernels = own.device - starved - gaps
    lost = kernels * evidence.throttle.loss if evidence.throttle else 0.0
    # What the host has left queued cannot have run while it was still launching.
    last = min(leg.lead, kernels - lost) if starved else 0.0

    cause = causes.LAUNCHES if gpu else None
    if name == legs.OPTIMIZER and updates_one_by_one(leg, evidence):
        cause = causes.UPDATE
    if lost:
        yield Stretch(name, causes.THROTTLING, device=lost)
    yield Stretch(name, None, device=kernels - lost - last)
    yield Stretch(name, cause, host=own.host, device=gaps, idle=starved)
    yield Stretch(name, None, device=last)
    if drains:
        yield Stretch(name, causes.SYNCS, drains=True, is_inferred=True)


def _cut_pageable_copy(own: Stretch, leg: Leg, pinned_copy: float) -> Iterator[Stretch]:
    """From pinned memory it is quicker, and the host waits neither for it nor for earlier work."""
    blocks = outlasts_lead(leg)
    excess = max(own.device - pinned_copy, 0.0)
    yield own._replace(host=0.0 if blocks else own.host, device=own.device - excess)
    yield Stretch(own.leg, causes.PINNING, device=excess)
    if blocks:
        yield Stretch(own.leg, causes.PAGEABLE_SYNC, drains=True)


def _launcher_in(name: str, parts: Sequence[Stretch]) -> int:
    """The part that has queued the phase's kernels. Around the step, Lightning queues none."""
    if name in (legs.BEFORE_STEP, legs.AFTER_STEP):
        for place, part in enumerate(parts):
            if part.hook and part.hook.kind in USERS_CODE and not part.drains:
                return place
    return len(parts) - 1


def _hook_that_launches(stretches: Sequence[Stretch], evidence: Evidence) -> Stretch | None:
    """Kernels that run while the host is never ahead are smaller than their launches."""
    hooks = (it for it in stretches if it.hook and it.hook.kind in USERS_CODE)
    hook, gpu = max(hooks, key=lambda it: it.idle, default=None), evidence.gpu
    if not (hook and gpu):
        return None
    least = max(gpu.noise, limits.FULL_QUEUE)
    return hook if least < gpu.in_hooks < limits.MOST_BUSY_IN_LAUNCHES * hook.idle else None
