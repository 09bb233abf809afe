"""One stage on all ranks: how long its iteration would take without any set of causes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from math import inf
from typing import NamedTuple

from lightning_cudatime.analysis import causes
from lightning_cudatime.analysis.causes import Cause
from lightning_cudatime.analysis.claims import claims_on
from lightning_cudatime.analysis.gpu_time import Evidence, gpu_time
from lightning_cudatime.analysis.leads import is_quick_to_launch
from lightning_cudatime.analysis.places import Place, place_in
from lightning_cudatime.analysis.ranks import Rank, usual_rank
from lightning_cudatime.analysis.replay import Replay
from lightning_cudatime.analysis.rule import LARGE_SHARE, Explanation, loop_time
from lightning_cudatime.analysis.rules.imbalance import Turns, find_turns
from lightning_cudatime.analysis.rules.input_bound import is_held_up_by_workers
from lightning_cudatime.analysis.rules.stall import pool_stalls
from lightning_cudatime.analysis.rules.straggler import MOST_REPLAYED, find_stragglers
from lightning_cudatime.analysis.rules.throttled import find_throttles
from lightning_cudatime.analysis.rules.transfer_bound import pinned_copy_time
from lightning_cudatime.analysis.traces.traced import Traced
from lightning_cudatime.model.phases import BACKWARD, DATA, GRADIENT_SYNC, WAITS
from lightning_cudatime.model.schema import UNKNOWN_STEP, Finding, Summary
from lightning_cudatime.model.stacks import USUAL
from lightning_cudatime.words import duration

# Ranks train in step. Rows whose iterations differ by more than this factor are of different times.
_IN_STEP_FACTOR = 1.1


class _Replayed(NamedTuple):
    replay: Replay
    seconds: float  # The rank's work, and the waits that no rank escapes
    straggling: Cause | None
    loader_period: float  # How often its workers deliver, if they are the limit, and else 0


class Job:
    """What a rule is shown. Times are seconds of the usual iteration.

    Attributes:
        summary, stage, input: The whole summary, this stage's name, and its loaders' settings.
        on_gpu: Whether the device's clock is a GPU's, which may hide the host's work.
        iter_time: The steady iteration's length, with stalls.
        ranks: Each `Rank` that has enough steady iterations. Its `time_in` is the device's time.
        typical: The slowest of them that is no straggler, whose figures stand for those of all.
        replay: That rank's segments, and the evidence beyond its marks.
        is_complete: Whether every rank is there, with figures of the same time.
    """

    def __init__(
        self, summary: Summary, stage: str, ranks: Sequence[Rank], whole: Job | None = None
    ) -> None:
        """For the recent iterations, `whole` is the job of all steady ones."""
        self.summary, self.stage, self.ranks, self.whole = summary, stage, ranks, whole
        self.input = summary.stages[stage].input
        self.on_gpu = summary.clock == "cuda"
        self.cores = min(rank.row.cores for rank in ranks)  # For each device
        self.is_in_step = self._find_if_in_step()
        self.is_complete = len(ranks) == summary.world_size and self.is_in_step
        self.throttles = find_throttles(ranks)
        self.stragglers = find_stragglers(self)
        self.straggling = {it.cause for it in self.stragglers}
        self.usual = usual_rank(ranks)
        self._by_work = sorted(ranks, key=lambda rank: -rank.work)
        self.slowest = self.stragglers[0].rank if self.stragglers else self._by_work[0]
        # Stalls are too rare to be judged by a short window.
        self.stalls = pool_stalls(summary, stage, whole.ranks if whole else ranks)
        # What a cause adds beyond any one rank's usual iteration
        self._extras: dict[Cause, float] = defaultdict(float)

        # In each of the waits, what even the rank that waits least has to
        self._waits = {name: min(rank.time_in([name]) for rank in ranks) for name in WAITS}
        self.turns = self._set_turns_apart()
        self._replayed = self._replay_the_slowest()
        self.replay = next(it.replay for it in self._replayed if not it.straggling)
        self.typical = self.replay.rank
        self._add_extras()
        self._periods: dict[frozenset[Cause], float] = {}
        self.iter_time = self.period(())

    def causes(self) -> list[Cause]:
        """Those that all ranks share. Of two that would win the same, the simpler fix is first."""
        found = [segment.cause for segment in self.replay.segments]
        found.sort(key=lambda cause: cause != causes.SYNCS)
        if self.turns and self.summary.sees_all_waits:  # Else a hidden wait may be what varies.
            found += [self.turns.cause, causes.CROWDING]
        # Two are parts of the transfer, and the launches get what is left at the end.
        left_out = [causes.PINNING, causes.PAGEABLE_SYNC, causes.LAUNCHES]
        left_out += [causes.COMMUNICATION] * (not self.is_complete)
        return [cause for cause in dict.fromkeys(found) if cause and cause not in left_out]

    def period(self, fixed: Collection[Cause]) -> float:
        """The steady `iter_time` without those causes."""
        if (known := frozenset(fixed)) not in self._periods:
            self._periods[known] = self._period(known)
        return self._periods[known]

    def _period(self, fixed: Collection[Cause]) -> float:
        ranks = [rank for rank in self._replayed if rank.straggling not in fixed]
        usual = max(rank.seconds - rank.replay.gain(fixed) for rank in ranks)
        # Two stragglers on either side of a wait also wait for each other, until one is mended.
        if len(ranks) == len(self._replayed):
            usual += self._unexplained
        usual += sum(seconds for cause, seconds in self._extras.items() if cause not in fixed)
        if causes.INPUT not in fixed:
            usual = max(usual, *(rank.loader_period for rank in ranks))
        stalls = self.stalls.items()
        return usual + sum(it.seconds for name, it in stalls if Cause("stall", name) not in fixed)

    def worth(self, cause: Cause, fixed: Collection[Cause]) -> float:
        """What the cause costs once those are mended. The device's work on it is never free."""
        gain = self.period(fixed) - self.period({*fixed, cause})
        ranks = (rank for rank in self._replayed if rank.straggling not in fixed)
        if causes.INPUT not in fixed and any(rank.loader_period for rank in ranks):
            return gain  # It only shortens the wait for workers.
        on_device = min(sum(it.device for it in rank.replay.of(cause)) for rank in self._replayed)
        return max(gain, on_device)

    def place(
        self, phases: Collection[str], hook: str | None = None, rank: Rank | None = None
    ) -> Place:
        """Where the host is in those phases of the usual iteration, by default the typical rank."""
        return place_in((rank or self.typical).row.profile(self.stage, USUAL), phases, hook)

    def traced_waits(self) -> Traced | None:
        """The run's traces, where they show waits for other ranks that the marks cannot."""
        is_needed = self.stage == "train" and not (self.summary.sees_all_waits or self.whole)
        traced = Traced.of_run(self.summary) if is_needed else None
        return traced if traced and traced.trace.steps else None

    def untraced(self, traced: Traced, wait: float) -> float:
        """What such a wait in a traced step takes of an iteration. Tracing slows only the host."""
        if traced.trace.card:
            room = self.iter_time - min(it.usual.compute for it in traced.traces)
            return max(min(wait, room), 0.0)
        return wait * min(self.iter_time / traced.span, 1.0)

    def phase_in_doubt(self) -> str | None:
        """An unclear phase spoils predictions only if a lead from backward could hide anything."""
        backward = self.typical.phases.get(BACKWARD)
        has_lead = self.on_gpu and backward and is_quick_to_launch(backward)
        return self.replay.unclear_phase() if has_lead else None

    def finding(
        self,
        kind: str,
        explanation: Explanation,
        seconds: float,
        predicted: float | None = None,
        *,
        iterations: int | None = None,
    ) -> Finding:
        """Makes one that costs each iteration so many `seconds`.

        Args:
            predicted: The iteration's time after the change, if that is known.
            iterations: How many it is paid in, if those are not this job's.
        """
        text, evidence = explanation.text, {"iter_time": self.iter_time, **explanation.evidence}
        if self.whole and iterations is None:
            evidence["recent_iterations"] = self.slowest.window.iterations
            text = f"The run has slowed to {duration(self.iter_time)} an iteration. {text}"
        if predicted is not None:
            text += f" {explanation.outlook} {duration(predicted)} an iteration in place of "
            text += f"{duration(self.iter_time)}."
        whole = self.whole or self
        steady_time = whole.iter_time * whole.slowest.window.iterations
        weight = min(steady_time / (loop_time(self.summary) or 1), 1)
        return Finding(
            kind=kind,
            stage=self.stage,
            rank=explanation.rank,
            phase=explanation.phase,
            cost=seconds * (iterations or self.slowest.window.iterations),
            share=seconds / self.iter_time * weight if seconds else 0.0,
            counted_in=None,
            predicted_iter_time=predicted,
            message=text,
            evidence=evidence,
        )

    def _find_if_in_step(self) -> bool:
        rows = (rank.row.stages[self.stage] for rank in self.ranks)
        counts = {row.iterations + row.dropped for row in rows}
        means = [rank.total + rank.stalled() for rank in self.ranks]
        agree = len(counts) == 1 or max(means) <= _IN_STEP_FACTOR * min(means)
        return agree or self.stage != "train"

    def _set_turns_apart(self) -> Turns | None:
        """Leaves those waits that no rank escapes, even when it is the last."""
        if len(self.ranks) == 1 or not self.is_complete:
            return None
        least = sum(self._waits.values())
        shared = least if self.stragglers else self.slowest.waits
        turns = find_turns(self.ranks, shared, next(iter(self.stragglers), None))
        scale = min((shared - turns.seconds) / least, 1) if least else 0
        self._waits = {name: seconds * scale for name, seconds in self._waits.items()}
        return turns

    def _starved(self, rank: Rank) -> float:
        return max(min(rank.starved_beside(self.usual), rank.work - self.usual.work), 0.0)

    def _replay_the_slowest(self) -> list[_Replayed]:
        usual_work = self.slowest.work - (self.stragglers[0].excess if self.stragglers else 0.0)
        slow = {it.rank: usual_work + it.excess for it in self.stragglers}
        others = [rank for rank in self._by_work if rank not in slow]
        # What looks like the others' work includes their hidden wait for the straggler.
        most = inf if self.summary.sees_all_waits else usual_work
        work = slow | {rank: min(rank.work - self._starved(rank), most) for rank in others}
        return [
            _Replayed(
                replay := Replay(rank, self._waits, self._evidence(rank)),
                work[rank] + sum(self._waits.values()) + replay.uncovered,
                Cause("straggler", rank.row.rank) if rank in slow else None,
                rank.total if self.input.workers and is_held_up_by_workers(rank) else 0.0,
            )
            for rank in [*list(slow)[: MOST_REPLAYED + 1], *others[:MOST_REPLAYED]]
        ]

    def _evidence(self, rank: Rank) -> Evidence:
        if not self.on_gpu:
            return Evidence(claims=claims_on(self, rank))
        return Evidence(
            on_gpu=True,
            claims=claims_on(self, rank),
            step=self.summary.step_settings if self.stage == "train" else UNKNOWN_STEP,
            gpu=gpu_time(rank, self.summary),
            pinned_copy=pinned_copy_time(rank, self.input),
        )

    def _add_extras(self) -> None:
        rest = self.slowest.total - max(rank.seconds for rank in self._replayed)
        if self.turns:
            self._extras[self.turns.cause] += self.turns.seconds
            rest -= self.turns.seconds
        if self.turns and not self.stragglers:
            self._extras[causes.CROWDING] = max(min(self._starved(self.slowest), rest), 0.0)
            rest -= self._extras[causes.CROWDING]
        self._unexplained = rest
        if any(rank.window.has_bursts for rank in self.ranks) and GRADIENT_SYNC in self.stalls:
            self._extras[causes.INPUT] += self.stalls.pop(GRADIENT_SYNC).seconds
        # The longest waits for a loader that is slow anyway, unless they are a finding themselves
        whole, fetches = self.typical.total, self.stalls.get(DATA)
        is_slow = self.typical.time_in([DATA]) >= LARGE_SHARE * whole
        if is_slow and fetches and fetches.seconds < LARGE_SHARE * (whole + fetches.seconds):
            self._extras[causes.INPUT] += self.stalls.pop(DATA).seconds
