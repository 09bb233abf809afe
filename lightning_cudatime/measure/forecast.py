"""Estimates the time to the end of the run: what is still to do, times what each has taken."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Final, NamedTuple

from lightning_cudatime.model.phases import BACKWARD, ITERATION, OPTIMIZER, SECONDS, SYNC
from lightning_cudatime.model.schema import Progress, StageSnapshot

if TYPE_CHECKING:
    from lightning_cudatime.measure.session import Session

# What interrupts the main stage's iterations. Each has the hooks and checkpoints that follow it.
VALIDATION: Final = "validation"
EPOCH_END: Final = "epoch's end"

_CHANGED_PART = 0.15  # The recent iterations stand for those to come if they differ by this.


class ToDo(NamedTuple):
    """What an adapter knows of the rest of the run. Without an end, a count is `inf`."""

    stage: str
    step: int
    iterations: float
    epoch: int | None = None
    epochs: int | None = None
    epoch_ends: float = 0  # Those that have not begun, as for validations
    validations: float = 0
    validation_batches: float = 0  # In one
    validations_a_second: float = 0  # Where they go by the clock
    most_seconds: float = inf
    may_stop_early: bool = False


@dataclass
class _Mean:
    """Without the first, which has a warm-up, once there is a second."""

    count: int = 0
    sum: float = 0.0

    def add(self, seconds: float) -> None:
        self.count, self.sum = self.count + 1, seconds + self.sum * (self.count > 1)

    @property
    def value(self) -> float:
        return self.sum / max(self.count - 1, 1)


class Forecast:
    """Any thread may read it."""

    def __init__(self, session: Session) -> None:
        self._session, self._recorder = session, session.recorder
        self.to_do: Callable[[], ToDo | None] = lambda: None
        self._means = {VALIDATION: _Mean(), EPOCH_END: _Mean()}
        self._open: tuple[str, float] | None = None
        self._iteration = self._loader_start = self._evaluation = 0.0
        self.renewed_at = -inf

    def enter(self, interruption: str) -> None:
        self._open = interruption, self._recorder.age() * SECONDS

    def leave(self) -> None:
        if entered := self._open:
            self._open = None
            self._means[entered[0]].add(self._recorder.age() * SECONDS - entered[1])

    def renew(self, stages: Mapping[str, StageSnapshot]) -> Progress:
        """Takes the iterations' length from a snapshot, since working that out takes a while."""
        name, stage = next(iter(stages.items()), ("train", None))
        if stage and (steady := stage.iterations - stage.unsteady.warm_up_iterations) > 0:
            means = {
                phase: (total - stage.unsteady.sums.get(phase, 0)) / steady * SECONDS
                for phase, total in stage.device.items()
            }
            self._iteration = means[ITERATION] + _recent_change(stage)
            self._evaluation = means[ITERATION] - sum(
                means.get(it, 0) for it in (BACKWARD, OPTIMIZER, SYNC)
            )
            self._loader_start = _later_starts(stage)
            self.renewed_at = self._recorder.age() * SECONDS
        return self.progress() or Progress(self._session.tracer.next_step(name))

    def progress(self) -> Progress | None:
        if not (to_do := self.to_do()):
            return None
        seconds = min(self._seconds_for(to_do), to_do.most_seconds)
        left = to_do.iterations
        if self._iteration:
            left = min(left, seconds / self._iteration)
        return Progress(
            step=to_do.step,
            epoch=to_do.epoch,
            epochs=to_do.epochs,
            iterations_left=round(left) if left < inf else None,
            seconds_left=max(seconds, 0.0) if seconds < inf else None,
            may_stop_early=to_do.may_stop_early,
        )

    def seconds_left(self) -> float | None:
        return progress.seconds_left if (progress := self.progress()) else None

    def _seconds_for(self, to_do: ToDo) -> float:
        if not self._iteration or to_do.iterations == inf:
            return inf
        each = {name: mean.value for name, mean in self._means.items()}
        if not self._means[VALIDATION].count:
            each[VALIDATION] = to_do.validation_batches * self._evaluation
        seconds = to_do.iterations * self._iteration
        validations = to_do.validations + to_do.validations_a_second * seconds
        seconds += validations * each[VALIDATION] + to_do.epoch_ends * each[EPOCH_END]
        entered = self._open
        is_between_epochs = bool(entered and entered[0] == EPOCH_END)
        seconds += max(to_do.epoch_ends - (not is_between_epochs), 0) * self._loader_start
        if entered:
            seconds += max(each[entered[0]] - (self._recorder.age() * SECONDS - entered[1]), 0.0)
        return seconds


def _recent_change(stage: StageSnapshot) -> float:
    if not (stage.steady and stage.recent):
        return 0.0
    usual, recent = (
        sum(it.device for it in its.legs.values()) for its in (stage.steady, stage.recent)
    )
    return recent - usual if abs(recent - usual) >= _CHANGED_PART * usual else 0.0


def _later_starts(stage: StageSnapshot) -> float:
    """What a loader's start adds to an epoch. The first may be far longer, or outside the loop."""
    start = stage.loader_start
    if start.times < 2:
        return 0.0
    later = start.inside_iterations - stage.unsteady.first_loader_start * SECONDS
    return max(later, 0.0) / (start.times - 1)
