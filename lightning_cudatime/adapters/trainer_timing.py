"""Connects what a Trainer does to one rank's marks, and to the rows that it logs per step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_cudatime import _core
from lightning_cudatime.adapters.publishing import Publisher
from lightning_cudatime.engine.run import Run
from lightning_cudatime.failures import warn
from lightning_cudatime.options import Options
from lightning_cudatime.phases import NAMES, Loader, Stage
from lightning_cudatime.probes import actions, of_trainer, trainer_taps
from lightning_cudatime.probes.actions import Activity
from lightning_cudatime.probes.taps import Listener, Tap, Watch, keep_until
from lightning_cudatime.summary import Payer

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# How many batches each evaluation loader has run: the x-axis of its rows.
BatchCounts = Counter[tuple[Stage, Loader]]

_Listeners = tuple[Sequence[Listener | None], Sequence[Listener | None]]


class TrainerTiming:
    """The marker's listeners are native and cannot raise. All others are behind the fuse."""

    def __init__(
        self,
        callback: object,
        trainer: Trainer,
        options: Options,
        run: Run,
        publisher: Publisher,
        batch_counts: BatchCounts,
    ) -> None:
        self._callback, self._trainer, self._run = callback, trainer, run
        self._publisher = publisher
        self._batch_counts = batch_counts
        self._on_step = options.on_step
        self._instruments = instruments = run.instruments
        self._recorder, self._fuse = instruments.recorder, instruments.fuse
        self._marker = marker = _core.Marker(self._recorder, NAMES)
        self._finish_training_batch = marker.finish_training_batch
        self._take_batches = marker.take_batches
        self._fuse.on_blow = marker.abandon_loop
        self._own_time = instruments.host_calls.watch(Payer("callback", type(callback).__name__))
        self._step_taps = instruments.attached.enter_context(ExitStack())
        self._loop_taps = instruments.attached.enter_context(ExitStack())
        self._logger_step = of_trainer.logger_step_getter(trainer)
        self._row_interval = 0  # 0 where no rows are written
        self._in_training_loop = False
        self._heard: set[Activity | None] = set()
        self.finish_batch = self._fuse.protect(self._finish_batch)

    def attach(self) -> None:
        trainer, instruments = self._trainer, self._instruments
        instruments.find_peak_flops = partial(of_trainer.peak_flops, trainer)
        instruments.validation_schedule = of_trainer.validation_schedule(trainer)
        self._run.before_errand = self._fuse.protect(self._note_settings)
        instruments.attach()
        for taps in (
            trainer_taps.tap_profiler(trainer, self._watch, self._fuse),
            trainer_taps.tap_calls_without_action(trainer, self._watch),
        ):
            keep_until(instruments.attached, taps)

    def enter_evaluation(self, stage: Stage) -> None:
        self._enter_loop(stage)
        self._marker.start_loader()
        on_start = self._marker.start_loader_in_fetch
        keep_until(self._loop_taps, trainer_taps.tap_evaluation_loaders(self._trainer, on_start))

    def finish_epoch(self, stage: Stage) -> None:
        self._instruments.wait_for_device()
        if self._row_interval:
            for series, batches in self._batch_counts.items():
                if series[0] == stage:
                    self._recorder.cut_row(series, batches - 1)
        self.write_rows()
        self._note_settings()
        for activity in actions.unheard_activities(self._heard):
            self._heard.add(activity)
            warn(
                f"this release of Lightning does not tell its profiler of the "
                f"{activity.name.lower()} under a known name. Its time is in another phase."
            )

    def close(self) -> None:
        self.write_rows()
        self._note_step_settings()

    def write_rows(self) -> None:
        for row in self._instruments.look():
            self._publisher.write_row(row)

    def _finish_batch(self, stage: Stage, loader: Loader, batch: Any) -> None:
        if stage != "train":  # A tap finishes a training batch, ahead of the first callback.
            if self._trainer.sanity_checking:
                return
            if self._marker.finish_batch(loader):
                self._finish_evaluation_batch(stage, loader)
        if batches := self._take_batches():
            self._instruments.work.count((stage, loader), batch, batches)
        elif batches is None:
            raise RuntimeError(
                f"a {stage} batch ended that the profiler found at setup was not told of"
            )

    def _finish_evaluation_batch(self, stage: Stage, loader: Loader) -> None:
        step = self._batch_counts[stage, loader]
        self._batch_counts[stage, loader] += 1
        self._recorder.set_step(step)
        if self._row_interval and (step + 1) % self._row_interval == 0:
            self._recorder.end_row(step)
        if self._instruments.age() >= self._instruments.next_look:
            self.write_rows()
            self._run.keep_summary_current()

    def _note_settings(self) -> None:
        """Some show only once a step has logged its values."""
        if not self._instruments.hider_of_waits:
            self._instruments.hider_of_waits = of_trainer.hider_of_waits(self._trainer)
        self._note_step_settings()

    def _note_step_settings(self) -> None:
        if self._instruments.is_cuda and self._trainer.state.fn == "fit":
            self._instruments.step_settings = of_trainer.step_settings(self._trainer)

    def _watch(
        self, activity: Activity | None = None, payer: Payer | None = None, name: str = ""
    ) -> Watch:
        """A payer's call lies inside the activity, so that it is booked to the right phase."""
        self._heard.add(activity)
        on_start, on_stop = self._listeners().get(activity, ((), ())) if activity else ((), ())
        enter, leave = self._instruments.host_calls.listeners(payer) if payer else (None, None)
        return Watch([*on_start, enter], [leave, *on_stop], name)

    def _listeners(self) -> dict[Activity, _Listeners]:
        marker, step, protect = self._marker, self._marker.step, self._fuse.protect
        gradients = self._instruments.gradients

        def among_ranks(listener: Listener) -> Listener | None:
            return protect(listener) if self._instruments.place.world_size > 1 else None

        start_backward = [step.start_backward, among_ranks(gradients.start_backward)]
        stop_backward = [among_ranks(gradients.stop_backward), step.expect_update]
        start_update: Listener = step.start_update
        if self._trainer.strategy.handles_gradient_accumulation:
            start_update = protect(self._start_update_unless_accumulating)
        leave_loop = protect(self._leave_loop)
        return {
            Activity.TRAINING_LOOP: (
                [protect(self._enter_training)],
                [protect(self._leave_training)],
            ),
            Activity.VALIDATION_ZERO_GRAD: ([marker.end_iteration], []),
            Activity.VALIDATION_IN_FIT: ([leave_loop], [protect(self._continue_training)]),
            Activity.BROADCAST: ([marker.start_broadcast], []),
            Activity.FETCH: ([marker.start_fetch], [marker.stop_fetch]),
            Activity.TRANSFER: ([marker.start_transfer], [marker.stop_transfer]),
            Activity.AUGMENT: ([marker.start_augment], []),
            Activity.BATCH_START_HOOK: ([marker.start_batch_hook], []),
            Activity.STEP: (
                [among_ranks(gradients.start_step), marker.start_step],
                [marker.stop_step],
            ),
            Activity.TRAINING_STEP_METHOD: ([step.start_forward], []),
            Activity.BUFFER_BROADCAST: ([marker.start_buffer_broadcast], [marker.resume_step]),
            Activity.BEFORE_BACKWARD_HOOK: (start_backward, []),
            Activity.AFTER_BACKWARD_HOOK: (stop_backward, []),
            Activity.MANUAL_BACKWARD: (start_backward, stop_backward),
            Activity.MANUAL_OPTIMIZER_STEP: ([step.expect_update], [step.start_forward]),
            Activity.MANUAL_CLOSURE: ([step.start_closure], [step.start_update]),
            Activity.BEFORE_OPTIMIZER_STEP_HOOK: ([start_update], []),
            Activity.TRAIN_BATCH_END_HOOK: ([protect(self._before_train_batch_end_hook)], []),
            Activity.LAST_TRAIN_BATCH_END_HOOK: ([], [protect(self._after_train_batch_end_hooks)]),
            Activity.EVALUATION_END_HOOK: ([leave_loop], []),
        }

    def _enter_loop(self, stage: Stage) -> None:
        trainer, instruments = self._trainer, self._instruments
        has_readers = self._on_step and trainer.is_global_zero and bool(trainer.loggers)
        self._row_interval = trainer.log_every_n_steps * has_readers  # type: ignore[attr-defined]
        self._note_settings()
        instruments.validation_schedule = of_trainer.validation_schedule(trainer)
        inputs = instruments.enter_loop(stage, of_trainer.active_loaders(trainer))
        inputs.has_hook = actions.overrides(trainer, "on_before_batch_transfer")
        inputs.cast_for = of_trainer.precision_that_casts_batches(trainer)
        iterators = partial(of_trainer.active_iterators, trainer)
        see = instruments.input_fuse.protect(lambda batch, *_, **__: inputs.see(batch, iterators))
        _replace(self._loop_taps, trainer_taps.tap_batches(trainer, see))
        self._marker.enter_loop(stage, actions.overrides(trainer, "on_after_batch_transfer"))

    def _leave_loop(self) -> None:
        self._loop_taps.close()
        self._marker.leave_loop()

    def _enter_training(self) -> None:
        # The Tuner runs this loop with the callbacks taken out.
        self._in_training_loop = of_trainer.has_callback(self._trainer, self._callback)
        _replace(self._step_taps, trainer_taps.tap_step(self._trainer, self._watch))
        self._instruments.gradients.follow(of_trainer.ddp_model(self._trainer))
        self._continue_training()
        self._marker.start_loader()
        self._marker.start_fetch()

    def _continue_training(self) -> None:
        if self._in_training_loop:
            self._enter_loop("train")

    def _leave_training(self) -> None:
        self._in_training_loop = False
        self._leave_loop()

    def _start_update_unless_accumulating(self) -> None:
        """DeepSpeed has the optimizer's hooks run in every batch."""
        if not of_trainer.only_accumulates(self._trainer):
            self._marker.step.start_update()

    def _before_train_batch_end_hook(self) -> None:
        """Acts ahead of the first callback, so that all of them find the live values."""
        instruments = self._instruments
        if self._finish_training_batch() and instruments.age() >= instruments.next_look:
            with self._own_time:
                self.write_rows()
                if self._on_step:
                    measured = self._recorder.latest(("train", None))
                    self._publisher.show_live(
                        measured or self._recorder.host_so_far(),
                        from_run_clock=bool(measured) or not instruments.is_cuda,
                    )
                self._run.keep_summary_current()

    def _after_train_batch_end_hooks(self) -> None:
        """Lightning writes its own row next, under the same conditions."""
        self._recorder.set_step(step := self._logger_step())
        interval, trainer = self._row_interval, self._trainer
        is_due = interval and ((step + 1) % interval == 0 or trainer.should_stop)
        if is_due and not of_trainer.only_accumulates(trainer):
            self._recorder.end_row(step)


def _replace(stack: ExitStack, taps: Iterable[Tap]) -> None:
    stack.close()
    keep_until(stack, taps)
