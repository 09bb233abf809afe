"""What several rules say of a trace. Each sentence has a space before it, or is empty."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lightning_cudatime.analysis.places import at
from lightning_cudatime.model.phases import logged_name
from lightning_cudatime.model.traces import BlockingCall, Cost, Trace
from lightning_cudatime.words import duration, listed, size

_SAID_BY_THE_CALL = ("aten::item", "aten::is_nonzero", "aten::nonzero", "aten::to")
_MOST_NAMED = 3
_LEAST_PART = 0.1  # Of the first, for another to be named beside it


def whereabouts(call: BlockingCall) -> str:
    """As in "`.item()` in `training_step` (train.py:41)"."""
    text = call.call if " " in call.call.removeprefix("if ") else f"`{call.call}`"
    if call.line:
        return f"{text} in {at(call.line)}"
    place = call.phase and logged_name(call.phase)
    operator = call.operator if call.operator not in _SAID_BY_THE_CALL else None
    return " in ".join(filter(None, [text, operator, place]))


def blocking_calls(calls: Sequence[BlockingCall], per_step: str) -> str:
    """Without a subject, and with no full stop."""
    return "; ".join(
        f"{whereabouts(it)}, {how_often(it.count)}{per_step}"
        for it in calls[:_MOST_NAMED]
        if it.idle >= _LEAST_PART * calls[0].idle
    )


def how_often(count: float) -> str:
    return {1.0: "once", 2.0: "twice"}.get(count) or f"{amount(count)} times"


def amount(count: float) -> str:
    """A mean over steps need not be whole."""
    return f"{count:,.0f}" if count >= 10 else f"{count:.2g}"


def evidence_of(call: BlockingCall) -> dict[str, Any]:
    return {"call": call.call, "operator": call.operator, **(vars(call.line) if call.line else {})}


def top_operators(trace: Trace) -> str:
    whole = trace.usual.compute + trace.usual.copies
    whole = max(whole, sum(it.seconds for it in trace.operators))  # Streams may overlap.
    if not whole:
        return ""
    whose = "kernels'" if trace.card else "operators'"
    text = f" Of the {whose} time, the most is in {_shares(trace.operators, 'seconds', whole)}"
    if trace.lines:
        line = trace.lines[0]
        text += f"; {line.seconds / whole:.0%} of it comes from {line.name}"
    return f"{text}."


def top_launchers(trace: Trace) -> str:
    costs = trace.modules or trace.operators
    return f" The most come from {_shares(costs, 'launches', trace.launches)}." if costs else ""


def top_collectives(trace: Trace) -> str:
    parts = []
    for it in trace.collectives[:_MOST_NAMED]:
        if it.exposed >= _LEAST_PART * trace.collectives[0].exposed > 0:
            moved = f" ({size(it.bytes)})" if it.bytes else ""
            parts.append(f"{duration(it.exposed)} in {it.name}{moved}")
    return f" The trace has {listed(parts)}." if parts else ""


def _shares(costs: Sequence[Cost], measure: str, whole: float) -> str:
    amounts = sorted(((getattr(it, measure), it.name) for it in costs), key=lambda it: -it[0])
    return listed(
        f"{name} ({own / whole:.0%})"
        for own, name in amounts[:_MOST_NAMED]
        if own >= _LEAST_PART * amounts[0][0]
    )
