"""Works out what a Trainer has still to do. It only reads counters, so any thread may."""

from __future__ import annotations

from math import ceil, inf
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_cudatime.integrations.lightning.namespaces import package_of
from lightning_cudatime.integrations.lightning.trainer import loop_of, validates_by_the_clock
from lightning_cudatime.measure.forecast import EPOCH_END, ToDo
from lightning_cudatime.model.phases import EVALUATIONS
from lightning_cudatime.private_names import IF_PRESENT

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

    from lightning_cudatime.measure.session import Session


class _Place(NamedTuple):
    epoch: int
    batch: int  # How many of that epoch are done


class Schedule:
    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer: Any = trainer
        self._session, self._forecast = session, session.forecast
        self._epoch: int | None = None  # That is under way, or has last ended
        self._is_in_epoch = False
        self._length = inf  # Of the last whole epoch, for a loader that has none
        self._first: tuple[int, int] | None = None  # The counts of batches and steps at the start
        kinds, callbacks = package_of(trainer).callbacks, trainer.callbacks  # type: ignore[attr-defined]
        self._clocks = [it for it in callbacks if isinstance(it, kinds.Timer)]
        self._may_stop = any(isinstance(it, kinds.EarlyStopping) for it in callbacks)

    def start_epoch(self) -> None:
        self._forecast.leave()
        self._epoch, self._is_in_epoch = self._trainer.current_epoch, True
        self._first = self._first or (self._batches.total.processed, self._trainer.global_step)

    def end_epoch(self) -> None:
        self._is_in_epoch = False
        self._length = self._batches.current.processed or inf
        self._forecast.enter(EPOCH_END)

    def to_do(self) -> ToDo | None:
        if stage := EVALUATIONS.get(self._session.identity.method):
            return self._of_an_evaluation(stage)
        if self._epoch is None:
            return None
        trainer, is_in_epoch = self._trainer, self._is_in_epoch
        length = (
            trainer.num_training_batches if trainer.num_training_batches < inf else self._length
        )
        now = (
            _Place(self._epoch, self._batches.current.processed)
            if is_in_epoch
            else _Place(self._epoch + 1, 0)
        )
        epochs = trainer.max_epochs if trainer.max_epochs not in (None, -1) else None
        to_come = inf if epochs is None else epochs - now.epoch
        left = max(to_come * length - now.batch, 0) if to_come > 0 else 0
        left = min(left, self._batches_for_the_steps(now, length))
        clocks = (it.time_remaining() for it in self._clocks)
        to_do = ToDo(
            stage="train",
            step=self._session.tracer.next_step("train"),
            iterations=left,
            epoch=self._epoch,
            epochs=epochs,
            most_seconds=min((it for it in clocks if it is not None), default=inf),
            may_stop_early=self._may_stop,
        )
        if left == inf:
            return to_do
        ends = max(ceil((now.batch + left) / length), bool(is_in_epoch or left))
        return self._with_validations(to_do._replace(epoch_ends=ends), now, length)

    @property
    def _batches(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    def _batches_for_the_steps(self, now: _Place, length: float) -> float:
        trainer = self._trainer
        if trainer.max_steps in (None, -1):
            return inf
        steps, window = (
            max(trainer.max_steps - trainer.global_step, 0),
            trainer.accumulate_grad_batches,
        )
        if not trainer.lightning_module.automatic_optimization:  # Each optimizer's step counts.
            batches, first_step = self._first or (0, 0)
            done = trainer.global_step - first_step
            return ceil(steps * (self._batches.total.processed - batches) / done) if done else inf
        if length == inf or not steps:
            return max(steps * window - now.batch % window, 0)
        # An epoch's last batch makes a step too.
        each = ceil(length / window)
        epochs, rest = divmod(
            steps + (ceil(now.batch / window) if now.batch >= length else now.batch // window), each
        )
        return epochs * length + rest * window - now.batch  # type: ignore[no-any-return]

    def _with_validations(self, to_do: ToDo, now: _Place, length: float) -> ToDo:
        trainer, left = self._trainer, to_do.iterations
        batches = trainer.num_val_batches
        if not trainer.enable_validation:
            return to_do
        to_do = to_do._replace(validation_batches=sum(it for it in batches if it < inf))
        if validates_by_the_clock(trainer):
            seconds = None
            with IF_PRESENT:
                seconds = trainer._val_check_time_interval
            return to_do._replace(validations_a_second=1 / seconds if seconds else 0)
        every, gap = trainer.check_val_every_n_epoch, trainer.val_check_batch or inf
        # A batch that is not yet completed still has its validation to come.
        pending = (
            self._batches.current.processed - self._batches.current.completed
        ) * self._is_in_epoch
        if every is None and gap < inf:
            done = self._batches.total.processed
            return to_do._replace(validations=(done + left) // gap - (done - pending) // gap)
        gap = gap if gap < inf else length
        if gap == inf:
            return to_do

        def until(epoch: int, batch: float) -> float:
            is_due = (epoch + 1) % (every or 1) == 0
            return (
                epoch // (every or 1) * (length // gap if length < inf else 0)
                + batch // gap * is_due
            )

        more, batch = divmod(now.batch + left, length) if length < inf else (0, now.batch + left)
        count = until(now.epoch + int(more), batch) - until(now.epoch, now.batch - pending)
        return to_do._replace(validations=count)

    def _of_an_evaluation(self, stage: str) -> ToDo:
        trainer = self._trainer
        name = {"validation": "val"}.get(stage, stage)
        batches = getattr(trainer, f"num_{name}_batches")
        done = loop_of(trainer, stage).batch_progress.current.processed
        return ToDo(stage, done, max(sum(batches) - done, 0) if batches else inf)
