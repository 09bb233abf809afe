"""The page's charts of one rank: its phases over time, and one of its iterations."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_low

import plotly.graph_objects as go

from lightning_cudatime.phases import SECONDS_PER_NANOSECOND, WHOLE, logged_name
from lightning_cudatime.reports.passes import SIDES, Pass, in_lanes, passes
from lightning_cudatime.reports.style import ALERT, COLOURS, REGION, figure, label, parts_of
from lightning_cudatime.storage.rank_file import Block
from lightning_cudatime.storage.records import MarkedIteration, Marks
from lightning_cudatime.windows import TimedStall
from lightning_cudatime.words import duration

_MILLISECONDS = 1e3 * SECONDS_PER_NANOSECOND
# The axis ends a little above this quantile, or one compilation would flatten all else.
_SHOWN_QUANTILE, _HEADROOM = 0.95, 1.35
_MOST_LANES = 6


def phases_over_time(blocks: Sequence[Block], stalls: Sequence[TimedStall]) -> go.Figure:
    """Each block is as wide as it lasted, so the time between loops and epochs is a gap."""
    last = _seconds(blocks[-1].start + blocks[-1].sums.get(WHOLE, 0))
    unit, seconds = (
        ("hours", 3600) if last > 7200 else ("minutes", 60) if last > 600 else ("seconds", 1)
    )
    scale = SECONDS_PER_NANOSECOND / seconds
    points: list[tuple[float, dict[str, float]]] = []
    steps: list[int] = []
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        means = {name: sum_ / block.iterations for name, sum_ in parts_of(block.sums).items()}
        length = block.sums.get(WHOLE, 0)
        points.append((block.start, means))
        steps.append(block.step)
        if not following or following.start - block.start > 2 * length:
            points.append((block.start + length, {}))
            steps.append(block.step)

    chart = figure(height=320, hovermode="x unified", legend_traceorder="normal")
    times = [round(start * scale, 6) for start, _ in points]
    phases = [phase for phase in COLOURS if any(phase in means for _, means in points)]
    for phase in phases:
        chart.add_scatter(
            name=phase,
            x=times,
            y=[round(means.get(phase, 0) * _MILLISECONDS, 4) for _, means in points],
            stackgroup="phases",
            mode="lines",
            line={"shape": "hv", "width": 0, "color": COLOURS[phase]},
            fillcolor=COLOURS[phase],
            hovertemplate="%{y:.2f} ms",
        )
    lengths = sorted(block.sums.get(WHOLE, 0) / block.iterations for block in blocks)
    top = _HEADROOM * lengths[int(_SHOWN_QUANTILE * (len(lengths) - 1))] * _MILLISECONDS
    chart.add_scatter(
        x=times,
        y=[0] * len(times),
        customdata=steps,
        name="step",
        hovertemplate="%{customdata}",
        mode="none",
        showlegend=False,
    )
    if stalls:
        chart.add_scatter(
            name="stall",
            x=[stall.start * scale for stall in stalls],
            y=[0.96 * top] * len(stalls),
            mode="markers",
            marker={"symbol": "triangle-down", "size": 10, "color": ALERT},
            hovertext=[
                f"stall at step {it.step}: {duration(_seconds(it.excess))} more in "
                + label(it.name or it.leg)
                for it in stalls
            ],
            hoverinfo="text",
        )
    chart.update_xaxes(title=f"{unit} since the run began", range=[times[0], times[-1]])
    return chart.update_yaxes(title="ms an iteration", range=[0, top])


def typical_iteration(marks: Marks) -> MarkedIteration:
    """The median of the latest ones, which are the last that follow one another."""
    last = len(marks.iterations) - 1
    offset = marks.iterations[last].index - last
    latest = [it for place, it in enumerate(marks.iterations) if it.index - place == offset]
    lengths = [max(span.device_end for span in it.spans) for it in latest]
    return latest[lengths.index(median_low(lengths))]


def both_clocks(marks: Marks, iteration: MarkedIteration) -> go.Figure:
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

    chart = figure(height=80 + 36 * len(rows), barmode="overlay", showlegend=False)
    for row, bars in rows.items():
        chart.add_bar(
            orientation="h",
            y=[row] * len(bars),
            base=[bar.start * _MILLISECONDS for bar in bars],
            x=[(bar.end - bar.start) * _MILLISECONDS for bar in bars],
            text=[label(bar.name) for bar in bars],
            textposition="inside",
            insidetextanchor="middle",
            hovertext=list(map(_hover, bars)),
            hoverinfo="text",
            marker={"color": list(map(_colour, bars)), "line": {"color": "white", "width": 1}},
        )
    chart.update_layout(uniformtext={"minsize": 10, "mode": "hide"})
    chart.update_xaxes(title="ms since the host began it")
    return chart.update_yaxes(autorange="reversed")


def _colour(bar: Pass) -> str:
    return COLOURS.get(logged_name(bar.name), REGION)


def _hover(bar: Pass) -> str:
    lengths = [(bar.name, bar.end - bar.start), *bar.calls.items()]
    return "<br>".join(f"{label(name)}: {duration(_seconds(it))}" for name, it in lengths)


def _seconds(nanoseconds: float) -> float:
    return nanoseconds * SECONDS_PER_NANOSECOND
