"""How one rank's host and device overlap, and what the iteration would gain without some cause.

The device starts a stretch when it has finished the one before, and cannot end it before the host
does. Replaying the stretches without a cause gives the iteration after the fix.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import legs
from lightning_cudatime.diagnosis.causes import Cause, is_among
from lightning_cudatime.diagnosis.evidence import Evidence
from lightning_cudatime.diagnosis.leads import builds_no_lead, is_quick_to_launch
from lightning_cudatime.diagnosis.stretches import Stretch, cut
from lightning_cudatime.diagnosis.syncs import forward_drains
from lightning_cudatime.summary import Window

_REPLAYS = 4  # The last is steady.


class Overlap:
    def __init__(self, window: Window, waits: Mapping[str, float], evidence: Evidence) -> None:
        """`waits` stands for the rank's own, which depend on the others."""
        self.window, self.evidence = window, evidence
        own = {name: leg.device for name, leg in window.legs.items() if name in legs.WAITS}
        self.stretches, as_seen = cut(window, waits, evidence), cut(window, own, evidence)
        self.idle = sum(stretch.idle for stretch in self.stretches)
        self._is_held_back = self._find_if_held_back()
        if self._is_held_back:
            self.stretches, as_seen = _without_launches(self.stretches), _without_launches(as_seen)
        self._period = _replay(self.stretches)
        spared = sum(seconds - waits.get(name, 0.0) for name, seconds in own.items())
        # The host's work that only the rank's longer waits have hidden
        self.uncovered = max(self._period + spared - _replay(as_seen), 0.0)

    def of(self, *causes: Cause) -> list[Stretch]:
        return [stretch for stretch in self.stretches if is_among(stretch.cause, causes)]

    def gain(self, fixed: Collection[Cause]) -> float:
        """A replay of means misses what varies, so it is kept between what was seen."""
        removed = self.of(*fixed)
        left = [stretch for stretch in self.stretches if not is_among(stretch.cause, fixed)]
        least = sum(stretch.idle for stretch in removed)
        most = self.idle + sum(stretch.device for stretch in removed)
        return min(max(self._period - _replay(left), least), most)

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
        busy = {
            name: sum(it.device for it in self.stretches if it.leg == name and not it.hook)
            for name in legs.TRAINING_STEP
        }
        step = sum(busy.values())
        slack = min(limits.CAUGHT_UP_PART * step, limits.FULL_QUEUE)
        caught_up = {name for name, leg in self.window.legs.items() if leg.lead <= slack}
        if not {legs.FORWARD, legs.BACKWARD} <= caught_up:
            return 0.0
        backward = busy[legs.BACKWARD]
        forward = min(busy[legs.FORWARD], limits.MOST_FORWARD_PER_BACKWARD * backward)
        return forward + backward + (busy[legs.OPTIMIZER] if legs.OPTIMIZER in caught_up else 0.0)

    def unclear_leg(self) -> str | None:
        """A step that builds no lead may sync, or keep the device waiting, if no reading tells."""
        known, evidence = self.window.legs, self.evidence
        for name in (legs.EVALUATION_STEP, legs.FORWARD):
            is_clear = evidence.starved(name) or forward_drains(self.window, evidence)
            if name in known and builds_no_lead(known[name]) and not is_clear:
                return name
        return None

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


def _without_launches(stretches: Sequence[Stretch]) -> list[Stretch]:
    """Behind a full queue, the host's time in launches is the device's, and its own unknown."""

    def launches(it: Stretch) -> bool:
        return it.device >= limits.LEAST_LEAD if it.hook else it.leg not in legs.HOST_ONLY

    return [it._replace(host=0.0) if launches(it) else it for it in stretches]


def _replay(stretches: Sequence[Stretch]) -> float:
    host = device = start = 0.0
    for _ in range(_REPLAYS):
        start = device
        for stretch in stretches:
            host = device if stretch.drains else host + stretch.host
            device = max(device + stretch.device, host)
    return device - start
