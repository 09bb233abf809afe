"""One rank's usual iteration, with its work told from its waits for other ranks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from math import sqrt
from typing import Final

from lightning_cudatime.model import phases
from lightning_cudatime.model.phases import IN_ORDER, STEP_SYNC, WAITS, WORK
from lightning_cudatime.model.schema import CoreUse, PhaseTimes, RankRow, Window

# The usual rank is at this quantile. Most may be slow, and among many the fastest is only lucky.
USUAL_QUANTILE: Final = 0.25
# A difference in means must be this many standard errors. So many iterations in a row count as one
# sample, since a scheduler's favour and a run of long batches last a while.
_STANDARD_ERRORS: Final = 4.0
_ITERATIONS_PER_SAMPLE: Final = 10
# DDP copies each gradient or buffer back in one launch, where its pass had three or more for it.
_MOST_COPYING_PER_PASS: Final = 0.35

_NO_TIME = PhaseTimes(1, 0, 0, 0, 0, 0, 0, 0, [])


class Rank:
    def __init__(self, row: RankRow, window: Window, *, waits_in_kernels: bool = False) -> None:
        """`waits_in_kernels` is NCCL's way: the device waits for others, and the host goes on."""
        self.row, self.window, self.waits_in_kernels = row, window, waits_in_kernels
        self.phases = dict(window.legs)
        if waits_in_kernels:
            self._move_copying_to_its_pass()
        self._move_waits_out_of_hooks()
        self.stalls = [
            replace(it, leg=STEP_SYNC, kind=None, name=None) if it.kind == "wait" else it
            for it in window.stalls
        ]
        self.total = sum(times.device for times in self.phases.values())
        self.waits = self.time_in(WAITS)
        self.work = self.total - self.waits
        self.starved = (window.core_wait or 0) * self.total  # Its wait for a free core
        wait, use = window.core_wait, window.core_use
        self.core_use = None if wait is None or use is None else CoreUse(wait, use)

    def time_in(self, names: Iterable[str]) -> float:
        return sum(self.phases[name].device for name in names if name in self.phases)

    def least_time_in(self, names: Iterable[str]) -> float:
        known = (self.phases[name] for name in names if name in self.phases)
        return sum(times.min * times.frequency for times in known)

    def between_waits(self) -> list[list[str]]:
        """Its work from each wait to the next. Ranks start each group level with one another."""
        groups: list[list[str]] = [[]]
        for name in IN_ORDER:
            if name not in WAITS:
                groups[-1].append(name)
            elif name in self.phases:
                groups.append([])
        *others, last = groups  # The last runs on into the next iteration.
        return [last + others[0], *others[1:]] if others else groups

    def stalled(self, names: Collection[str] = IN_ORDER) -> float:
        """What stalls in those phases add to the mean iteration."""
        own = (it for it in self.stalls if it.leg in names and not it.opens_epochs)
        return sum(it.excess for it in own) / self.window.iterations

    def starved_beside(self, other: Rank) -> float:
        """How much longer it waits for a core. On a busy machine that falls on a rank by chance."""
        return max(self.starved - other.starved, 0.0)

    def variances(self, names: Collection[str] = WORK) -> dict[str, float]:
        known = self.phases.items()
        return {name: it.frequency * it.deviation**2 for name, it in known if name in names}

    def noise(self, names: Collection[str] = WORK) -> float:
        """How far its mean in those phases could be off by chance."""
        samples = max(self.window.iterations / _ITERATIONS_PER_SAMPLE, 1)
        return _STANDARD_ERRORS * sqrt(sum(self.variances(names).values()) / samples)

    def _move_copying_to_its_pass(self) -> None:
        """The host copies into and out of DDP's buckets, which is launching and no wait."""
        passes = {phases.BUFFER_SYNC: phases.FORWARD, phases.GRADIENT_SYNC: phases.BACKWARD}
        for wait, work in passes.items():
            if wait in self.phases and work in self.phases:
                most = _MOST_COPYING_PER_PASS * self.phases[work].host
                self._move(min(self.phases[wait].exposed, most), wait, work)

    def _move_waits_out_of_hooks(self) -> None:
        for name, times in list(self.phases.items()):
            hook = next((hook for hook in times.hooks if hook.kind == "wait"), None)
            if hook and name not in WAITS:
                self.phases[name] = replace(
                    times, hooks=[it for it in times.hooks if it is not hook]
                )
                # The rest of the hook's time was a wait for the device.
                self._move(min(hook.mean, times.exposed), name, STEP_SYNC)

    def _move(self, seconds: float, source: str, target: str) -> None:
        for name, by in ((source, -seconds), (target, seconds)):
            it = self.phases.get(name, _NO_TIME)
            self.phases[name] = replace(
                it, device=it.device + by, host=it.host + by, exposed=it.exposed + by
            )


def usual_rank(ranks: Sequence[Rank], names: Collection[str] = WORK) -> Rank:
    ascending = sorted(ranks, key=lambda rank: rank.time_in(names))
    return ascending[int((len(ranks) - 1) * USUAL_QUANTILE)]
