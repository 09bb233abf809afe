"""Sums up a run from its ranks' files, which are seconds old where its summary.json is older."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lightning_cudatime.analysis import analyze
from lightning_cudatime.analysis.summarize import ended_by
from lightning_cudatime.model.phases import ITERATION, SECONDS
from lightning_cudatime.model.schema import RankSnapshot, Summary
from lightning_cudatime.words import duration, listed, rank_list

# A rank stands still if it has been at one thing for this long, and for several iterations' time.
_LEAST_STANDSTILL_SECONDS = 5.0
_LEAST_STANDSTILL_ITERATIONS = 5


def current_summary(stored: Summary | None, ranks: Sequence[RankSnapshot]) -> Summary:
    if stored and not _is_outdated(stored, ranks):
        # Rank 0 does not know what has ended the others.
        return replace(stored, ended_by=ended_by(ranks) or stored.ended_by)
    summary = analyze(ranks, rows=stored.ranks if stored else ())
    return replace(summary, notes=[*_standstill(ranks), *summary.notes])


def _is_outdated(summary: Summary, ranks: Sequence[RankSnapshot]) -> bool:
    if summary.status not in ("running", "interrupted") or not ranks:
        return False
    if summary.status == "running" and ranks[0].wall * SECONDS >= summary.run["wall"]:
        return True
    # After an exception, it lacks the other ranks' iterations of the last epoch.
    stored = sum(stage.iterations + stage.dropped for stage in summary.stages.values())
    return sum(it.iterations + it.dropped for rank in ranks for it in rank.stages.values()) > stored


def _standstill(ranks: Sequence[RankSnapshot]) -> Iterator[str]:
    """Where a job hangs. The findings cannot tell, as they are of finished iterations."""
    places: dict[str, list[int]] = defaultdict(list)
    lengths = []
    for rank in ranks:
        stages = (stage for stage in rank.stages.values() if stage.iterations)
        usual = max((it.device[ITERATION] / it.iterations * SECONDS for it in stages), default=0)
        length = (rank.wall - rank.since) * SECONDS
        least = max(_LEAST_STANDSTILL_SECONDS, _LEAST_STANDSTILL_ITERATIONS * usual)
        if rank.status == "running" and usual and length > least:
            places[f"in {rank.phase}" if rank.phase else "between loops"].append(rank.rank)
            lengths.append(length)
    if places:
        where = listed(f"{rank_list(its_ranks)} {place}" for place, its_ranks in places.items())
        yield (
            f"The job may have hung. At the last save, no iteration had ended for "
            f"{duration(min(lengths))}, with the host of {where}. That time is in `other`, and the "
            "findings are of the iterations before."
        )
