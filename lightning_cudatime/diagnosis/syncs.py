"""Tells a host that waits for the GPU from one that works, although both use up its lead."""

from __future__ import annotations

from typing import NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import causes, legs
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.diagnosis.evidence import Evidence
from lightning_cudatime.diagnosis.leads import (
    always_stays,
    builds_no_lead,
    is_quick_to_launch,
    lead_before,
    outlasts_lead,
    own_time,
)
from lightning_cudatime.summary import USERS_CODE, Hook, Leg, Window

_SELF_LOG = Hook("logger", "self.log", 0.0)


class Drain(NamedTuple):
    """Where the host is held until the GPU has caught up.

    A leg's parts are its hooks, and last its own work. The lists have their places.
    """

    cause: Cause
    hook: Hook | None
    waiting: list[int]  # The longest first
    earlier: list[int]  # Those that are known to come before the wait


def find_drain(name: str, leg: Leg, evidence: Evidence) -> Drain | None:
    own, hooks = len(leg.hooks), list(enumerate(leg.hooks))
    has_stayed = name != legs.DATA and leg.host >= limits.OUTLASTED_PART * lead_before(leg)
    if has_stayed and name == legs.AFTER_STEP and evidence.step.bar_keys:
        readers = [place for place, hook in hooks if reads_bar_values(hook)]
        callbacks = [place for place, hook in hooks if hook.kind == "callback"]
        hook = leg.hooks[readers[0]] if readers else _SELF_LOG
        return Drain(causes.SYNCS, hook, readers, callbacks)

    place = _place_by_timing(name, leg) if has_stayed and always_stays(leg) else None
    if place is not None and place != own:
        hook = leg.hooks[place]
        is_queue = _leaves_a_full_queue(name, leg, hook)
        return Drain(
            Cause("launch_bound", hook.name) if is_queue else causes.SYNCS, hook, [place], []
        )
    if name == legs.OPTIMIZER and updates_one_by_one(leg, evidence):
        return Drain(causes.UPDATE, None, [own], [])
    if name == legs.OPTIMIZER and has_stayed and evidence.step.scaler_syncs:
        return Drain(causes.SYNCS, None, [own], [])
    # Else the host went on for long after the device had caught up, which is no wait.
    is_wait = place == own and evidence.starved(name) <= _slack(leg)
    return Drain(causes.SYNCS, None, [own], []) if is_wait else None


def reads_bar_values(hook: Hook) -> bool:
    """The bar does when it refreshes, and Lightning itself in each step, with a bar or without."""
    return hook.kind == "progress_bar" or hook.name == _SELF_LOG.name


def updates_one_by_one(optimizer: Leg, evidence: Evidence) -> bool:
    """Its small kernels then fill the launch queue, which holds the host as a sync would."""
    step = evidence.step
    if step.optimizer_is_batched or own_time(optimizer) < limits.MAJORITY * optimizer.host:
        return False
    if step.scaler_syncs:  # Without its sync the queue would hold the host, so one cure has both.
        return step.optimizer_is_batched is False
    has_no_other_cause = step.scaler_syncs is False and lead_before(optimizer) >= limits.LEAST_LEAD
    return outlasts_lead(optimizer) and (
        has_no_other_cause or evidence.starved(legs.OPTIMIZER) > _slack(optimizer)
    )


def forward_drains(window: Window, evidence: Evidence) -> bool:
    """Whether it builds no lead although the GPU works all through it, and backward builds one."""
    forward, backward = window.legs.get(legs.FORWARD), window.legs.get(legs.BACKWARD)
    if not (forward and backward and evidence.gpu):
        return False
    gaps = limits.USUAL_GAPS * sum(leg.device for leg in window.legs.values())
    return (
        builds_no_lead(forward)
        and is_quick_to_launch(backward)
        and evidence.starved(legs.FORWARD) <= gaps
        and evidence.gpu.noise + evidence.gpu.in_stalls <= limits.MOST_NOISE_PART * forward.device
    )


def _leaves_a_full_queue(name: str, leg: Leg, hook: Hook) -> bool:
    """Whether about a queue of small kernels is left, which nothing else could have launched."""
    users = (it for it in leg.hooks if it.kind in USERS_CODE)
    is_alone = [it for it in users if it.mean >= limits.LEAST_LAUNCHING] == [hook]
    is_a_queue = limits.LEAST_LEAD <= leg.lead <= min(leg.device, limits.LONGEST_FULL_QUEUE)
    return name in legs.HOST_ONLY and is_alone and is_a_queue


def _slack(leg: Leg) -> float:
    return limits.SYNC_TOLERANCE * lead_before(leg) + limits.LEAST_LEAD


def _place_by_timing(name: str, leg: Leg) -> int | None:
    """Work would hardly end just as the lead runs out."""
    lead, slack = lead_before(leg), _slack(leg)
    if lead < limits.LEAST_LEAD:
        return None
    hosts = [*(hook.mean for hook in leg.hooks), own_time(leg)]
    for place, host in enumerate(hosts[:-1]):
        if abs(host - lead) <= slack and host >= limits.MAJORITY * lead:
            return place
    if name in legs.HOST_ONLY:
        drains = leg.host <= lead + slack
    elif name == legs.FORWARD:
        drains = leg.host <= lead + slack and leg.lead <= limits.COLLAPSED_PART * lead
    else:  # The host also waits for the phase's own kernels, so only a long lead is proof.
        has_collapsed = leg.lead <= limits.COLLAPSED_PART * lead and lead >= leg.device
        drains = has_collapsed and sum(hosts[:-1]) <= lead + slack
    return max(range(len(hosts)), key=hosts.__getitem__) if drains else None
