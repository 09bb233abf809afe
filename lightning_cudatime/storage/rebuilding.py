"""Sums up a run from its ranks' files, which are seconds old where its summary.json is older."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lightning_cudatime.diagnosis import diagnose
from lightning_cudatime.statistics import Tally, iterations_in
from lightning_cudatime.storage.records import Totals
from lightning_cudatime.summarizing import Snapshot, summarize
from lightning_cudatime.summary import Summary
from lightning_cudatime.words import rank_list


def is_outdated(summary: Summary, ranks: Sequence[Totals]) -> bool:
    stored = sum(stage.iterations + stage.dropped for stage in summary.stages.values())
    series = (each for totals in ranks for each in totals.own.stages.values())
    latest = sum(iterations_in(each.device) + iterations_in(each.dropped) for each in series)
    return summary.status != "finished" and latest > stored


def rebuild(ranks: Sequence[Totals], stored: Summary | None) -> Summary:
    """A rank without a file keeps its row of `stored`, so that the findings still cover it."""
    tally = Tally()
    for totals in ranks:
        tally.add_stages(totals.own.stages)
    reports = {totals.report.rank: totals.report for totals in ranks}
    first = replace(ranks[0].own, is_ahead_of_others=False)
    summary = summarize(Snapshot(first, tally, reports))

    rows = {row.rank: row for row in [*(stored.ranks if stored else []), *summary.ranks]}
    summary = replace(summary, ranks=[rows[rank] for rank in sorted(rows)])
    findings, notes = diagnose(summary)
    if len(reports) < summary.world_size:
        notes.insert(0, f"The stages have only the iterations of {rank_list(list(reports))}.")
    return replace(summary, findings=findings, notes=summary.notes + notes)
