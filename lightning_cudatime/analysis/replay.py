"""How one rank's host and device overlap, and what the iteration would gain without some cause.

The device starts a segment when it has finished the one before, and cannot end it before the host
does. Replaying the segments without a cause gives the iteration after the fix.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from lightning_cudatime.analysis.causes import Cause, Segment
from lightning_cudatime.analysis.gpu_time import Evidence
from lightning_cudatime.analysis.leads import LEAST_LEAD, builds_no_lead
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.segments import cut
from lightning_cudatime.model.phases import COMPUTE, DATA, FORWARD, HOST_ONLY, WAITS

_REPLAYS = 4  # The last is steady.
# A host that is ahead and yet takes this part of the GPU's time is held back by the full queue.
_HELD_BACK_PART = 0.95


def _replay(segments: Sequence[Segment]) -> float:
    host = device = start = 0.0
    for _ in range(_REPLAYS):
        start = device
        for segment in segments:
            host = device if segment.drains else host + segment.host
            device = max(device + segment.device, host)
    return device - start


class Replay:
    def __init__(self, rank: Rank, waits: Mapping[str, float], evidence: Evidence) -> None:
        """`waits` stands for the rank's own, which depend on the others."""
        self.rank, self.evidence = rank, evidence
        own = {name: times.device for name, times in rank.phases.items() if name in WAITS}
        self.segments = cut(rank, waits, evidence)
        as_seen = cut(rank, own, evidence) if own else self.segments
        self.idle = sum(segment.idle for segment in self.segments)
        self._is_held_back = self._find_if_held_back()
        if self._is_held_back:
            self.segments, as_seen = _without_launches(self.segments), _without_launches(as_seen)
        self._period = _replay(self.segments)
        spared = sum(seconds - waits.get(name, 0.0) for name, seconds in own.items())
        # The host's work that only the rank's longer waits have hidden
        self.uncovered = max(self._period + spared - _replay(as_seen), 0.0)

    def of(self, *causes: Cause) -> list[Segment]:
        return [segment for segment in self.segments if segment.is_among(causes)]

    def gain(self, fixed: Collection[Cause]) -> float:
        """A replay of means misses what varies, so it is kept between what was seen."""
        if not (removed := self.of(*fixed)):
            return 0.0
        left = [segment for segment in self.segments if not segment.is_among(fixed)]
        least = sum(segment.idle for segment in removed)
        most = self.idle + sum(segment.device for segment in removed)
        return min(max(self._period - _replay(left), least), most)

    def fetch_headroom(self) -> float:
        """How much longer each fetch could take before the device waits for it."""
        if not (fetch := self.rank.phases.get(DATA)):
            return 0.0
        delay, segments = self._period, self.segments
        place = next(i for i, segment in enumerate(segments) if segment.phase == DATA)
        delayed = [*segments[:place], Segment(DATA, None, delay), *segments[place:]]
        headroom = self._period + delay - _replay(delayed)
        return max(min(headroom, fetch.lead) if self._is_held_back else headroom, 0.0)

    def unclear_phase(self) -> str | None:
        """A step that builds no lead may sync, or keep the device waiting, if no reading tells."""
        for name in (COMPUTE, FORWARD):
            times = self.rank.phases.get(name)
            if times and builds_no_lead(times) and not self.evidence.starved(name):
                return name
        return None

    def _find_if_held_back(self) -> bool:
        all_times, device = self.rank.phases.values(), self.rank.total
        return (
            sum(times.host for times in all_times) >= _HELD_BACK_PART * device
            and self.idle <= (1 - _HELD_BACK_PART) * device
            and all(times.lead >= LEAST_LEAD * times.frequency for times in all_times)
            and not any(segment.drains for segment in self.segments)
        )


def _without_launches(segments: Sequence[Segment]) -> list[Segment]:
    """Behind a full queue, the host's time in launches is the device's, and its own unknown."""

    def launches(it: Segment) -> bool:
        return it.device >= LEAST_LEAD if it.hook else it.phase not in HOST_ONLY

    return [it._replace(host=0.0) if launches(it) else it for it in segments]
