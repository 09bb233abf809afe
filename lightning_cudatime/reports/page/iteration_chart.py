"""The page's charts of single iterations, on both clocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from statistics import median

from lightning_cudatime.model.phases import SECONDS, logged_name
from lightning_cudatime.model.schema import MarkedIteration, Marks
from lightning_cudatime.reports.page.style import (
    COLOURS,
    REGION,
    Chart,
    chart,
    label,
    lying_bars,
    titled,
)
from lightning_cudatime.reports.passes import SIDES, Pass, in_lanes, passes
from lightning_cudatime.storage.rank_file import spans_of
from lightning_cudatime.words import duration

_MILLISECONDS = 1e3 * SECONDS
_MOST_PARTS = 16  # Of the iterations that are kept. Each part gives the page two.
_MOST_LANES = 6
_MOST_IN_KEY = 24


def marked_iterations(marks: Marks, *, has_device: bool) -> list[Chart]:
    """The first is typical of the latest iterations. A range picks from the others too."""
    kept = marks.iterations
    offset = kept[-1].index - (len(kept) - 1)
    shown = [_typical([it for place, it in enumerate(kept) if it.index - place == offset])]
    width = ceil(len(kept) / _MOST_PARTS)
    for part in (kept[first : first + width] for first in range(0, len(kept), width)):
        shown += [_typical(part), max(part, key=_length_of)]
    by_index = {it.index: it for it in shown}
    return [_both_clocks(marks, it, has_device=has_device) for it in by_index.values()]


def _length_of(iteration: MarkedIteration) -> int:
    return max(span.device_end for span in spans_of(iteration))


def _typical(iterations: Sequence[MarkedIteration]) -> MarkedIteration:
    """The one whose parts are nearest to their medians."""
    times: list[Counter[int]] = [Counter() for _ in iterations]
    for its_times, iteration in zip(times, iterations, strict=True):
        for span in spans_of(iteration):
            its_times[span.column] += span.device_end - span.device_start
    usual = {column: median(it[column] for it in times) for column in set().union(*times)}
    distances = [sum(abs(it[column] - usual[column]) for column in usual) for it in times]
    return iterations[distances.index(min(distances))]


def _both_clocks(marks: Marks, iteration: MarkedIteration, *, has_device: bool) -> Chart:
    rows: dict[str, list[Pass]] = {}
    lengths: dict[str, Counter[str]] = {}
    for side in SIDES[: 1 + has_device]:
        lead = iteration.lead * (side == "device")
        placed = list(passes(marks, iteration, side, lead))
        for it in placed:
            lengths.setdefault(it.name, Counter())[side] += it.end - it.start
        rows[side] = [it for it in placed if not it.is_region]
        for depth, lane in enumerate(in_lanes([it for it in placed if it.is_region])[:_MOST_LANES]):
            rows[f"{side} regions" + f" {depth + 1}" * (depth > 0)] = lane

    traces = [
        lying_bars(
            y=[row] * len(bars),
            base=[bar.start * _MILLISECONDS for bar in bars],
            x=[(bar.end - bar.start) * _MILLISECONDS for bar in bars],
            text=[f"{label(bar.name)}<br>{_length(bar.end - bar.start)}" for bar in bars],
            hovertext=list(map(_hover, bars)),
            marker={
                "color": [_colour(it.name) for it in bars],
                "line": {"color": "white", "width": 1},
            },
        )
        for row, bars in rows.items()
    ]
    figure = chart(
        traces,
        titled(f"ms since the host began step {iteration.step:,}"),
        {"autorange": "reversed"},
        list(_key(lengths))[:_MOST_IN_KEY],
        height=65 + 44 * len(rows),
        barmode="overlay",
        uniformtext={"minsize": 10, "mode": "hide"},
    )
    return figure | {"start": iteration.start * SECONDS, "length": _length_of(iteration) * SECONDS}


def _key(lengths: Mapping[str, Counter[str]]) -> Iterator[tuple[str, str]]:
    """It names the bars that are too thin for their text, too."""
    for name, sides in lengths.items():
        its = (_length(it) + f" on the {side}" * (len(sides) > 1) for side, it in sides.items())
        yield _colour(name), f"{name} {', '.join(its)}"


def _colour(name: str) -> str:
    return COLOURS.get(logged_name(name), REGION)


def _hover(bar: Pass) -> str:
    lengths = [(bar.name, bar.end - bar.start), *bar.calls.items()]
    return "<br>".join(f"{label(name)}: {_length(it)}" for name, it in lengths)


def _length(nanoseconds: int) -> str:
    return duration(nanoseconds * SECONDS)
