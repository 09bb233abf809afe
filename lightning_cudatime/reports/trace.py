"""The kept marks as Chrome trace JSON, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from itertools import count
from typing import IO, Any

from lightning_cudatime.model.schema import MarkedIteration, Marks
from lightning_cudatime.reports.passes import SIDES, Pass, Side, in_lanes, passes
from lightning_cudatime.storage.rank_file import RankFile
from lightning_cudatime.words import duration

Event = dict[str, Any]


def write_trace(ranks: Iterable[RankFile], origin: int, file: IO[str]) -> int:
    """Holds one rank in memory at a time, and returns the number of iterations.

    Viewers parse times as doubles, so they count from `origin` and not from 1970.
    """
    iterations, separator = 0, ""
    file.write('{"displayTimeUnit":"ms","traceEvents":[')
    for rank in ranks:
        kept = [(marks, it) for marks in rank.marks().values() for it in marks.iterations]
        kept.sort(key=lambda pair: pair[1].start)
        events = list(_Process(rank, origin).events(kept))
        file.write(separator + json.dumps(events, separators=(",", ":"))[1:-1])
        iterations, separator = iterations + len(kept), ",\n"
    file.write("]}\n")
    return iterations


class _Process:
    """One rank, whose tracks are threads."""

    def __init__(self, rank: RankFile, origin: int) -> None:
        self._rank = rank
        self._offset = rank.header.began - origin
        self._track_ids = count(1)
        self._id = rank.rank

    def events(self, kept: list[tuple[Marks, MarkedIteration]]) -> Iterator[Event]:
        own = self._rank.snapshot
        for side in SIDES:
            track = next(self._track_ids)
            is_stand_in = side == "device" and own.clock == "host"
            yield from self._describe("thread", track, side + " (host clock)" * is_stand_in, track)
            yield from self._side(side, track, kept)
        name = f"rank {own.rank} ({own.host}, {own.device})"
        yield from self._describe("process", 0, name, own.rank)

    def _side(
        self, side: Side, track: int, kept: list[tuple[Marks, MarkedIteration]]
    ) -> Iterator[Event]:
        regions: list[Pass] = []
        end = 0
        for marks, iteration in kept:
            # The lead is known to some microseconds, and a viewer drops slices that overlap.
            start = max(self._offset + iteration.start + iteration.lead * (side == "device"), end)
            placed = list(passes(marks, iteration, side, start))
            end = max(it.end for it in placed if not it.is_region)
            seen = [it for it in placed if it.end > it.start]  # Viewers stack those of no length.
            regions += (it for it in seen if it.is_region)
            whole = self._slice(track, Pass(f"{marks.stage} iteration", start, end, False, {}))
            yield whole | {"args": {"step": iteration.step, "iteration": iteration.index}}
            yield from (self._slice(track, it) for it in seen if not it.is_region)
        for lane in in_lanes(regions):
            track = next(self._track_ids)
            yield from self._describe("thread", track, f"regions on the {side}", track)
            yield from (self._slice(track, region) for region in lane)

    def _slice(self, track: int, it: Pass) -> Event:
        event: Event = {"ph": "X", "pid": self._id, "tid": track, "name": it.name}
        event["ts"], event["dur"] = it.start / 1e3, (it.end - it.start) / 1e3
        if it.calls:
            event["args"] = {name: duration(ns / 1e9) for name, ns in it.calls.items()}
        return event

    def _describe(self, what: str, track: int, name: str, order: int) -> Iterator[Event]:
        event = {"ph": "M", "pid": self._id, "tid": track}
        yield event | {"name": f"{what}_name", "args": {"name": name}}
        yield event | {"name": f"{what}_sort_index", "args": {"sort_index": order}}
