"""Cuts a rank's usual iteration into stretches of work for the host and for the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import causes, legs
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.summary import Hook, Leg, Window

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


def cut(window: Window, waits: Mapping[str, float]) -> list[Stretch]:
    """`waits` stands for the rank's own, which depend on the others."""
    stretches: list[Stretch] = []
    for name in filter(window.legs.__contains__, legs.IN_ORDER):
        is_wait = name in legs.WAITS
        stretches += (
            _cut_wait(name, window.legs[name], waits) if is_wait else _cut_work(name, window)
        )

    # Hooks that are too small to be findings may be one together.
    seconds: dict[Cause | None, float] = defaultdict(float)
    for stretch in stretches:
        seconds[stretch.cause] += stretch.host + stretch.device
    least = limits.LEAST_SHARE * sum(leg.device for leg in window.legs.values())
    return [
        it._replace(cause=causes.LOOP)
        if it.hook and not it.drains and seconds[it.cause] < least
        else it
        for it in stretches
    ]


def lead_before(leg: Leg) -> float:
    return max(leg.lead - leg.device + leg.host, 0.0)


def builds_no_lead(leg: Leg) -> bool:
    return leg.lead <= min(limits.CAUGHT_UP_PART * leg.device, limits.FULL_QUEUE)


def is_quick_to_launch(leg: Leg) -> bool:
    return leg.lead >= limits.LEAST_LEAD and leg.host <= limits.QUICK_LAUNCH_PART * leg.device


def forward_drains(window: Window) -> bool:
    """Whether it builds no lead although it should, to judge by a backward of the usual length."""
    forward, backward = window.legs.get(legs.FORWARD), window.legs.get(legs.BACKWARD)
    return (
        forward is not None
        and backward is not None
        and builds_no_lead(forward)
        and is_quick_to_launch(backward)
        and forward.device <= limits.USUAL_FORWARD_PER_BACKWARD * backward.device
    )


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


def _cut_work(name: str, window: Window) -> Iterator[Stretch]:
    """Lightning calls hooks at a phase's start, so the phase's own work comes last."""
    leg = window.legs[name]
    in_hooks, lead = sum(hook.mean for hook in leg.hooks), lead_before(leg)
    parts = [Stretch(name, Cause("overhead_bound", it.name), it.mean, hook=it) for it in leg.hooks]
    parts.append(Stretch(name, _CAUSE_OF_LEG.get(name), max(leg.host - in_hooks, 0.0)))
    if (place := _find_sync(name, leg, parts)) is not None:
        yield Stretch(name, causes.SYNCS, drains=True, hook=parts[place].hook)
        parts[place] = parts[place]._replace(host=max(parts[place].host - lead, 0.0))

    # In the step, only hooks are known to keep the device waiting.
    blamed = parts if name in legs.HOST_ONLY else parts[:-1]
    idle = leg.exposed if name in legs.HOST_ONLY else min(leg.exposed, max(in_hooks - lead, 0.0))
    host = sum(part.host for part in blamed)
    parts[: len(blamed)] = [it._replace(idle=idle * it.host / host if host else 0) for it in blamed]
    launcher = _launcher_in(name, parts)
    parts[launcher] = parts[launcher]._replace(device=leg.device - idle)

    own = parts[-1]
    if name == legs.FORWARD and forward_drains(window):
        backward = window.legs[legs.BACKWARD]
        parts[-1] = own._replace(host=own.device * backward.host / backward.device)
        parts.append(Stretch(name, causes.SYNCS, drains=True))
    if name == legs.DATA and leg.min < min(limits.MOST_HANDOVER, limits.MAJORITY * own.idle):
        # The quickest fetch had its batch ready, and so shows what will be left of each.
        parts[-1] = own._replace(host=own.host - leg.min, idle=own.idle - leg.min)
        parts.append(Stretch(name, None, host=leg.min, idle=leg.min))
    yield from parts


def _find_sync(name: str, leg: Leg, parts: Sequence[Stretch]) -> int | None:
    """The part that waits for the device. Work would hardly end just as the lead runs out."""
    lead = lead_before(leg)
    if name == legs.DATA or lead < limits.LEAST_LEAD or leg.host < limits.OUTLASTED_PART * lead:
        return None
    slack = limits.SYNC_TOLERANCE * lead + limits.LEAST_LEAD
    for place, part in enumerate(parts[:-1]):
        if abs(part.host - lead) <= slack and part.host >= limits.MAJORITY * lead:
            return place
    if name in legs.HOST_ONLY:
        drains = leg.host <= lead + slack
    else:  # The host also waits for the phase's own kernels, so only a long lead is proof.
        has_collapsed = leg.lead <= limits.COLLAPSED_PART * lead and lead >= leg.device
        drains = has_collapsed and sum(hook.mean for hook in leg.hooks) <= lead + slack
    return max(range(len(parts)), key=lambda place: parts[place].host) if drains else None


def _launcher_in(name: str, parts: Sequence[Stretch]) -> int:
    """The part that has queued the phase's kernels. Around the step, Lightning queues none."""
    if name in (legs.BEFORE_STEP, legs.AFTER_STEP):
        for place, part in enumerate(parts):
            if part.hook and part.hook.kind in ("callback", "module"):
                return place
    return len(parts) - 1
