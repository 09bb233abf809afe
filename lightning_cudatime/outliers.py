"""Finds the ranks that take longer over their own work than the others. Waiting is not work."""

from collections.abc import Iterable
from typing import NamedTuple

from lightning_cudatime import phases
from lightning_cudatime.phases import NAMES, WHOLE
from lightning_cudatime.summary import RankRow, Summary

# Healthy ranks differ by a few percent of an iteration, on a busy machine by more.
_LEAST_EXCESS = 0.1

_INPUT = (phases.DATA, phases.TRANSFER, phases.AUGMENT)
_STEP_PARTS = (phases.FORWARD, phases.BACKWARD, phases.OPTIMIZER)


class Outlier(NamedTuple):
    row: RankRow
    phase: str  # The one in which it differs most
    seconds: float
    usual: float


def find_outliers(summary: Summary, stage: str) -> list[Outlier]:
    """The slowest comes first."""
    rows = [row for row in summary.ranks if stage in row.stages and row.stages[stage].iterations]
    if len(rows) < 2:
        return []
    columns: tuple[int, ...] = _INPUT
    if summary.sees_all_waits:  # Else a rank that only waits could be taken for the slow one.
        columns += _STEP_PARTS if stage == "train" else (phases.COMPUTE,)
        columns += (phases.OTHER,)
    names = [NAMES[column] for column in columns]
    means = [
        {name: row.stages[stage].device_clock.get(name, 0.0) for name in names} for row in rows
    ]

    usual = {name: _usual(each[name] for each in means) for name in names}
    usual_work = _usual(sum(each.values()) for each in means)
    limit = usual_work + _LEAST_EXCESS * summary.stages[stage].phases[WHOLE].mean

    outliers = []
    for row, own in sorted(zip(rows, means, strict=True), key=lambda it: -sum(it[1].values())):
        if sum(own.values()) > limit:
            _, phase = max((own[name] - usual[name], name) for name in names)
            outliers.append(Outlier(row, phase, own[phase], usual[phase]))
    return outliers


def _usual(values: Iterable[float]) -> float:
    """The lower quartile. Most ranks may be slow, and among many the fastest is only lucky."""
    ascending = sorted(values)
    return ascending[(len(ascending) - 1) // 4]
