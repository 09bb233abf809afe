"""What has held one rank up, and when: its start-up, warm-up, stalls, pauses and a hang."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import nlargest
from itertools import accumulate, pairwise
from typing import NamedTuple

from lightning_cudatime.model.phases import ITERATION, SECONDS, WAITS, logged_name
from lightning_cudatime.model.schema import HostCost, TimedStall
from lightning_cudatime.storage.rank_file import Block, RankFile
from lightning_cudatime.storage.saved_run import SavedRun
from lightning_cudatime.words import counted, duration

_LEAST_PAUSE, _PAUSE_ITERATIONS = 0.25, 2  # In seconds, and in iterations
_MOST_PAUSES = 100
_ALIKE = 0.5  # A cause is at least this part of its effect.


class Event(NamedTuple):
    kind: str
    start: float  # In seconds, as is the next
    length: float
    lines: list[str]


class Events:
    def __init__(self, run: SavedRun, stage: str) -> None:
        self._summary, self._stage = run.summary, stage
        self._own_stalls: dict[int, list[tuple[int, TimedStall]]] = defaultdict(list)  # By step
        for file in run.ranks:
            for stall in file.snapshot.stalls.get(stage, ()):
                if stall.leg not in WAITS:
                    self._own_stalls[stall.step].append((file.rank, stall))

    def of(self, file: RankFile, blocks: Mapping[str, Sequence[Block]]) -> Iterator[Event]:
        snapshot, own = file.snapshot, blocks[self._stage]
        if startup := (snapshot.startup or 0) * SECONDS:
            yield Event("start-up", 0, startup, [f"start-up: {duration(startup)}"])
        unsteady = snapshot.stages[self._stage].unsteady
        if count := unsteady.warm_up_iterations:
            seconds = unsteady.warm_up_sum * SECONDS
            line = f"warm-up: {counted(count, 'iteration')} in {duration(seconds)}"
            yield Event("warm-up", own[0].start * SECONDS, seconds, [line])
        for stall in snapshot.stalls.get(self._stage, ()):
            seconds = stall.excess * SECONDS
            line = f"stall at step {stall.step:,}: {duration(seconds)} longer"
            yield Event("stall", stall.start * SECONDS, seconds, [line, *self._cause(file, stall)])
        if (
            (tracing := snapshot.tracing)
            and not tracing.problem
            and (order := tracing.order).stage == self._stage
            and (traced := [it for it in own if order.first <= it.step < order.end])
        ):
            seconds = sum(it.sums.get(ITERATION, 0) for it in traced) * SECONDS
            yield Event("trace", traced[0].start * SECONDS, seconds, ["slowed by a kernel trace"])
        others = sorted(
            (it for stage, its in blocks.items() if stage != self._stage for it in its),
            key=lambda it: it.start,
        )
        pauses = _pauses(own, others, snapshot.outside)
        yield from nlargest(_MOST_PAUSES, pauses, key=lambda pause: pause.length)
        for finding in self._summary.findings:
            if finding.kind == "hang":
                line = f"hang: no progress for {duration(finding.cost)}"
                where = finding.evidence.get("function")
                who = "every rank" if finding.rank is None else f"rank {finding.rank}"
                lines = [line, f"{who} stopped{f' in {where}' if where else ''}"]
                yield Event("hang", snapshot.since * SECONDS, finding.cost, lines)

    def _cause(self, file: RankFile, stall: TimedStall) -> list[str]:
        """What one rank does after its step, the others wait for in the next."""
        if stall.leg not in WAITS:
            return [f"in {stall.name or logged_name(stall.leg)}"]
        late = (
            (rank, its)
            for step in (stall.step, stall.step - 1)
            for rank, its in self._own_stalls.get(step, ())
            if rank != file.rank and its.excess >= _ALIKE * stall.excess
        )
        if not (found := min(late, key=lambda it: abs(it[1].excess - stall.excess), default=None)):
            return [f"waiting for other ranks, in {stall.leg}"]
        rank, its = found
        return [f"waiting for rank {rank},", f"which was in {its.name or logged_name(its.leg)}"]


def _pauses(
    own: Sequence[Block], others: Sequence[Block], costs: Sequence[HostCost]
) -> Iterator[Event]:
    """Between a stage's iterations, without those of other stages."""
    starts = [it.start for it in others]
    until = [0, *accumulate(it.sums.get(ITERATION, 0) for it in others)]
    for block, following in pairwise(own):
        length = block.sums.get(ITERATION, 0)
        first, last = (bisect_left(starts, it.start) for it in (block, following))
        seconds = (following.start - block.start - length - until[last] + until[first]) * SECONDS
        if seconds < max(_LEAST_PAUSE, _PAUSE_ITERATIONS * length * SECONDS / block.iterations):
            continue
        when = "before" if block.iterations == 1 else "in all, in the steps before"
        lines = [f"pause of {duration(seconds)} {when} step {following.step:,}"]
        # Of calls outside the iterations, only each one's longest is known, and not when it was.
        fitting = (it for it in costs if it.during != "startup" and it.max >= _ALIKE * seconds)
        if cost := min(fitting, key=lambda it: abs(it.max - seconds), default=None):
            what = f"starting the {cost.name} loader" if cost.kind == "loader_start" else cost.name
            lines.append(f"most likely in {what}")
        yield Event("pause", following.start * SECONDS - seconds, seconds, lines)
