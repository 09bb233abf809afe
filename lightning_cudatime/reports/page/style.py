"""What the page's charts share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any, Final

from lightning_cudatime.model.phases import COMPUTE, PHASES, TRAINING_STEP
from lightning_cudatime.words import duration, printable

# Plotly's figures as plain data. Its own classes take seconds to check the long lists.
Chart = dict[str, Any]
Trace = dict[str, Any]

INK: Final = "#1f2937"
ALERT: Final = "#b91c1c"
PALE: Final = "#d1d5db"
REGION: Final = "#a7d8c9"

# The parts that make up an iteration, in its order
COLOURS: Final = {name: phase.colour for name, phase in PHASES.items() if phase.colour}

_LEAST_REST = 0.001  # Less is rounding, or too thin to see.


def parts_of(times: Mapping[str, float]) -> dict[str, float]:
    """Those that add up to the iteration. An evaluation step has no parts of its own."""
    parts = {name: times[name] for name in COLOURS if name in times}
    in_parts = sum(times.get(name, 0) for name in TRAINING_STEP)
    if in_parts and COMPUTE in parts:
        parts[COMPUTE] -= in_parts  # What a plain loop has in no block
        if parts[COMPUTE] < _LEAST_REST * in_parts:
            del parts[COMPUTE]
    return parts


def label(text: str) -> str:
    """Plotly reads tags in any text that it draws."""
    return escape(printable(text), quote=False)


def chart(
    traces: list[Trace], x: Trace, y: Trace, key: Iterable[tuple[str, str]] = (), **layout: Any
) -> Chart:
    """The `key` has colours and their meanings. It wraps where Plotly's legend would be cut."""
    axis = {"automargin": True, "gridcolor": "#eceef1", "zeroline": False, "fixedrange": True}
    shared = {
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "showlegend": False,
        "dragmode": False,
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "bgcolor": "white", "font": {"color": INK}},
        "xaxis": axis | x,
        "yaxis": axis | {"ticklabelstandoff": 6} | y,
    }
    return {
        "data": [{"hoverinfo": "text"} | trace for trace in traces],
        "layout": shared | layout,
        "key": [(colour, printable(it)) for colour, it in key],
    }


def titled(text: str, **axis: Any) -> Trace:
    return {"title": {"text": text}, **axis}


def lying_bars(**trace: Any) -> Trace:
    """With `text` inside them, and `hovertext` on pointing."""
    text = {"textposition": "inside", "insidetextanchor": "middle", "textangle": 0}
    return {"type": "bar", "orientation": "h", **text, **trace}


def stacked(rows: Mapping[str, Mapping[str, float]], colours: Mapping[str, str]) -> Chart:
    """A bar for each row, of its parts in seconds. The key has the first row's."""
    names = [name for name in colours if any(name in parts for parts in rows.values())]
    traces = [
        lying_bars(
            name=name,
            y=list(rows),
            x=[parts.get(name, 0) for parts in rows.values()],
            text=[duration(parts.get(name, 0)) for parts in rows.values()],
            hovertext=[f"{name}: {duration(parts.get(name, 0))}" for parts in rows.values()],
            marker={"color": colours[name]},
        )
        for name in names
    ]
    first = next(iter(rows.values()))
    key = [(colours[it], f"{it} {duration(first[it])}" if len(rows) == 1 else it) for it in names]
    x, y = {"visible": False}, {"type": "category", "autorange": "reversed", "visible": any(rows)}
    small = {"minsize": 10, "mode": "hide"}
    return chart(traces, x, y, key, height=24 + 34 * len(rows), barmode="stack", uniformtext=small)
