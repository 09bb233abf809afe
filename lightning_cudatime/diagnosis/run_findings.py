"""Findings on what a run spends outside its steady iterations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import advice, legs
from lightning_cudatime.phases import WHOLE
from lightning_cudatime.summary import Finding, FindingKind, StageSummary, Summary
from lightning_cudatime.words import duration, how_often, listed


def loop_time(summary: Summary) -> float:
    """What shares are of: the run without setting up the model, on which there is no finding."""
    loader_starts = sum(
        cost.sum
        for cost in summary.outside_iterations
        if (cost.kind, cost.during) == ("loader_start", "startup")
    )
    return summary.run["wall"] - summary.run["startup"] + loader_starts


def find_in_run(summary: Summary, main: str) -> Iterator[Finding]:
    for parts in (
        [_loader_start(summary, name, stage) for name, stage in summary.stages.items()],
        [_warm_up(summary, name, stage) for name, stage in summary.stages.items()],
        list(_between_iterations(summary, main)),
    ):
        cost = sum(part.cost for part in parts)
        if cost >= limits.LEAST_TOTAL and _share(summary, cost) >= limits.LARGE_SHARE:
            yield from (part for part in parts if part.share >= limits.LEAST_SHARE)
    if main == "train" and "validation" in summary.stages:
        evaluation = _evaluation(summary)
        if evaluation.share >= limits.LARGE_SHARE:
            yield evaluation


def _finding(
    summary: Summary,
    kind: FindingKind,
    stage: str,
    cost: float,
    message: str,
    evidence: dict[str, Any],
    phase: str | None = None,
) -> Finding:
    # Only start-up is in the mean iteration, which without it is the steady one.
    whole = summary.stages[stage].phases.get(WHOLE)
    predicted = whole.steady_mean if whole and kind == "startup_bound" else None
    share = _share(summary, cost)
    return Finding(kind, stage, None, phase, cost, share, None, predicted, message, evidence)


def _share(summary: Summary, seconds: float) -> float:
    return min(seconds / loop_time(summary), 1.0) if loop_time(summary) > 0 else 0.0


def _loader_start(summary: Summary, name: str, stage: StageSummary) -> Finding:
    start = stage.loader_start
    cost = start.outside_iterations + start.inside_iterations
    recurs = start.times > 1 and cost - start.longest >= limits.RECURRING_PART * cost
    text = f"Starting the {name} loader took {duration(cost)}"
    if recurs:
        text += f", in {start.times:,} starts"
    text += f". {advice.describe_loaders(stage.input)} "
    if not recurs:
        text += "A longer run pays that only once. To shorten it, cache what the dataset builds."
    elif any(it.num_workers and not it.persistent_workers for it in stage.input.loaders):
        text += "Set persistent_workers=True, so that its workers outlive each epoch."
    else:
        text += (
            "Each epoch waits for its first batch, in __iter__, the dataloader hook or the fetch "
            "itself. Make those quicker, or run fewer, longer epochs."
        )
    evidence = {"name": "loader start", "times": start.times if recurs else 1}
    return _finding(summary, "startup_bound", name, cost, text, evidence, legs.DATA)


def _warm_up(summary: Summary, name: str, stage: StageSummary) -> Finding:
    cost = stage.warm_up.excess
    steady = stage.phases[WHOLE].steady_mean if stage.iterations else 0.0
    text = (
        f"Warm-up added {duration(cost)} to the first {name} iterations; after it, one takes "
        f"{duration(steady)}. A longer run pays that only once. If it is torch.compile, keep its "
        "cache (TORCHINDUCTOR_CACHE_DIR) between runs; if cuDNN's tuning, set "
        f"{advice.wording(summary).no_tuning} for short ones."
    )
    return _finding(summary, "startup_bound", name, cost, text, {"name": "warm-up", "times": 1})


def _between_iterations(summary: Summary, main: str) -> Iterator[Finding]:
    hooks = [
        cost
        for cost in summary.outside_iterations
        if cost.during == "other" and cost.kind not in ("loader_start", "sanity_check", "wait")
    ]
    if not hooks:
        return
    # One of them may only have waited for the device to finish the last iterations.
    seconds = min(sum(cost.sum for cost in hooks), summary.run["other"])
    most = min(hooks, key=lambda cost: abs(cost.sum - seconds))
    text = (
        f"Hooks between loops and epochs took {duration(seconds)}. The costliest is "
        f"{advice.name_of(most.kind, most.name)}, with up to {duration(most.max)} at a time. "
        f"{advice.for_hook(most.kind)}"
    )
    evidence = {"name": most.name, "times": round(most.sum / most.max) if most.max else 0}
    yield _finding(summary, "stall", main, seconds, text, evidence)


def _evaluation(summary: Summary) -> Finding:
    stage = summary.stages["validation"]
    start_up = stage.loader_start.inside_iterations + stage.warm_up.excess  # Findings of their own
    seconds = max(summary.run["validation"] - start_up, 0.0)
    times = stage.loader_start.times
    settings = [f"{name}={value!r}" for name, value in summary.validation_schedule.items()]
    schedule = f"The Trainer has {listed(settings)}. " if settings else ""
    text = (
        f"Validation ran {how_often(times)} and took {duration(seconds)}, "
        f"{_share(summary, seconds):.0%} of the run, against {duration(summary.run['train'])} of "
        f"training. {schedule}{advice.wording(summary).for_validation}"
    )
    evidence = {"times": times, **summary.validation_schedule}
    return _finding(summary, "evaluation_bound", "validation", seconds, text, evidence)
