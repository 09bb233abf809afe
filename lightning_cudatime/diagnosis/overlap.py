"""How one rank's host and device overlap, and what the iteration would gain without some cause.

The device starts a stretch when it has finished the one before, and cannot end it before the host
does. Replaying the stretches without a cause gives the iteration after the fix.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import legs
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.diagnosis.stretches import (
    Stretch,
    builds_no_lead,
    cut,
    forward_drains,
    is_quick_to_launch,
)
from lightning_cudatime.summary import Window

_REPLAYS = 4  # The last is steady.


class Overlap:
    def __init__(self, window: Window, waits: Mapping[str, float]) -> None:
        """`waits` stands for the rank's own, which depend on the others."""
        self.window = window
        self.stretches = cut(window, waits)
        own = {name: leg.device for name, leg in window.legs.items() if name in legs.WAITS}
        spared = sum(seconds - waits.get(name, 0.0) for name, seconds in own.items())
        # The host's work that only the rank's longer waits have hidden
        self.uncovered = max(_replay(self.stretches) + spared - _replay(cut(window, own)), 0.0)
        self.idle = sum(stretch.idle for stretch in self.stretches)
        self._is_held_back = self._find_if_held_back()
        if self._is_held_back:  # Then its time in launches is the device's, and its own unknown.
            self.stretches = [
                it._replace(host=0.0) if it.device and it.leg not in legs.HOST_ONLY else it
                for it in self.stretches
            ]
        self._period = _replay(self.stretches)

    def of(self, cause: Cause) -> list[Stretch]:
        return [stretch for stretch in self.stretches if stretch.cause == cause]

    def gain(self, fixed: Collection[Cause]) -> float:
        """A replay of means misses what varies, so it is kept between what was seen."""
        removed = [stretch for stretch in self.stretches if stretch.cause in fixed]
        replayed = self._period - _replay([it for it in self.stretches if it.cause not in fixed])
        least = sum(stretch.idle for stretch in removed)
        most = self.idle + sum(stretch.device for stretch in removed)
        return min(max(replayed, least), most)

    def fetch_headroom(self) -> float:
        """How much longer each fetch could take before the device waits for it."""
        if not (fetch := self.window.legs.get(legs.DATA)):
            return 0.0
        delay = self._period
        place = next(i for i, stretch in enumerate(self.stretches) if stretch.leg == legs.DATA)
        delayed = [
            *self.stretches[:place],
            Stretch(legs.DATA, None, delay),
            *self.stretches[place:],
        ]
        headroom = self._period + delay - _replay(delayed)
        return max(min(headroom, fetch.lead) if self._is_held_back else headroom, 0.0)

    def launch_time(self) -> float:
        """The step's time, if the device is at the host's heels all through it. Otherwise 0."""
        busy = {it.leg: it.device for it in self.stretches if it.cause is None}
        step = sum(busy.get(name, 0.0) for name in legs.TRAINING_STEP)
        slack = min(limits.CAUGHT_UP_PART * step, limits.FULL_QUEUE)
        caught_up = {name for name, leg in self.window.legs.items() if leg.lead <= slack}
        if not {legs.FORWARD, legs.BACKWARD} <= caught_up:
            return 0.0
        backward = busy[legs.BACKWARD]
        forward = min(busy[legs.FORWARD], limits.MOST_FORWARD_PER_BACKWARD * backward)
        return forward + backward + (busy[legs.OPTIMIZER] if legs.OPTIMIZER in caught_up else 0.0)

    def unclear_leg(self) -> str | None:
        """A step that builds no lead may sync, or keep the device waiting. Marks cannot tell."""
        known = self.window.legs
        if legs.EVALUATION_STEP in known and builds_no_lead(known[legs.EVALUATION_STEP]):
            return legs.EVALUATION_STEP
        is_without_lead = legs.FORWARD in known and builds_no_lead(known[legs.FORWARD])
        return legs.FORWARD if is_without_lead and not forward_drains(self.window) else None

    def is_predictable(self) -> bool:
        """Only a lead from backward could hide anything under one reading and not the other."""
        backward = self.window.legs.get(legs.BACKWARD)
        return not (self.unclear_leg() and backward and is_quick_to_launch(backward))

    def _find_if_held_back(self) -> bool:
        all_legs = self.window.legs.values()
        host, device = sum(it.host for it in all_legs), sum(it.device for it in all_legs)
        return (
            host >= limits.HELD_BACK_PART * device
            and self.idle <= (1 - limits.HELD_BACK_PART) * device
            and all(leg.lead >= limits.LEAST_LEAD * leg.frequency for leg in all_legs)
            and not any(stretch.drains for stretch in self.stretches)
        )


def _replay(stretches: Sequence[Stretch]) -> float:
    host = device = start = 0.0
    for _ in range(_REPLAYS):
        start = device
        for stretch in stretches:
            host = device if stretch.drains else host + stretch.host
            device = max(device + stretch.device, host)
    return device - start
