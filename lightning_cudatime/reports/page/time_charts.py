"""The page's charts of one rank over time. Their axis is in seconds since the run began."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from lightning_cudatime.model.phases import ITERATION, SECONDS
from lightning_cudatime.reports.page.events import Event
from lightning_cudatime.reports.page.style import (
    ALERT,
    COLOURS,
    INK,
    Chart,
    Trace,
    chart,
    label,
    parts_of,
    titled,
)
from lightning_cudatime.storage.rank_file import Block
from lightning_cudatime.words import duration, size

Points = Sequence[tuple[int, float]]

_EVENT_COLOURS = {
    "start-up": "#9ca3af",
    "warm-up": "#7c3aed",
    "stall": ALERT,
    "pause": "#92400e",
    "trace": "#009e73",
    "hang": INK,
}
_MEMORIES = {
    "resident": ("resident, without mapped files", "#0072b2"),
    "workers": ("in workers, without mapped files", "#e69f00"),
    "allocated": ("allocated on the GPU", "#009e73"),
    "reserved": ("reserved on the GPU", "#8a929c"),
}
_TIME = "seconds since the run began"


def phases_over_time(blocks: Sequence[Block], events: Sequence[Event]) -> Chart:
    """Each block is as wide as it lasted, so the time between loops and epochs is a gap."""
    points = list(_points(blocks))
    phases = [name for name in COLOURS if any(name in means for _, means in points)]
    traces: list[Trace] = [
        {
            "name": phase,
            "x": [round(start * SECONDS, 6) for start, _ in points],
            "y": [round(1e3 * means.get(phase, 0), 4) for _, means in points],
            "stackgroup": "phases",
            "mode": "lines",
            "line": {"shape": "hv", "width": 0, "color": COLOURS[phase]},
            "fillcolor": COLOURS[phase],
            "hoverinfo": "skip",
        }
        for phase in phases
    ]
    # Plotly would point at the nearest corner of an area, but a bar is pointed at wherever it is.
    spans = [(it.start * SECONDS, it.sums.get(ITERATION, 0) * SECONDS) for it in blocks]
    traces.append(_bands("steps", spans, list(map(_about, blocks)), INK, opacity=0))
    key = [(COLOURS[phase], phase) for phase in phases]
    for kind, colour in _EVENT_COLOURS.items():
        if its := [it for it in events if it.kind == kind]:
            texts = ["<br>".join(map(label, it.lines)) for it in its]
            traces.append(_bands(kind, [it[1:3] for it in its], texts, colour, opacity=0.16))
            traces.append(_markers(its, texts, colour))
            key.append((colour, kind))
    whole = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    y = titled("ms an iteration")
    figure = chart(traces, titled(_TIME), y, key, height=230, barmode="overlay", yaxis2=whole)
    return figure | {"blocks": [[it.start * SECONDS, it.iterations, _sums(it)] for it in blocks]}


def gpu_busy(tracks: Mapping[str, Points]) -> Chart | None:
    if not (points := tracks.get("gpu_busy")):
        return None
    trace = _line("gpu_busy", points, "#0072b2", [f"{it:.0%}" for _, it in points])
    y = titled("GPU busy", range=[0, 1.05], tickformat=".0%")
    return chart([trace], titled(_TIME), y, height=150)


def memory(tracks: Mapping[str, Points]) -> Chart | None:
    kinds = {name: it for name, it in _MEMORIES.items() if tracks.get(name)}
    traces = [
        _line(title, tracks[name], colour, [size(it) for _, it in tracks[name]])
        for name, (title, colour) in kinds.items()
    ]
    y = titled("memory", rangemode="tozero", tickformat="~s", ticksuffix="B")
    key = [(colour, title) for title, colour in kinds.values()]
    return chart(traces, titled(_TIME), y, key, height=150) if traces else None


def _sums(block: Block) -> dict[str, float]:
    return {name: round(total * SECONDS, 7) for name, total in parts_of(block.sums).items()}


def _points(blocks: Sequence[Block]) -> Iterator[tuple[int, dict[str, float]]]:
    """When the means change, and the means from then on."""
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        yield block.start, {name: it / block.iterations for name, it in _sums(block).items()}
        length = block.sums.get(ITERATION, 0)
        if not following or following.start - block.start > 2 * length:
            yield block.start + length, {}


def _about(block: Block) -> str:
    mean = duration(block.sums.get(ITERATION, 0) * SECONDS / block.iterations)
    lines = [f"step {block.step:,}: {mean}"]
    if block.iterations > 1:
        lines = [
            f"{block.iterations:,} iterations from step {block.step:,}",
            f"their mean: {mean}, the longest: {duration(block.longest * SECONDS)}",
        ]
    parts = (f"{name} {duration(it / block.iterations)}" for name, it in _sums(block).items())
    return "<br>".join([*lines, *parts])


def _bands(
    name: str, spans: Sequence[tuple[float, float]], texts: list[str], colour: str, opacity: float
) -> Trace:
    return {
        "type": "bar",
        "name": name,
        "x": [round(start + length / 2, 6) for start, length in spans],
        "width": [round(length, 6) for _, length in spans],
        "y": [1] * len(spans),
        "yaxis": "y2",
        "marker": {"color": colour, "opacity": opacity},
        "hovertext": texts,
    }


def _markers(events: Sequence[Event], texts: list[str], colour: str) -> Trace:
    """In a long run, a stall's band is too thin to see or to point at."""
    return {
        "x": [it.start + it.length / 2 for it in events],
        "y": [0.96] * len(events),
        "yaxis": "y2",
        "mode": "markers",
        "marker": {"symbol": "triangle-down", "size": 10, "color": colour},
        "hovertext": texts,
    }


def _line(name: str, points: Points, colour: str, texts: list[str]) -> Trace:
    return {
        "name": name,
        "x": [round(age * SECONDS, 3) for age, _ in points],
        "y": [value for _, value in points],
        "mode": "lines+markers",
        "marker": {"size": 3},
        "line": {"color": colour},
        "hovertext": [f"{name}: {text}" for text in texts],
    }
