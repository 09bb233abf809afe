"""The page's charts of one rank: its phases over time, and one of its iterations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from lightning_cudatime.model.phases import ITERATION, SECONDS, logged_name
from lightning_cudatime.model.schema import MarkedIteration, Marks, TimedStall
from lightning_cudatime.reports.passes import SIDES, Pass, in_lanes, passes
from lightning_cudatime.reports.style import (
    ALERT,
    COLOURS,
    REGION,
    Chart,
    Trace,
    chart,
    label,
    lying_bars,
    parts_of,
    titled,
)
from lightning_cudatime.storage.rank_file import Block, spans_of
from lightning_cudatime.words import duration

_MILLISECONDS = 1e3 * SECONDS
# The axis ends a little above this quantile, or one compilation would flatten all else.
_SHOWN_QUANTILE, _HEADROOM = 0.95, 1.35
_MOST_LANES = 6
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))


def phases_over_time(blocks: Sequence[Block], stalls: Sequence[TimedStall]) -> Chart:
    """Each block is as wide as it lasted, so the time between loops and epochs is a gap."""
    last = _seconds(blocks[-1].start)
    unit, seconds = next(it for it in _UNITS if last > 5 * it[1] or it is _UNITS[-1])
    scale = SECONDS / seconds
    points = list(_points(blocks))
    times = [round(start * scale, 6) for start, _, _ in points]
    traces: list[Trace] = [
        {
            "name": phase,
            "x": times,
            "y": [round(means.get(phase, 0) * _MILLISECONDS, 4) for _, _, means in points],
            "stackgroup": "phases",
            "mode": "lines",
            "line": {"shape": "hv", "width": 0, "color": colour},
            "fillcolor": colour,
            "hovertemplate": "%{y:.2f} ms",
        }
        for phase, colour in COLOURS.items()
        if any(phase in means for _, _, means in points)
    ]
    steps = {"customdata": [step for _, step, _ in points], "hovertemplate": "%{customdata}"}
    unseen = {"x": times, "y": [0] * len(times), "mode": "none", "showlegend": False}
    traces.append({"name": "step", **steps, **unseen})

    lengths = sorted(block.sums.get(ITERATION, 0) / block.iterations for block in blocks)
    top = _HEADROOM * lengths[int(_SHOWN_QUANTILE * (len(lengths) - 1))] * _MILLISECONDS
    if stalls:
        traces.append(_stall_markers(stalls, scale, 0.96 * top))
    x = titled(f"{unit} since the run began", range=[times[0], times[-1]])
    y = titled("ms an iteration", range=[0, top])
    return chart(traces, x, y, height=290, hovermode="x unified")


def _points(blocks: Sequence[Block]) -> Iterator[tuple[int, int, dict[str, float]]]:
    """When the means change, the step there, and the means from then on."""
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        means = {name: total / block.iterations for name, total in parts_of(block.sums).items()}
        yield block.start, block.step, means
        length = block.sums.get(ITERATION, 0)
        if not following or following.start - block.start > 2 * length:
            yield block.start + length, block.step, {}


def _stall_markers(stalls: Sequence[TimedStall], scale: float, height: float) -> Trace:
    return {
        "name": "stall",
        "x": [stall.start * scale for stall in stalls],
        "y": [height] * len(stalls),
        "mode": "markers",
        "marker": {"symbol": "triangle-down", "size": 10, "color": ALERT},
        "hovertext": [
            f"stall at step {stall.step}: {duration(_seconds(stall.excess))} more in "
            + label(stall.name or stall.leg)
            for stall in stalls
        ],
        "hoverinfo": "text",
    }


def typical_iteration(marks: Marks) -> MarkedIteration:
    """Of the latest ones, the one whose parts are nearest to their medians."""
    offset = marks.iterations[-1].index - (len(marks.iterations) - 1)
    latest = [it for place, it in enumerate(marks.iterations) if it.index - place == offset]
    times: list[Counter[int]] = [Counter() for _ in latest]
    for its_times, iteration in zip(times, latest, strict=True):
        for span in spans_of(iteration):
            its_times[span.column] += span.device_end - span.device_start
    usual = {column: median(it[column] for it in times) for column in set().union(*times)}
    distances = [sum(abs(it[column] - usual[column]) for column in usual) for it in times]
    return latest[distances.index(min(distances))]


def both_clocks(marks: Marks, iteration: MarkedIteration) -> Chart:
    rows: dict[str, list[Pass]] = {}
    for side in SIDES:
        lead = iteration.lead * (side == "device")
        placed = [
            it._replace(start=it.start + lead, end=it.end + lead)
            for it in passes(marks, iteration, side)
        ]
        rows[side] = [it for it in placed if not it.is_region]
        for depth, lane in enumerate(in_lanes([it for it in placed if it.is_region])[:_MOST_LANES]):
            rows[f"{side} regions" + f" {depth + 1}" * (depth > 0)] = lane

    traces = [
        lying_bars(
            y=[row] * len(bars),
            base=[bar.start * _MILLISECONDS for bar in bars],
            x=[(bar.end - bar.start) * _MILLISECONDS for bar in bars],
            text=[label(bar.name) for bar in bars],
            hovertext=list(map(_hover, bars)),
            marker={"color": list(map(_colour, bars)), "line": {"color": "white", "width": 1}},
        )
        for row, bars in rows.items()
    ]
    return chart(
        traces,
        titled("ms since the host began it"),
        {"autorange": "reversed"},
        height=80 + 36 * len(rows),
        barmode="overlay",
        showlegend=False,
        uniformtext={"minsize": 10, "mode": "hide"},
    )


def _colour(bar: Pass) -> str:
    return COLOURS.get(logged_name(bar.name), REGION)


def _hover(bar: Pass) -> str:
    lengths = [(bar.name, bar.end - bar.start), *bar.calls.items()]
    return "<br>".join(f"{label(name)}: {duration(_seconds(it))}" for name, it in lengths)


def _seconds(nanoseconds: float) -> float:
    return nanoseconds * SECONDS
