"""The charts of a whole run. Each figure in them is the summary's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import ceil, log10

from lightning_cudatime.model.phases import ITERATION, SECONDS
from lightning_cudatime.model.schema import BIN_GROWTH, Summary
from lightning_cudatime.model.traces import Trace as KernelTrace
from lightning_cudatime.reports import outline
from lightning_cudatime.reports.page.style import (
    ALERT,
    COLOURS,
    INK,
    PALE,
    Chart,
    Trace,
    chart,
    label,
    parts_of,
    stacked,
    titled,
)
from lightning_cudatime.storage.rank_file import RankFile
from lightning_cudatime.words import counted, duration

_MOST_RANKS_WITH_FIGURES = 16
_MOST_COLUMNS = 128  # Of the heat map. With more, one slow rank would be too thin to see.
# Differences between ranks below this share of an iteration stay pale.
_LEAST_FULL_COLOUR = 0.1
_MOST_BARS = 60
_RUN_COLOURS = {
    "startup": PALE,
    "train": "#0072b2",
    "validation": "#56b4e9",
    "test": "#009e73",
    "predict": "#cc79a7",
    "other": "#8a929c",
}
_TRACE_COLOURS = {
    "compute": "#0072b2",
    "communication": "#cc79a7",
    "copies": "#d55e00",
    "idle": PALE,
    "outside operators": PALE,
}


def where_the_run_went(summary: Summary) -> Chart:
    return stacked({"": outline.run_parts(summary)}, _RUN_COLOURS)


def where_a_traced_step_went(trace: KernelTrace) -> Chart:
    return stacked({"": outline.trace_parts(trace)}, _TRACE_COLOURS)


def mean_iteration(summary: Summary, stage: str, ranks: Sequence[int]) -> Chart:
    """Of all ranks together, and of each of those. The page picks the rows that are chosen."""
    means = {name: it.mean for name, it in summary.stages[stage].phases.items()}
    rows = {"all ranks" if summary.world_size > 1 else "whole run": parts_of(means)}
    for row in summary.ranks if summary.world_size > 1 else ():
        if row.rank in ranks and stage in row.stages:
            rows[f"rank {row.rank}"] = parts_of(row.stages[stage].device_clock)
    return stacked(rows, COLOURS)


def ranks_against_phases(summary: Summary, stage: str, ranks: Sequence[int]) -> Chart | None:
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
    least_full = _LEAST_FULL_COLOUR * 1e3 * summary.stages[stage].phases[ITERATION].mean
    most = max(*map(max, excess), least_full)
    full = COLOURS["backward_time"] if len(rows) == 1 else "#c2410c"
    heat_map = {
        "type": "heatmap",
        "x": [str(rows[group[0]].rank) for group in groups],
        "y": phases,
        "z": excess,
        "zmin": 0,
        "zmax": most,
        "text": figures,
        "texttemplate": "%{text}" * (len(rows) <= _MOST_RANKS_WITH_FIGURES),
        "hovertext": hovers,
        "colorscale": [[0, "#f3f4f6"], [1, full]],
        "showscale": False,
        "xgap": 1,
        "ygap": 1,
    }
    title = "rank" if width == 1 else f"rank (each column shows the slowest of {width})"
    x = titled(title, type="category", nticks=17, showgrid=False)
    y = {"autorange": "reversed", "showgrid": False}
    key = [(full, f"{duration(most / 1e3)}{' more than the fastest rank' * (len(rows) > 1)}")]
    figure = chart([heat_map], x, y, key, height=105 + 28 * len(phases))
    figure["layout"]["margin"] |= {"t": 45}  # For the marks of the chosen ranks
    columns = {row.rank: place // width for place, row in enumerate(rows) if row.rank in ranks}
    return figure | {"columns": columns, "leastFull": least_full}


def iteration_times(summary: Summary, stage: str, rank: RankFile) -> Chart | None:
    """Both axes are logarithmic, so that one stall shows beside a million usual iterations."""
    totals = rank.snapshot.totals.get(stage)
    if not (totals and ITERATION in totals.device and (bins := totals.device[ITERATION].bins)):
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
        "marker": {"color": COLOURS["forward_time"]},
    }
    times = summary.stages[stage].phases[ITERATION]
    whose = " of all ranks" * (summary.world_size > 1)
    marked = [it for it in (("p50", times.p50, INK), ("p99", times.p99, ALERT)) if it[1] > 0]
    lines = [_line_at(seconds, colour) for _, seconds, colour in marked]
    key = [(colour, f"{name}{whose} {duration(seconds)}") for name, seconds, colour in marked]
    low, high = log10(max(times.min, SECONDS)) - 0.15, log10(max(times.max, SECONDS)) + 0.15
    ticks = _round_times(low, high)
    x = {
        "range": [low, high],
        "tickvals": [*map(log10, ticks)],
        "ticktext": [*map(duration, ticks)],
    }
    headroom = [-0.3, 1.2 * log10(max(counts.values())) + 0.3]
    y = titled("iterations", type="log", dtick=1, range=headroom)
    return chart([bars], x, y, key, height=190, shapes=lines) | {"step": step * width}


def _line_at(seconds: float, colour: str) -> Trace:
    place = {"x0": log10(seconds), "x1": log10(seconds), "y0": 0, "y1": 1, "yref": "paper"}
    return {"type": "line", **place, "line": {"color": colour, "dash": "dot", "width": 1.5}}


def _round_times(low: float, high: float) -> list[float]:
    """Between two powers of ten."""
    digits = (1, 1.5, 2, 3, 4, 5, 7) if high - low < 1.2 else (1, 2, 5) if high - low < 4 else (1,)
    times = (digit * 10.0**power for power in range(-9, 6) for digit in digits)
    return [time for time in times if low <= log10(time) <= high]
