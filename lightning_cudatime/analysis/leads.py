"""What a phase's marks say of the lead, which is the host's head start on the device."""

from typing import Final

from lightning_cudatime.model.phases import HOST_ONLY
from lightning_cudatime.model.schema import PhaseTimes

# Seconds. Below this there is no lead to lose.
LEAST_LEAD: Final = 1e-3
# A sync cannot end before the lead has run out, to the precision of the lead.
OUTLASTED_PART: Final = 0.98
# The lead has collapsed if at most this part is left: kernels may be queued after the wait.
COLLAPSED_PART: Final = 0.25
# The GPU has caught up with the host if the lead is under this part of the work, and shorter than
# a full launch queue of the smallest kernels: about 1,000 at 2 us.
CAUGHT_UP_PART: Final = 0.1
FULL_QUEUE: Final = 2e-3
# Backward launches like forward, and hardly ever synchronises. If the host is through it in this
# part of the GPU's time, forward should have built a lead as well.
_QUICK_LAUNCH_PART: Final = 0.5
# A sync lasts as long as the lead was, give or take this part and LEAST_LEAD.
_SYNC_TOLERANCE: Final = 0.05


def lead_before(times: PhaseTimes) -> float:
    return max(times.lead - times.device + times.host, 0.0)


def tolerance(times: PhaseTimes) -> float:
    return _SYNC_TOLERANCE * lead_before(times) + LEAST_LEAD


def own_time(times: PhaseTimes) -> float:
    """The host's, outside the hooks."""
    return max(times.host - sum(hook.mean for hook in times.hooks), 0.0)


def builds_no_lead(times: PhaseTimes) -> bool:
    return times.lead <= min(CAUGHT_UP_PART * times.device, FULL_QUEUE)


def is_quick_to_launch(times: PhaseTimes) -> bool:
    return times.lead >= LEAST_LEAD and times.host <= _QUICK_LAUNCH_PART * times.device


def outlasts_lead(times: PhaseTimes) -> bool:
    """Whether the host stays until the device has caught up, or has only small kernels left."""
    lead = lead_before(times)
    has_stayed = times.host >= OUTLASTED_PART * lead - FULL_QUEUE
    return has_stayed and times.lead <= max(COLLAPSED_PART * lead, FULL_QUEUE)


def seen_idle(phase: str, times: PhaseTimes) -> float:
    """How long the device has waited for work that queues nothing. In the step, that is hooks."""
    if phase in HOST_ONLY:
        return times.exposed
    in_hooks = sum(hook.mean for hook in times.hooks)
    return min(times.exposed, max(in_hooks - lead_before(times), 0.0))
