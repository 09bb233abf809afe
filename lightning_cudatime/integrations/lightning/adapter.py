"""One call of a Trainer's `fit`, `validate`, `test` or `predict`: what is logged, and when."""

from __future__ import annotations

import logging
import multiprocessing
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_cudatime.distributed.group import Group
from lightning_cudatime.failures import LOGGING, THE_REST, TIMING, Failures, warn
from lightning_cudatime.integrations.lightning import trainer as of_trainer
from lightning_cudatime.integrations.lightning.events import TrainerEvents
from lightning_cudatime.integrations.lightning.namespaces import package_of
from lightning_cudatime.integrations.lightning.publishing import Publisher
from lightning_cudatime.integrations.patches import ErrorPatch
from lightning_cudatime.model.phases import EVALUATIONS, SeriesKey
from lightning_cudatime.model.schema import Summary
from lightning_cudatime.options import Options
from lightning_cudatime.private_names import IF_PRESENT
from lightning_cudatime.running.run import Plan, Run, start_run

if TYPE_CHECKING:
    from pytorch_lightning import Callback, Trainer

# Some settings show only once a step has logged its values, and the live summary needs them.
_NANOSECONDS_BETWEEN_SETTINGS = 5 * 10**9


class TrainerAdapter:
    @classmethod
    def start(
        cls,
        callback: Callback,
        trainer: Trainer,
        method: str,
        options: Options,
        steps: Counter[SeriesKey],
        failures: Failures,
    ) -> TrainerAdapter | None:
        group = Group(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        log = logging.getLogger(package_of(trainer).__name__)
        directory = partial(of_trainer.directory_for_runs, trainer)
        model, broadcast = trainer.lightning_module, trainer.strategy.broadcast
        plan = Plan(method, group, options, model, log, broadcast, directory, steps)
        if adapter := start_run(plan, partial(cls, callback, trainer), failures):
            failures.run(TIMING, adapter._attach_timing)
            failures.run(LOGGING, adapter._publisher.attach)
            failures.run(THE_REST, adapter._hear_exceptions)
        return adapter

    def __init__(self, callback: Callback, trainer: Trainer, run: Run) -> None:
        self.run, self.failures = run, run.failures
        self._callback, self._trainer, self._options = callback, trainer, run.options
        self._session = session = run.session
        self.evaluation = EVALUATIONS.get(session.identity.method, "validation")  # Its stage
        self._marker, self._recorder = session.marker, session.recorder
        self._events = TrainerEvents(callback, trainer, session, self._note_settings)
        self._publisher = Publisher(trainer, run.options, session)
        self._own_time = session.listener(callee=("callback", type(callback).__name__))
        self._batches: int | None = None  # That the last finished iteration took
        self._next_settings = 0
        self._has_warned_of_own_figures = False
        session.find_peak_flops = partial(of_trainer.peak_flops, trainer)
        session.tracer.next_step = self._next_step
        session.tracer.has_a_rival = of_trainer.has_torch_profiler(trainer)
        run.reporter.before_printing = partial(of_trainer.stop_progress_bar, trainer)

    def start_evaluation(self) -> None:
        if not self._trainer.sanity_checking:
            self._events.start_evaluation(self.evaluation)

    def finish_batch(self, series: SeriesKey, batch: Any) -> None:
        if series[0] == "train":
            batches, self._batches = self._batches, None
        elif self._trainer.sanity_checking:
            return
        else:
            batches = self.failures.run(TIMING, self._finish_evaluation_batch, series)
        if batches:
            self._session.work.count(series, batch, batches)
        elif batches is None and self.failures.is_timing:
            cause = f"a {series[0]} batch ended that the profiler found at setup was not told of"
            self.failures.report(TIMING, RuntimeError(cause))
        if not self.failures.is_timing:
            times = self._marker.drop_batch(series)
            if series[0] == "train" and self._options.on_step:
                self._publisher.show_live(times, from_run_clock=False)

    def finish_epoch(self, stage: str) -> None:
        if self._trainer.sanity_checking:
            return
        self.failures.run(TIMING, self._settle, stage)
        if not self.failures.is_timing:
            self.failures.run(THE_REST, self._marker.end_iteration)
        if reduces := self._can_reduce(stage):
            # This read reduces the user's `sync_dist` metrics. Left to the progress bar, it would
            # happen on rank 0 while the other ranks are already in our collective.
            with self.run.rank_wait:
                _ = self._trainer.callback_metrics
        epoch = self.run.finish_epoch([stage], reduces=reduces)
        if self._options.on_epoch:
            self.failures.run(LOGGING, self._publisher.log_epoch, epoch)
        self.run.reporter.finish_epoch()

    def finish(self) -> None:
        """Every rank gets here, also one that has skipped the whole of `validate` or `test`."""
        trainer = self._trainer
        if trainer.state.fn != "fit" and of_trainer.allows_empty_loaders(trainer):
            self.run.finish_epoch([], reduces=self.run.group.has_peers)

    def close(self, error: BaseException | None) -> Summary | None:
        self.failures.run(TIMING, self._write_rows)
        self.failures.run(TIMING, self._note_step_settings)
        return self.run.close(error)

    def _attach_timing(self) -> None:
        self._session.validation_schedule = of_trainer.validation_schedule(self._trainer)
        self._events.attach(self._before_batch_end_hooks, self._publisher.number_training_batch)

    def _next_step(self, stage: str) -> int:
        return self._publisher.logger_step() if stage == "train" else self._marker.next_step(stage)

    def _hear_exceptions(self) -> None:
        """In a process that Lightning has started, it calls `on_exception` only in the parent."""
        if multiprocessing.parent_process():
            trainer = self._trainer
            on_error = partial(self._callback.on_exception, trainer, trainer.lightning_module)
            with IF_PRESENT:
                ErrorPatch(self._session.cleanup, trainer, "_run_stage", on_error)

    def _before_batch_end_hooks(self) -> None:
        """Finishes a training batch before any callback, so that all find the live values."""
        if (batches := self._marker.finish_batch()) is None:
            return
        self._batches = batches
        if batches and self._recorder.age() >= self._session.next_poll:
            with self._own_time:
                self._write_rows()
                if self._options.on_step:
                    measured = self._recorder.latest(("train", None))
                    self._publisher.show_live(
                        measured or self._recorder.host_so_far(),
                        from_run_clock=bool(measured) or not self._session.is_cuda,
                    )
                if self._recorder.age() >= self._next_settings:
                    self._note_settings()
                self._session.review()

    def _finish_evaluation_batch(self, series: SeriesKey) -> int | None:
        if batches := self._marker.finish_batch(series[1]):
            self._marker.number_batch(series)
            self._session.poll_if_due(self._write_rows)
        return batches

    def _settle(self, stage: str) -> None:
        self._session.wait_for_device()
        self._marker.end_rows(stage)
        self._write_rows()
        self._note_settings()
        self._events.warn_of_unheard_actions()

    def _write_rows(self) -> None:
        for row in self._session.poll():
            self._publisher.write_row(row)

    def _note_settings(self) -> None:
        trainer, session = self._trainer, self._session
        self._next_settings = self._recorder.age() + _NANOSECONDS_BETWEEN_SETTINGS
        has_readers = self._options.on_step and trainer.is_global_zero and bool(trainer.loggers)
        self._marker.row_interval = trainer.log_every_n_steps * has_readers  # type: ignore[attr-defined]
        session.validation_schedule = of_trainer.validation_schedule(trainer)
        session.hider_of_waits = session.hider_of_waits or of_trainer.hider_of_waits(trainer)
        session.gauges.describe(
            trainer.optimizers,
            reloads_loaders=bool(trainer.reload_dataloaders_every_n_epochs),  # type: ignore[attr-defined]
        )
        self._note_step_settings()

    def _note_step_settings(self) -> None:
        if self._session.is_cuda and self._trainer.state.fn == "fit":
            self._session.step_settings = of_trainer.step_settings(self._trainer)

    def _can_reduce(self, stage: str) -> bool:
        if self.run.group.size == 1:
            return False
        obstacle = self._obstacle_to_reducing(stage)
        if obstacle and self._options.on_epoch and not self._has_warned_of_own_figures:
            self._has_warned_of_own_figures = True
            warn(f"{stage} figures are each rank's own and not reduced, because {obstacle}.")
        return obstacle is None

    def _obstacle_to_reducing(self, stage: str) -> str | None:
        if not self.run.group.has_peers:
            return "the strategy does not use torch.distributed"
        if stage != "train" and of_trainer.allows_empty_loaders(self._trainer):
            return (
                "allow_zero_length_dataloader_with_multiple_devices lets a rank skip the stage, "
                "and the others would wait for it forever"
            )
        if stage == "validation" and of_trainer.validates_by_the_clock(self._trainer):
            return "with a val_check_interval in time, ranks may validate after different batches"
        return None
