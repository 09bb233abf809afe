"""An iteration's marks as bars on tracks, for the timeline and for the page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from lightning_cudatime.model.phases import REGION_PREFIX
from lightning_cudatime.model.schema import MarkedIteration, Marks
from lightning_cudatime.storage.rank_file import spans_of

Side = Literal["host", "device"]
SIDES: tuple[Side, ...] = ("host", "device")


class Pass(NamedTuple):
    """Through a phase or a region. Times are in nanoseconds."""

    name: str
    start: int
    end: int
    is_region: bool
    calls: dict[str, int]  # The host's time in callbacks and hooks, on a phase's last pass


def passes(marks: Marks, iteration: MarkedIteration, side: Side, origin: int) -> Iterator[Pass]:
    """`origin` is when that side starts the iteration."""
    calls: dict[int, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for callee, column, length in iteration.calls if side == "host" else ():
        calls[column][marks.payers[callee]] += length
    spans = spans_of(iteration)
    last = {span.column: span for span in spans}
    for span in spans:
        name = marks.columns[span.column]
        start, end = span[1:3] if side == "host" else span[3:5]
        its_calls = calls.get(span.column, {}) if span is last[span.column] else {}
        is_region = name.startswith(REGION_PREFIX)
        yield Pass(name, origin + start, origin + max(start, end), is_region, its_calls)


def in_lanes(regions: list[Pass]) -> list[list[Pass]]:
    """No two in a lane overlap. One that lies inside another comes in a later lane."""
    lanes: list[list[Pass]] = []
    for region in sorted(regions, key=lambda it: (it.start, -it.end)):
        lane = next((lane for lane in lanes if lane[-1].end <= region.start), None)
        if lane is None:
            lanes.append(lane := [])
        lane.append(region)
    return lanes
