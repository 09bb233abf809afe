"""The page's charts of a whole run: where it went, its ranks, and its iterations' spread."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import ceil, log10

from lightning_cudatime.model.phases import ITERATION, SECONDS
from lightning_cudatime.model.schema import BIN_GROWTH, Summary
from lightning_cudatime.reports import outline
from lightning_cudatime.reports.style import (
    COLOURS,
    INK,
    Chart,
    Trace,
    chart,
    label,
    lying_bars,
    parts_of,
    titled,
)
from lightning_cudatime.storage.rank_file import RankFile
from lightning_cudatime.words import counted, duration

_MOST_RANKS_WITH_FIGURES = 16
_MOST_COLUMNS = 128  # Of the heat map. With more, one slow rank would be too thin to see.
# Differences between ranks below this share of an iteration stay pale.
_LEAST_FULL_COLOUR = 0.1
_MOST_BARS = 60


def where_the_run_went(summary: Summary) -> Chart:
    wall, parts = summary.run["wall"], outline.run_parts(summary)
    stages = outline.measured_stages(summary)
    rows = {name: f"{name}  {duration(seconds)}" for name, seconds in parts.items()}
    bars: dict[str, dict[str, float]] = {}
    for name, seconds in parts.items():
        means = (
            {it: each.mean for it, each in stages[name].phases.items()} if name in stages else {}
        )
        pieces = parts_of(means) or {"outside iterations": 1}
        for piece, mean in pieces.items():
            part = seconds * outline.share(mean, sum(pieces.values()))
            bars.setdefault(piece, {})[rows[name]] = part

    traces = []
    for piece in (piece for piece in COLOURS if piece in bars):
        shares = [outline.share(seconds, wall) for seconds in bars[piece].values()]
        traces.append(
            lying_bars(
                name=piece,
                y=list(bars[piece]),
                x=shares,
                text=[f"{share:.0%}" * (share >= 0.03) for share in shares],
                hovertext=[f"{piece}: {duration(seconds)}" for seconds in bars[piece].values()],
                marker={"color": COLOURS[piece]},
            )
        )
    x = {"tickformat": ".0%", "rangemode": "tozero"}
    y = {"categoryorder": "array", "categoryarray": list(rows.values())[::-1]}
    return chart(traces, x, y, height=90 + 30 * len(parts), barmode="stack")


def ranks_against_phases(summary: Summary, stage: str) -> Chart | None:
    """Colour is a rank's time beyond the fastest rank's, or the longest phase would hide all."""
    rows = [row for row in summary.ranks if stage in row.stages]
    times = [parts_of(row.stages[stage].device_clock) for row in rows]
    if not (phases := [phase for phase in COLOURS if any(phase in each for each in times)]):
        return None
    width = ceil(len(rows) / _MOST_COLUMNS)
    groups = [range(first, min(first + width, len(rows))) for first in range(0, len(rows), width)]
    excess, figures, hovers = [], [], []
    for phase in phases:
        means = [each.get(phase, 0) for each in times]
        least = min(means) if len(rows) > 1 else 0
        worst = [max(group, key=means.__getitem__) for group in groups]
        excess.append([1e3 * (means[place] - least) for place in worst])
        figures.append([duration(means[place]) for place in worst])
        hovers.append(
            [
                f"rank {rows[place].rank} on {label(rows[place].host)}<br>"
                f"{phase}: {duration(means[place])}"
                for place in worst
            ]
        )
    whole = 1e3 * summary.stages[stage].phases[ITERATION].mean
    heat_map = {
        "type": "heatmap",
        "x": [str(rows[group[0]].rank) for group in groups],
        "y": phases,
        "z": excess,
        "zmin": 0,
        "zmax": max(*map(max, excess), _LEAST_FULL_COLOUR * whole),
        "text": figures,
        "texttemplate": "%{text}" * (len(rows) <= _MOST_RANKS_WITH_FIGURES),
        "hovertext": hovers,
        "hoverinfo": "text",
        "colorscale": [
            [0, "#f3f4f6"],
            [1, COLOURS["backward_time"] if len(rows) == 1 else "#c2410c"],
        ],
        "colorbar": titled("ms" if len(rows) == 1 else "ms more", thickness=12),
        "xgap": 1,
        "ygap": 1,
    }
    title = "rank" if width == 1 else f"rank (each column shows the slowest of {width})"
    x = titled(title, type="category", nticks=17, showgrid=False)
    y = {"autorange": "reversed", "showgrid": False}
    return chart([heat_map], x, y, height=70 + 28 * len(phases))


def iteration_times(summary: Summary, stage: str, ranks: Sequence[RankFile]) -> Chart | None:
    """Both axes are logarithmic, so that one stall shows beside a million usual iterations."""
    bins: Counter[int] = Counter()
    for rank in ranks:
        if (series := rank.snapshot.totals.get(stage)) and ITERATION in series.device:
            bins += Counter(series.device[ITERATION].bins)
    if not bins:
        return None
    width = ceil((max(bins) - min(bins) + 1) / _MOST_BARS)
    counts: Counter[int] = Counter()
    for index, count in bins.items():
        counts[index - index % width] += count

    def edge(index: int) -> float:
        return BIN_GROWTH ** (index - 1) * SECONDS

    step = log10(BIN_GROWTH)
    bars = {
        "type": "bar",
        "x": [log10(edge(index)) + step * width / 2 for index in counts],
        "y": list(counts.values()),
        "width": 0.9 * step * width,
        "hovertext": [
            f"{counted(count, 'iteration')} of {duration(edge(index))} to "
            f"{duration(edge(index + width))}"
            for index, count in counts.items()
        ],
        "hoverinfo": "text",
        "marker": {"color": COLOURS["forward_time"]},
    }
    times = summary.stages[stage].phases[ITERATION]
    lines = [
        _line_at(seconds, name, anchor)
        for name, seconds, anchor in (("p50", times.p50, "right"), ("p99", times.p99, "left"))
        if seconds > 0
    ]
    low, high = log10(edge(min(bins))) - 0.15, log10(edge(max(bins) + 1)) + 0.15
    ticks = _round_times(low, high)
    x = {
        "range": [low, high],
        "tickvals": [*map(log10, ticks)],
        "ticktext": [*map(duration, ticks)],
    }
    headroom = [-0.3, 1.2 * log10(max(counts.values())) + 0.3]
    y = titled("iterations", type="log", dtick=1, range=headroom)
    return chart([bars], x, y, height=240, shapes=lines)


def _line_at(seconds: float, name: str, anchor: str) -> Trace:
    place = {"x0": log10(seconds), "x1": log10(seconds), "y0": 0, "y1": 1, "yref": "paper"}
    text = {"text": f"{name} {duration(seconds)}", "textposition": "end", "textangle": 0}
    return {
        "type": "line",
        **place,
        "line": {"color": INK, "dash": "dot", "width": 1},
        "label": text | {"xanchor": anchor, "yanchor": "top", "padding": 4},
    }


def _round_times(low: float, high: float) -> list[float]:
    """Between two powers of ten."""
    digits = (1, 1.5, 2, 3, 4, 5, 7) if high - low < 1.2 else (1, 2, 5) if high - low < 4 else (1,)
    times = (digit * 10.0**power for power in range(-9, 6) for digit in digits)
    return [time for time in times if low <= log10(time) <= high]
