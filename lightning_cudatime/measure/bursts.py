"""Decides when the loop's stacks are worth a burst of samples, and takes it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain
from math import ceil
from typing import TYPE_CHECKING

from lightning_cudatime import _core
from lightning_cudatime.analysis.rule import LEAST_SHARE
from lightning_cudatime.measure.drift import drift_of
from lightning_cudatime.measure.sampler import Sampler
from lightning_cudatime.measure.steady import MOST_GROUPS
from lightning_cudatime.model.phases import COLUMNS, DATA, ITERATION, OPTIMIZER, SECONDS, WAITS
from lightning_cudatime.model.schema import Stall, Window
from lightning_cudatime.model.stacks import NO_SAMPLES, STALLS, USUAL, Stack, Usage

if TYPE_CHECKING:
    from lightning_cudatime.measure.session import Session

# The first burst waits for so many steady iterations, which the diagnosis needs undisturbed.
_LEAST_ITERATIONS, _LEAST_SECONDS = 8, 0.4
# A burst lasts for 250 samples. It covers three iterations, or as many as fit into a second.
_BURST_SECONDS, _BURST_ITERATIONS, _SECONDS_FOR_ITERATIONS = 0.25, 3, 1.0
# It gives up on a stall that has not come by then. Whatever happens, it ends a little later.
_SECONDS_FOR_A_STALL, _SECONDS_TO_SPARE = 1.5, 1.0
_MOST_TRIES = 3  # At a stall, or where another profiler has taken a burst over
_MOST_BURSTS = 12  # Of a stage, in a run of any length
# Stalls or the wait for workers are worth a look from this share of the time on, and a second stage
# from that one. Each is a little below what makes it a finding.
_WORTH_A_LOOK, _WORTH_A_STAGE = 0.05, 0.18
_SLOWER_FACTOR = 1.4  # A run that drifts is sampled again whenever it has slowed by this.
_STALL_FACTOR, _LEAST_STALL_SECONDS = 1.6, 4e-3  # Over the burst's median iteration
_MOST_STALLS_PART = 0.2
_SECONDS_BEFORE_A_STALL = 0.1  # The loop tells of an iteration at least this often.


@dataclass
class _Plan:
    """What has been sampled of one stage, and what is to be."""

    bursts: int = 0
    tries_for_stalls: int = 0
    next_try: float = 0.0
    iter_time: float = 0.0  # At the last burst
    has_seen_workers: bool = False
    due: _Burst | None = None


@dataclass
class _Burst:
    stage: str
    iter_time: float
    ahead: int  # How many batches the workers make in advance, if they are sampled too
    stall: Stall | None = None  # That it is to catch
    iterations: list[list[tuple[Stack, Usage]]] = field(default_factory=list)
    lengths: list[float] = field(default_factory=list)

    def is_near(self, step: int) -> bool:
        """Whether its stall, if that has a period, is about to come."""
        if not (self.stall and self.stall.period):
            return True
        lead = 3 + self.ahead + _SECONDS_BEFORE_A_STALL / self.iter_time
        return 1 < (self.stall.steps[0] - step) % self.stall.period <= lead or (
            self.stall.period <= lead
        )

    def stall_limit(self) -> float:
        median = sorted(self.lengths)[(len(self.lengths) - 1) // 2]
        usual = median if len(self.lengths) > 2 else 2 * self.iter_time
        return max(_STALL_FACTOR * usual, usual + _LEAST_STALL_SECONDS)

    def is_complete(self) -> bool:
        seconds, count = sum(self.lengths), len(self.lengths)
        if self.stall:
            least = self.iter_time + self.stall.excess / self.stall.count / 2
            has_caught = max(self.lengths) >= max(least, self.stall_limit())
            if not has_caught and seconds < self.patience():
                return False
        least_count = min(_BURST_ITERATIONS, ceil(_SECONDS_FOR_ITERATIONS / self.iter_time))
        return seconds >= _BURST_SECONDS and count >= least_count

    def has_enough(self) -> bool:
        """To stop early, where its loop does. A stall may come as the next epoch opens."""
        is_long = len(self.lengths) >= _BURST_ITERATIONS and sum(self.lengths) >= _BURST_SECONDS / 3
        return is_long and not self.stall

    def patience(self) -> float:
        return _SECONDS_FOR_A_STALL + (4 + self.ahead * bool(self.stall)) * self.iter_time


class Bursts:
    """All of it runs on the loop's thread, which alone can be sampled."""

    def __init__(self, session: Session) -> None:
        self._session, self._recorder = session, session.recorder
        self._sampler = Sampler(session.failures, session.whereabouts)
        self._plans: dict[str, _Plan] = defaultdict(_Plan)
        self._burst: _Burst | None = None
        self._is_paused = False
        self._aftermath = 0  # Iterations whose batches the sampled workers may have delayed

    @property
    def is_sampling(self) -> bool:
        return self._sampler.is_on

    @property
    def needs_each_iteration(self) -> bool:
        return bool((self._burst and not self._is_paused) or self._aftermath)

    def plan(self, stage: str, all_series: list[_core.Series]) -> None:
        """Looks for something to explain, in the loader that has taken the most time."""
        plan, own = self._plans[stage], [it for it in all_series if it.key[0] == stage]
        if plan.due or self._burst or plan.bursts == _MOST_BURSTS or not own:
            return
        series = max(own, key=_seconds)
        if stage != "train" and _seconds(series) < _WORTH_A_STAGE * sum(map(_seconds, all_series)):
            return
        session = self._session
        window, _ = session.steady_window(stage, [series])
        if not window or window.iterations < _LEAST_ITERATIONS:
            return
        iter_time = sum(times.device for times in window.legs.values())
        seconds = window.iterations * iter_time
        if seconds < _LEAST_SECONDS:
            return

        waits = _seconds(series, DATA) >= _WORTH_A_LOOK * seconds  # Not diluted by a compilation
        loaders = session.inputs[stage].input().loaders
        ahead = sum((it.num_workers or 0) * (it.prefetch_factor or 1) for it in loaders)
        groups = series.steady_groups(session.warm_up(series), MOST_GROUPS)
        drift = drift_of(groups, session.recent_window(series))
        now = drift.iter_time_after if drift else iter_time
        is_unseen = (stage, USUAL) not in session.stacks.samples and plan.bursts < _MOST_TRIES
        # The batches that workers make in advance may have hidden the first waits.
        is_starved = DATA in window.legs and window.legs[DATA].device >= LEAST_SHARE * iter_time
        lacks_workers = is_starved and ahead > 0 and not plan.has_seen_workers
        if is_unseen or lacks_workers or (drift and now >= _SLOWER_FACTOR * plan.iter_time):
            plan.due, plan.iter_time = _Burst(stage, now, ahead * (waits or is_starved)), now
            plan.has_seen_workers |= bool(plan.due.ahead)
        elif seconds >= plan.next_try and (stall := self._unexplained(stage, window, seconds)):
            plan.tries_for_stalls, plan.next_try = plan.tries_for_stalls + 1, 2 * seconds
            plan.due = _Burst(stage, now, ahead * (stall.leg == DATA), stall)

    def go_on(self, stage: str) -> None:
        """Call it at the same place in each iteration while that is needed, and else at times."""
        if (burst := self._burst) and burst.stage == stage:
            if self._is_paused:
                self.resume(stage)
                return
            burst.iterations.append(samples := self._sampler.take())
            burst.lengths.append(sum(usage.wall for _, usage in samples))
            if not self._sampler.is_on or burst.is_complete():
                self.finish(was_cut_off=not self._sampler.is_on)
        elif self._aftermath:
            self._aftermath -= 1
            self._recorder.set_sampling(self._aftermath > 0)
        elif not burst and (due := self._plans[stage].due) and due.is_near(self._recorder.step()):
            self._start(due)

    def resume(self, stage: str) -> None:
        """A loop of that stage starts. A burst outlasts its epoch, which may be one batch."""
        if not (burst := self._burst):
            return
        self._sampler.stop()
        self._is_paused = burst.stage != stage
        self._recorder.set_sampling(not self._is_paused)
        self._session.workers.sample(is_on=bool(burst.ahead) and not self._is_paused)
        if self._is_paused:  # Only training is sure to go on soon.
            is_over = burst.stage != "train" or burst.has_enough()
        else:
            is_over = not self._sampler.start(self._most_seconds(burst))
        if is_over:
            self.finish()

    def end_epoch(self) -> None:
        if self._burst and self._burst.has_enough():
            self.finish()

    def finish(self, *, was_cut_off: bool = False) -> None:
        """`was_cut_off` if the sampler has stopped within the last iteration."""
        burst, self._burst, self._is_paused = self._burst, None, False
        self._sampler.stop()
        self._sampler.take()
        if not burst:
            return
        self._aftermath = burst.ahead
        self._recorder.set_sampling(bool(burst.ahead))
        self._session.workers.sample(is_on=False)
        if not burst.lengths:
            return
        limit = burst.stall_limit()
        pairs = list(zip(burst.iterations, burst.lengths, strict=True))
        slow = [samples for samples, length in pairs if length >= limit and not _is_update(samples)]
        if slow:
            self._session.stacks.add((burst.stage, STALLS), len(slow), chain(*slow))
        # What comes often is part of the usual iteration, as it is in the marks.
        rare = slow if len(slow) <= _MOST_STALLS_PART * len(pairs) else []
        whole = burst.iterations[:-1] if was_cut_off else burst.iterations
        usual = [samples for samples in whole if not any(samples is it for it in rare)]
        if usual and not burst.stall:
            self._session.stacks.renew(burst.stage, NO_SAMPLES.plus(len(usual), chain(*usual)))

    def abandon(self) -> None:
        self._sampler.stop()
        self._recorder.set_sampling(False)

    def _start(self, burst: _Burst) -> None:
        if self._sampler.start(self._most_seconds(burst)):
            plan, self._burst = self._plans[burst.stage], burst
            plan.bursts, plan.due = plan.bursts + 1, None
            self._recorder.set_sampling(True)
            self._session.workers.sample(is_on=bool(burst.ahead))

    def _most_seconds(self, burst: _Burst) -> float:
        stall = burst.stall.excess / burst.stall.count if burst.stall else 0.0
        return burst.patience() + min(stall, _SECONDS_FOR_A_STALL) + _SECONDS_TO_SPARE

    def _unexplained(self, stage: str, window: Window, seconds: float) -> Stall | None:
        """Stalls that keep coming, in the user's code, and that no sample has yet."""
        caught = self._session.stacks.samples.get((stage, STALLS), NO_SAMPLES)
        if self._plans[stage].tries_for_stalls == _MOST_TRIES:
            return None
        for stall in window.stalls:
            seen = sum(usage.wall for it, usage in caught.stacks if it.phase == stall.leg)
            if (
                stall.kind in (None, "callback", "module")
                and stall.leg not in WAITS
                and stall.count > 1
                and stall.excess >= _WORTH_A_LOOK * seconds
                and seen < stall.excess / stall.count / 2
            ):
                guess = stall.steps[1] - stall.steps[0] if stall.count == 2 else None
                return replace(stall, period=stall.period or guess)
        return None


def _seconds(series: _core.Series, phase: str = ITERATION) -> float:
    return it[1] * SECONDS if (it := series.run.device.get(COLUMNS[phase])) else 0.0


def _is_update(samples: list[tuple[Stack, Usage]]) -> bool:
    """Under gradient accumulation, such an iteration is long and yet no stall."""
    in_update = sum(usage.wall for stack, usage in samples if stack.phase == OPTIMIZER)
    return 2 * in_update > sum(usage.wall for _, usage in samples)
