"""What a leg's marks say of the host's lead."""

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import legs
from lightning_cudatime.summary import Leg


def lead_before(leg: Leg) -> float:
    return max(leg.lead - leg.device + leg.host, 0.0)


def own_time(leg: Leg) -> float:
    """The host's, outside the hooks."""
    return max(leg.host - sum(hook.mean for hook in leg.hooks), 0.0)


def builds_no_lead(leg: Leg) -> bool:
    return leg.lead <= min(limits.CAUGHT_UP_PART * leg.device, limits.FULL_QUEUE)


def is_quick_to_launch(leg: Leg) -> bool:
    return leg.lead >= limits.LEAST_LEAD and leg.host <= limits.QUICK_LAUNCH_PART * leg.device


def outlasts_lead(leg: Leg) -> bool:
    """Whether the host stays until the device has caught up, or has only small kernels left."""
    lead = lead_before(leg)
    has_stayed = leg.host >= limits.OUTLASTED_PART * lead - limits.FULL_QUEUE
    return has_stayed and leg.lead <= max(limits.COLLAPSED_PART * lead, limits.FULL_QUEUE)


def always_stays(leg: Leg) -> bool:
    """Until the lead has run out, as in a sync. Work of that mean length often ends sooner."""
    return leg.host - leg.exposed >= limits.ALWAYS_OUTLASTED_PART * lead_before(leg)


def seen_idle(name: str, leg: Leg) -> float:
    """How long the device has waited for work that queues nothing. In the step, that is hooks."""
    if name in legs.HOST_ONLY:
        return leg.exposed
    in_hooks = sum(hook.mean for hook in leg.hooks)
    return min(leg.exposed, max(in_hooks - lead_before(leg), 0.0))
