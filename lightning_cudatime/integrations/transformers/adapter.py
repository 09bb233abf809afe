"""One call of Hugging Face's `Trainer.train`: where its marks go, and when figures are logged."""

from __future__ import annotations

import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from accelerate import data_loader

from lightning_cudatime.distributed.group import Group
from lightning_cudatime.failures import FORECAST, LOGGING, TIMING, Failures
from lightning_cudatime.integrations import ddp
from lightning_cudatime.integrations.patches import CallPatch, ErrorPatch, StartPatch
from lightning_cudatime.integrations.transformers import trainer as of_trainer
from lightning_cudatime.integrations.transformers.publishing import Publisher
from lightning_cudatime.integrations.transformers.relay import relay_from
from lightning_cudatime.measure.forecast import EPOCH_END, VALIDATION
from lightning_cudatime.measure.inputs import INPUTS
from lightning_cudatime.measure.listener import Listener
from lightning_cudatime.measure.marker import FETCHING
from lightning_cudatime.model import phases
from lightning_cudatime.model.keys import epoch_values, row_values
from lightning_cudatime.model.schema import METRICS, TRANSFORMERS, Summary
from lightning_cudatime.options import Options
from lightning_cudatime.private_names import IF_PRESENT
from lightning_cudatime.running.run import Plan, Run, start_run

OnError = Callable[[BaseException], None]

_FOLDER = "_cudatime"  # `push_to_hub` uploads all of output_dir but what begins so.
_HOOKS_OF_TRAIN = "on_train_begin", "on_epoch_begin"  # They are called outside its parts.
_LAST_SET = 15  # Later ones count as this one, as a job may give each evaluation its own prefix.


class TrainerAdapter:
    """An iteration runs from the fetch of a step's batches to the next, or to an evaluation."""

    @classmethod
    def start(
        cls, trainer: Any, options: Options, failures: Failures, on_error: OnError
    ) -> TrainerAdapter | None:
        args, log = trainer.args, logging.getLogger("lightning_cudatime")
        group = Group(args.process_index, args.world_size, args.device)
        directory = partial(os.path.join, args.output_dir, _FOLDER)
        plan = Plan(TRANSFORMERS, group, options, trainer.model, log, group.broadcast, directory)
        if adapter := start_run(plan, partial(cls, trainer, on_error), failures):
            failures.run(TIMING, adapter._attach)
        return adapter

    def __init__(self, trainer: Any, on_error: OnError, run: Run) -> None:
        self.run, self.failures, self._trainer = run, run.failures, trainer
        self.publisher, self._on_error = Publisher(trainer, run.failures), on_error
        self._session = session = run.session
        self._marker, self._recorder = session.marker, session.recorder
        self._loop_patches = session.cleanup.enter_context(ExitStack())
        self._has_batch = False  # Whether one of the open iteration's has been counted
        self._steps_before = 0  # The Trainer's global_step when the open iteration began
        self._batches: Any = None  # The training loader's iterator
        self._sets: dict[str, int] = {}  # Several evaluation sets' numbers, by their prefix
        self._set: phases.Loader = None  # That is being evaluated, as is the next
        self._evaluated: Any = None
        self._metrics = session.cleanup.enter_context(ExitStack())
        self._hooks: dict[tuple[type, str], AbstractContextManager[object]] = {}
        self._ddp = next(iter(ddp.ddp_wrappers(trainer.model_wrapped)), None)
        session.forecast.to_do = lambda: of_trainer.to_do(
            trainer, is_evaluating=self._marker.stage == "validation"
        )
        session.tracer.next_step = self._next_step
        run.reporter.before_printing = partial(of_trainer.stop_progress_bar, trainer)

    def hear_callbacks_after(self, timer: object) -> None:
        """In the event that has started the run."""
        handler = self._trainer.callback_handler
        places = (place for place, callback in enumerate(handler.callbacks) if callback is timer)
        if (place := next(places, None)) is not None:
            relay_from(handler, place + 1, self._around_hook)

    def start_epoch(self) -> None:
        self.failures.run(FORECAST, self._session.forecast.leave)
        self._marker.follow(self._ddp)
        self._start_loop("train", self._trainer.callback_handler.train_dataloader)
        self._marker.start_loader()

    def start_update(self) -> None:
        self._marker.enter(phases.OPTIMIZER)

    def stop_update(self) -> None:
        self._marker.leave()

    def finish_step(self) -> None:
        trainer = self._trainer
        if self._marker.stage == "train" and self._marker.finish_batch():
            self._recorder.set_step(step := trainer.state.global_step)
            if trainer.control.should_log and self.run.group.rank == 0:
                self._recorder.end_row(step)
            self._session.poll_if_due(self._write_rows)

    def finish_evaluation_batch(self) -> None:
        if self._marker.stage == "validation" and self._marker.finish_batch(self._set):
            self._marker.number_batch(("validation", self._set))
            self._session.poll_if_due(self._write_rows)
            if getattr(self._evaluated, "end_of_dataloader", False):
                self._start_metrics()
            else:
                self._start_fetch()

    def finish_epoch(self, stage: str) -> None:
        self.failures.run(TIMING, self._settle, stage)
        epoch = self.run.finish_epoch([stage], reduces=self.run.group.has_peers)
        for series, totals in epoch.items():
            values = epoch_values(series, totals, self.run.options.reductions, "_epoch")
            self._log(values, self._trainer.state.global_step)
        self.run.reporter.finish_epoch()

    def close(self, error: BaseException | None) -> Summary | None:
        self.failures.run(TIMING, self._marker.stop_loop)
        self.failures.run(TIMING, self._write_rows)
        return self.run.close(error)

    def _attach(self) -> None:
        trainer, session, marker = self._trainer, self._session, self._marker
        until, listen, accelerator = session.cleanup, session.listener, trainer.accelerator
        guard = self.failures.guard

        def block(phase: str, then: str | None = None) -> Listener:
            return listen(partial(marker.enter, phase, then=then), marker.leave)

        CallPatch(
            until, trainer, "get_batch_samples", listen(self._start_fetch, marker.start_batch)
        )
        StartPatch(until, trainer, "get_batch_samples", guard(INPUTS, self._read_from))
        CallPatch(until, data_loader, "send_to_device", block(phases.TRANSFER))
        for step in ("training_step", "prediction_step"):
            CallPatch(until, trainer, step, block(phases.FORWARD, then=phases.AFTER_STEP))
            StartPatch(until, trainer, step, guard(TIMING, self._take))
        StartPatch(until, trainer, "training_step", guard(TIMING, self._resume))
        CallPatch(until, accelerator, "backward", block(phases.BACKWARD))
        CallPatch(until, accelerator, "clip_grad_norm_", block(phases.OPTIMIZER))
        CallPatch(until, trainer, "evaluation_loop", listen(on_stop=self._stop_evaluation))
        StartPatch(until, trainer, "evaluation_loop", guard(TIMING, self._start_evaluation))
        relay = partial(relay_from, trainer.callback_handler, 0, self._around_hook)
        CallPatch(until, trainer.callback_handler, "call_event", listen(relay))
        if deepspeed := getattr(accelerator, "deepspeed_engine_wrapped", None):
            CallPatch(until, deepspeed.engine, "step", block(phases.OPTIMIZER))  # Inside backward
        with IF_PRESENT:
            CallPatch(until, trainer, "_save_checkpoint", listen(callee=of_trainer.CHECKPOINT))
        # An exception in any of these parts ends `train`.
        for part in ["_run_epoch", "_evaluate", "_finalize_training"]:
            with IF_PRESENT:
                ErrorPatch(until, trainer, part, self._on_error)

        if self.run.group.size > 1:
            # Ranks add up their labels before each step, and gather each evaluation batch's loss.
            CallPatch(until, accelerator, "gather", block(phases.STEP_SYNC))
            CallPatch(until, trainer, "gather_function", block(phases.STEP_SYNC))
            session.hider_of_waits = ddp.hider_of_waits(trainer.model_wrapped)
        if self._ddp:
            ddp.mark_buffer_broadcast(until, self._ddp, session)
        session.validation_schedule = of_trainer.validation_schedule(trainer)
        session.gauges.describe([trainer.optimizer.optimizer], reloads_loaders=False)

    def _around_hook(self, callback: Any, hook: str) -> AbstractContextManager[object]:
        if (key := (type(callback), hook)) not in self._hooks:
            listener = self.failures.run(TIMING, self._listener_for, callback, hook)
            self._hooks[key] = listener or nullcontext()
        block = self._hooks[key]
        return self._ending_at_an_error(block) if hook in _HOOKS_OF_TRAIN else block

    def _listener_for(self, callback: Any, hook: str) -> Listener | None:
        if not of_trainer.is_worth_timing(callback, hook):
            return None
        return self._session.listener(
            callee=(of_trainer.kind_of(callback), type(callback).__name__)
        )

    @contextmanager
    def _ending_at_an_error(self, block: AbstractContextManager[object]) -> Iterator[None]:
        try:
            with block:
                yield
        except BaseException as error:
            self._on_error(error)
            raise

    def _start_loop(self, stage: str, loader: object) -> None:
        inputs = self._session.describe_loaders(stage, [loader])
        inputs.window = self._trainer.args.gradient_accumulation_steps if stage == "train" else 1
        # Accelerate moves each batch inside the fetch, so only this sees it in the host's memory.
        see = self.failures.guard(INPUTS, partial(inputs.see, self._iterators))
        self._loop_patches.close()
        StartPatch(self._loop_patches, data_loader, "send_to_device", see)
        self._marker.start_loop(stage)

    def _read_from(self, epoch_iterator: object, *_: Any, **__: Any) -> None:
        self._batches = epoch_iterator

    def _iterators(self) -> Iterable[object]:
        """Accelerate's iterator is a generator, which holds torch's."""
        is_training = self._marker.stage == "train" and inspect.isgenerator(self._batches)
        return inspect.getgeneratorlocals(self._batches).values() if is_training else ()

    def _start_evaluation(
        self, dataloader: object, *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> None:
        if self._trainer.state.global_step > self._steps_before:  # An earlier callback evaluates.
            self.finish_step()
        self._evaluated, self._set = dataloader, None
        if metric_key_prefix != "eval":
            self._set = self._sets.setdefault(metric_key_prefix, min(len(self._sets), _LAST_SET))
        if self._trainer.compute_metrics and self._trainer.args.batch_eval_metrics:
            start = partial(self._marker.relabel, phases.AFTER_STEP)  # The next fetch follows it.
            stop, callee = partial(self._marker.prepare, phases.DATA), (METRICS, "compute_metrics")
            listener = self._session.listener(start, stop, callee)
            CallPatch(self._metrics, self._trainer, "compute_metrics", listener)
        self._start_loop("validation", dataloader)
        self.failures.run(FORECAST, self._session.forecast.enter, VALIDATION)
        if of_trainer.is_empty(dataloader):  # As where only an evaluator runs
            self._start_metrics()
        else:
            self._marker.start_loader()
            self._start_fetch()

    def _start_metrics(self) -> None:
        self._marker.stop_loop()
        callee = METRICS, of_trainer.name_of_metrics(self._trainer)
        self._metrics.enter_context(self._session.listener(callee=callee))

    def _stop_evaluation(self) -> None:
        self._metrics.close()
        self._evaluated = None
        self._marker.stop_loop()
        self.failures.run(FORECAST, self._session.forecast.leave)

    def _start_fetch(self) -> None:
        if not self._marker.stage:  # After an evaluation in mid-epoch
            self._start_loop("train", self._trainer.callback_handler.train_dataloader)
        self._marker.start_fetch()
        self._has_batch, self._steps_before = False, self._trainer.state.global_step

    def _resume(self, *_: Any, **__: Any) -> None:
        if not self._marker.stage:  # A callback has evaluated in mid-step.
            self._start_fetch()

    def _take(self, model: object, inputs: Any, *_: Any, **__: Any) -> None:
        if stage := self._marker.stage:
            if self._marker.position == FETCHING:
                self._marker.start_batch()
            loader = self._set if stage == "validation" else None
            self._session.work.count((stage, loader), inputs, joins=self._has_batch)
            self._has_batch = True

    def _next_step(self, stage: str) -> int:
        is_training = stage == "train"
        return self._trainer.state.global_step + 1 if is_training else self._marker.next_step(stage)

    def _settle(self, stage: str) -> None:
        self._marker.stop_loop()
        self._batches = None
        self._session.wait_for_device()
        self._write_rows()
        if stage == "train":
            self.failures.run(FORECAST, self._session.forecast.enter, EPOCH_END)

    def _write_rows(self) -> None:
        for series, step, means in self._session.poll():
            self._log(row_values(series, means), step)

    def _log(self, values: dict[str, float], step: int) -> None:
        self.failures.run(LOGGING, self.publisher.log, values, step)
