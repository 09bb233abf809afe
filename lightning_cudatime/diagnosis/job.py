"""One stage on all ranks: how long its iteration would take without any set of causes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from math import inf
from typing import NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import causes, legs
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.diagnosis.evidence import evidence_of
from lightning_cudatime.diagnosis.hidden_stragglers import with_readings
from lightning_cudatime.diagnosis.imbalance import Imbalance, find_imbalance
from lightning_cudatime.diagnosis.overlap import Overlap
from lightning_cudatime.diagnosis.ranks import (
    Rank,
    find_stragglers,
    least_waits,
    usual_rank,
)
from lightning_cudatime.diagnosis.stalls import Stalls
from lightning_cudatime.diagnosis.throttling import find_throttles
from lightning_cudatime.summary import Summary

# Only the slowest ranks can set the pace, so only so many stragglers and others are replayed.
MOST_REPLAYED = 4


class _Replayed(NamedTuple):
    rank: Rank
    overlap: Overlap
    seconds: float  # Its work, and the waits that no rank escapes
    straggling: Cause | None
    loader_period: float  # How often its workers deliver, if they are the limit, and else 0


class Job:
    def __init__(
        self, summary: Summary, stage: str, ranks: Sequence[Rank], stalls: dict[str, Stalls]
    ) -> None:
        self.summary, self.stage, self.ranks = summary, stage, ranks
        self.input = summary.stages[stage].input
        self.stragglers = find_stragglers(
            ranks, in_lockstep=stage == "train", sees_all_waits=summary.sees_all_waits
        )
        self.throttles = find_throttles(ranks)
        if stage == "train" and not summary.sees_all_waits and self._are_in_step():
            self.stragglers = with_readings(self.stragglers, ranks, summary, self.throttles)
        self.usual = usual_rank(ranks)
        self.slowest = self.stragglers[0].rank if self.stragglers else max(ranks, key=_work)
        self.is_complete = len(ranks) == summary.world_size and self._are_in_step()
        self.stalls = dict(stalls)
        # What a cause adds beyond any one rank's usual iteration
        self._extras: dict[Cause, float] = defaultdict(float)

        self._excess = self.stragglers[0].excess if self.stragglers else 0.0
        self._waits = least_waits(ranks)
        self.imbalance = self._set_imbalance_apart()
        self._replayed = self._replay()
        # The slowest rank that is no straggler, whose figures stand for those of all.
        self.typical, self.overlap = next(it[:2] for it in self._replayed if not it.straggling)
        self._book_extras()
        self.iter_time = self.period(())

    def causes(self) -> list[Cause]:
        """Those that all ranks share. Of two that would win the same, the simpler fix is first."""
        found = [stretch.cause for stretch in self.overlap.stretches]
        drains = [it for it in self.overlap.stretches if it.cause == causes.SYNCS]
        if drains:  # One that is only inferred yields to what was seen.
            found = [cause for cause in found if cause != causes.SYNCS]
            found.insert(len(found) if all(it.is_inferred for it in drains) else 0, causes.SYNCS)
        if self.imbalance and self.summary.sees_all_waits:  # Else a hidden wait may be what varies.
            found += [self.imbalance.cause, causes.CROWDING]
        # Two are parts of the transfer, and the launches get what is left at the end.
        left_out = [causes.PINNING, causes.PAGEABLE_SYNC, causes.LAUNCHES]
        left_out += [causes.COMMUNICATION] * (not self.is_complete)
        return [cause for cause in dict.fromkeys(found) if cause and cause not in left_out]

    def idles_in_step(self) -> bool:
        """By enough to be a finding."""
        gpu = self.overlap.evidence.gpu
        return gpu is not None and gpu.idle_in_step > limits.LEAST_SHARE * self.iter_time

    def why_unmeasured(self) -> str:
        """Why the kernels' time is not known."""
        if reason := self.typical.row.stages[self.stage].gpu_busy_reason:
            return reason
        if self.overlap.evidence.gpu:
            return "NCCL's kernels run beside backward, and count as busy too"
        if self.typical.window.gpu and self.typical.window.gpu.kernel_time is not None:
            return "a rank that waits for others there looks idle too"
        return "too few readings are of the latest iterations"

    def period(self, fixed: Collection[Cause]) -> float:
        """The steady `iter_time` without those causes."""
        ranks = [rank for rank in self._replayed if rank.straggling not in fixed]
        usual = max(rank.seconds - rank.overlap.gain(fixed) for rank in ranks)
        # Two stragglers on either side of a wait also wait for each other, until one is mended.
        is_mended = len(ranks) < len(self._replayed)
        usual += self._after_a_straggler(fixed) if is_mended else self._unexplained
        usual += sum(seconds for cause, seconds in self._extras.items() if cause not in fixed)
        if causes.INPUT not in fixed:
            usual = max(usual, *(rank.loader_period for rank in ranks))
        stalls = self.stalls.items()
        return usual + sum(it.seconds for name, it in stalls if Cause("stall", name) not in fixed)

    def workers_keep_up(self) -> bool:
        return all(rank.workers_keep_up() for rank in self.ranks)

    def pinning_lags(self) -> bool:
        return self.typical.pinning_lags()

    def worth(self, cause: Cause, fixed: Collection[Cause]) -> float:
        """What the cause costs once those are mended. The device's work on it is never free."""
        gain = self.period(fixed) - self.period({*fixed, cause})
        ranks = (rank for rank in self._replayed if rank.straggling not in fixed)
        if causes.INPUT not in fixed and any(rank.loader_period for rank in ranks):
            return gain  # It only shortens the wait for workers.
        on_device = min(
            sum(stretch.device for stretch in rank.overlap.of(cause)) for rank in self._replayed
        )
        return max(gain, on_device)

    def turns_behind(self, cause: Cause, gain: float) -> Imbalance | None:
        """The imbalance, if that is the better name for what the cause costs."""
        if not self.imbalance or cause != self.imbalance.cause or not self.summary.sees_all_waits:
            return None
        if cause == causes.INPUT and self.input.workers:  # More of them is the cure.
            return None
        waited = self.imbalance.seconds + self.imbalance.masked
        is_turns = cause == causes.IMBALANCE or waited >= limits.TURNS_PART * gain
        return self.imbalance if is_turns else None

    def _is_held_up_by_workers(self, rank: Rank) -> bool:
        fetch = rank.window.legs.get(legs.DATA)
        waited = fetch.exposed if fetch else 0.0
        return (
            self.input.workers > 0
            and not rank.workers_keep_up()
            and waited >= max(limits.LEAST_SHARE * rank.total, limits.LEAST_GAIN)
        )

    def _are_in_step(self) -> bool:
        counts = {
            row.iterations + row.dropped for row in (it.row.stages[self.stage] for it in self.ranks)
        }
        means = [rank.total + rank.stalled() for rank in self.ranks]
        agree = len(counts) == 1 or max(means) <= limits.IN_STEP_FACTOR * min(means)
        return agree or self.stage != "train"

    def _set_imbalance_apart(self) -> Imbalance | None:
        """Leaves those waits that no rank escapes, even when it is the last."""
        if len(self.ranks) == 1 or not self.is_complete:
            return None
        least = sum(self._waits.values())
        shared = least if self.stragglers else self.slowest.waits
        imbalance = find_imbalance(self.ranks, shared, next(iter(self.stragglers), None))
        scale = min((shared - imbalance.seconds) / least, 1) if least else 0
        self._waits = {name: seconds * scale for name, seconds in self._waits.items()}
        return imbalance

    def _starved(self, rank: Rank) -> float:
        return max(min(rank.starved_beside(self.usual), rank.work - self.usual.work), 0.0)

    def _replay(self) -> list[_Replayed]:
        usual_work = self.slowest.work - self._excess
        slow = {it.rank: usual_work + it.excess for it in self.stragglers}
        others = sorted((rank for rank in self.ranks if rank not in slow), key=_work, reverse=True)
        # What looks like the others' work includes their hidden wait for the straggler.
        most = inf if self.summary.sees_all_waits else usual_work
        work = slow | {rank: min(rank.work - self._starved(rank), most) for rank in others}
        return [
            _Replayed(
                rank,
                overlap := self._overlap(rank),
                work[rank] + sum(self._waits.values()) + overlap.uncovered,
                Cause("straggler", rank.row.rank) if rank in slow else None,
                rank.total if self._is_held_up_by_workers(rank) else 0.0,
            )
            for rank in [*list(slow)[: MOST_REPLAYED + 1], *others[:MOST_REPLAYED]]
        ]

    def _overlap(self, rank: Rank) -> Overlap:
        evidence = evidence_of(rank, self.summary, self.stage, self.throttles.get(rank))
        return Overlap(rank.window, self._waits, evidence)

    def _book_extras(self) -> None:
        rest = self.slowest.total - max(rank.seconds for rank in self._replayed)
        if self.imbalance:
            self._extras[self.imbalance.cause] += self.imbalance.seconds
            rest -= self.imbalance.seconds
        if self.imbalance and not self.stragglers:
            self._extras[causes.CROWDING] = max(min(self._starved(self.slowest), rest), 0.0)
            rest -= self._extras[causes.CROWDING]
        self._unexplained = rest
        if any(rank.window.has_bursts for rank in self.ranks) and legs.GRADIENT_SYNC in self.stalls:
            self._extras[causes.INPUT] += self.stalls.pop(legs.GRADIENT_SYNC).seconds
        # The longest waits for a loader that is slow anyway, unless they are a finding themselves
        whole, fetches = self.typical.total, self.stalls.get(legs.DATA)
        is_slow = self.typical.time_in([legs.DATA]) >= limits.LARGE_SHARE * whole
        if is_slow and fetches and fetches.seconds < limits.LARGE_SHARE * (whole + fetches.seconds):
            self._extras[causes.INPUT] += self.stalls.pop(legs.DATA).seconds

    def _after_a_straggler(self, fixed: Collection[Cause]) -> float:
        imbalance = self.imbalance
        return imbalance.masked if imbalance and imbalance.cause not in fixed else 0.0


def _work(rank: Rank) -> float:
    return rank.work
