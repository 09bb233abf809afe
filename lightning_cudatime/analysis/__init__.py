"""Snapshots into a summary with its findings. It touches no torch, clock, file or thread."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_cudatime.analysis.diagnose import diagnose
from lightning_cudatime.analysis.summarize import summarize
from lightning_cudatime.model.schema import RankRow, RankSnapshot, Summary
from lightning_cudatime.model.statistics import Reduced


def analyze(
    snapshots: Sequence[RankSnapshot], reduced: Reduced | None = None, rows: Sequence[RankRow] = ()
) -> Summary:
    """Every summary is made here: the live one, the last one, and that of a killed run.

    Args:
        snapshots: The first is of the rank whose account of the whole run is given.
        reduced: In a running job, which has the other ranks' totals only as one sum.
        rows: From an earlier summary. They stand in for ranks that have no snapshot.
    """
    summary = summarize(snapshots, reduced, rows)
    findings, notes = diagnose(summary)
    return replace(summary, findings=findings, notes=summary.notes + notes)
