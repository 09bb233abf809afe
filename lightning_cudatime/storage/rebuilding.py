"""Sums up a run from its ranks' files, which are seconds old where its summary.json is older."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lightning_cudatime.diagnosis import diagnose
from lightning_cudatime.phases import SECONDS_PER_NANOSECOND as SECONDS
from lightning_cudatime.phases import WHOLE
from lightning_cudatime.statistics.tally import Tally, iterations_in
from lightning_cudatime.storage.records import Totals
from lightning_cudatime.summarizing.summarize import Snapshot, summarize
from lightning_cudatime.summary import Summary
from lightning_cudatime.words import duration, listed, rank_list

# A rank stands still if it has been at one thing for this long, and for several iterations' time.
_LEAST_STANDSTILL_SECONDS = 5.0
_LEAST_STANDSTILL_ITERATIONS = 5


def is_outdated(summary: Summary, ranks: Sequence[Totals]) -> bool:
    if summary.status == "finished" or not ranks:
        return False
    if summary.status == "running" and ranks[0].own.wall * SECONDS >= summary.run["wall"]:
        return True
    # After an exception, it lacks the other ranks' iterations of the last epoch.
    stored = sum(stage.iterations + stage.dropped for stage in summary.stages.values())
    series = (each for totals in ranks for each in totals.own.stages.values())
    return sum(iterations_in(it.device) + iterations_in(it.dropped) for it in series) > stored


def rebuild(ranks: Sequence[Totals], stored: Summary | None) -> Summary:
    """A rank without a file keeps its row of `stored`, so that the findings still cover it."""
    tally = Tally()
    for totals in ranks:
        tally.add_stages(totals.own.stages)
    reports = {totals.report.rank: totals.report for totals in ranks}
    first = replace(ranks[0].own, is_ahead_of_others=False)
    summary = summarize(Snapshot(first, tally, reports.values()))

    rows = {row.rank: row for row in [*(stored.ranks if stored else []), *summary.ranks]}
    summary = replace(summary, ranks=[rows[rank] for rank in sorted(rows)])
    findings, notes = diagnose(summary)
    if len(reports) < summary.world_size:
        notes.insert(0, f"The stages have only the iterations of {rank_list(list(reports))}.")
    return replace(summary, findings=findings, notes=[*_standstill(ranks), *summary.notes, *notes])


def _standstill(ranks: Sequence[Totals]) -> Iterator[str]:
    """Where a job hangs. The findings cannot tell, as they are of finished iterations."""
    places: dict[str, list[int]] = defaultdict(list)
    lengths = []
    for totals in ranks:
        wholes = (it.device[WHOLE] for it in totals.own.stages.values() if it.device)
        usual = max((whole.mean(whole.count) for whole in wholes), default=0)
        length = (totals.own.wall - totals.since) * SECONDS
        least = max(_LEAST_STANDSTILL_SECONDS, _LEAST_STANDSTILL_ITERATIONS * usual)
        if totals.own.status == "running" and usual and length > least:
            places[f"in {totals.phase}" if totals.phase else "between loops"].append(
                totals.own.rank
            )
            lengths.append(length)
    if places:
        where = listed(f"{rank_list(its_ranks)} {place}" for place, its_ranks in places.items())
        yield (
            f"The job may have hung. At the last save, no iteration had ended for "
            f"{duration(min(lengths))}, with the host of {where}. That time is in `other`, and the "
            "findings are of the iterations before."
        )
