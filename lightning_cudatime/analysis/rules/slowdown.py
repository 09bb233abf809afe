"""The iterations get slower as the run goes on. measure/drift.py tells that from noise."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_cudatime.analysis import advice
from lightning_cudatime.analysis.places import beyond, place_in
from lightning_cudatime.analysis.rule import (
    LEAST_SHARE,
    LEAST_TOTAL,
    Rule,
    as_part_of,
    share_of_run,
)
from lightning_cudatime.model.phases import DATA, logged_name
from lightning_cudatime.model.schema import Drift, Finding, RankRow, Summary
from lightning_cudatime.model.stacks import FIRST, USUAL, WORKERS
from lightning_cudatime.words import duration

# These make a step slower too, and have the better cure.
_CAUSES = ("contention", "recompilation", "straggler", "launch_bound", "host_sync")
_STALLS_PART = 0.5  # With this part of the cost, it is stalls that have begun to come.
_ALIKE_PART = 0.7  # If the phase has less of the growth, all phases have grown.


class Slowdown(Rule):
    def in_run(self, summary: Summary, main_stage: str) -> Iterator[Finding]:
        rows = (row for row in summary.ranks if main_stage in row.stages)
        drifts = [(row, it) for row in rows if (it := _drift(summary, row, main_stage))]
        if not drifts:
            return
        row, drift = max(drifts, key=lambda it: it[1].after - it[1].before)
        rank = row.rank if len(drifts) == 1 < summary.world_size else None
        phase, profile = logged_name(drift.phase), row.profile(main_stage, USUAL)
        place = place_in(profile, [drift.phase])
        if drift.phase == DATA and summary.stages[main_stage].input.workers:
            place, what = place_in(row.profile(main_stage, WORKERS)), "loading"
        elif first := row.profile(main_stage, FIRST):
            place, what = beyond(place, place_in(first, [drift.phase])), "the growth"
        else:
            what = "that phase"

        where = "" if rank is None else f" on rank {rank}"
        text = (
            f"An iteration has slowed {'steadily' if drift.is_gradual else 'at once'} from "
            f"{duration(drift.iter_time_before)} to {duration(drift.iter_time_after)}, which has "
            f"cost {duration(drift.excess)}. {phase}{where} has grown from "
            f"{duration(drift.before)} to {duration(drift.after)}.{place.sentence(what, 1)} "
            f"{_cure(row, drift)} Then expect {duration(drift.iter_time_before)} an iteration."
        )
        evidence = {
            "from": drift.iter_time_before,
            "to": drift.iter_time_after,
            "is_gradual": drift.is_gradual,
            **place.evidence(),
        }
        finding = self.run_finding(summary, main_stage, drift.excess, text, evidence)
        if drift.recent_iterations:
            evidence["recent_iterations"] = drift.recent_iterations
            finding = replace(finding, share=1 - drift.iter_time_before / drift.iter_time_after)
        yield replace(finding, rank=rank, phase=phase, predicted_iter_time=drift.iter_time_before)

    def settle(self, own: Finding, findings: list[Finding]) -> list[Finding]:
        """What has grown bit by bit is news. What has changed at once may have a better name."""
        others = [it for it in findings if it is not own]
        same = [it for it in others if (it.stage, it.phase) == (own.stage, own.phase) and it.cost]
        # The drift leaves each epoch's first iteration out.
        same = [it for it in same if it.kind != "startup_bound"]
        same = [it for it in same if not it.evidence.get("opens_epochs")]
        if not own.evidence["is_gradual"]:
            has_cause = any(
                it.kind in _CAUSES or "recent_iterations" in it.evidence for it in others
            )
            return others if same or has_cause else findings
        same += [it for it in others if it.kind == "straggler" and it.rank == own.rank]
        return [as_part_of(self.kind, other) if other in same else other for other in findings]


def _drift(summary: Summary, row: RankRow, stage: str) -> Drift | None:
    drift, window = row.stages[stage].drift, row.stages[stage].steady
    if not (drift and window) or drift.excess < LEAST_TOTAL:
        return None
    stalled = sum(
        it.excess for it in window.stalls if it.leg == drift.phase and not it.opens_epochs
    )
    is_costly = drift.recent_iterations or share_of_run(summary, drift.excess) >= LEAST_SHARE
    return drift if is_costly and stalled < _STALLS_PART * drift.excess else None


def _cure(row: RankRow, drift: Drift) -> str:
    if drift.after - drift.before < _ALIKE_PART * (drift.iter_time_after - drift.iter_time_before):
        return (
            "Other phases have grown too, so see whether the batches get larger, or the machine "
            "busier or shorter of memory."
        )
    if drift.is_gradual:
        lists = advice.growing_lists(row)
        return f"Look there for something that each step adds to and then goes through.{lists}"
    return "Look at what has changed there at that time."
