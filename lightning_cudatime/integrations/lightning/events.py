"""Connects what a Trainer does to the session's marker.

Nothing is put on the module or the datamodule, where it would be saved, copied and taken for an
override.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from lightning_cudatime.failures import FORECAST, TIMING, warn
from lightning_cudatime.integrations import ddp
from lightning_cudatime.integrations.lightning import actions
from lightning_cudatime.integrations.lightning import trainer as of_trainer
from lightning_cudatime.integrations.lightning.namespaces import package_of
from lightning_cudatime.integrations.lightning.schedule import Schedule
from lightning_cudatime.integrations.patches import CallPatch, StartPatch
from lightning_cudatime.measure import torch_internals
from lightning_cudatime.measure.forecast import VALIDATION
from lightning_cudatime.measure.inputs import INPUTS
from lightning_cudatime.measure.listener import Event, Listener
from lightning_cudatime.measure.marker import HAS_BATCH, IN_STEP
from lightning_cudatime.measure.session import Callee, Session
from lightning_cudatime.model.phases import AUGMENT, STAGES, STEP_SYNC, TRANSFER
from lightning_cudatime.private_names import IF_PRESENT

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_FIRST_WITH_A_BROADCAST = (2, 5, 2)


class TrainerEvents:
    def __init__(
        self, callback: object, trainer: Trainer, session: Session, on_loop: Event
    ) -> None:
        """`on_loop` is called whenever a loop starts."""
        self._callback, self._trainer, self._session = callback, trainer, session
        self._marker, self._on_loop = session.marker, on_loop
        self._schedule = Schedule(trainer, session)
        session.forecast.to_do = self._schedule.to_do
        self._step_patches = session.cleanup.enter_context(ExitStack())
        self._loop_patches = session.cleanup.enter_context(ExitStack())
        self._in_training_loop = False
        self._heard: set[str | None] = set()
        self._on_action: dict[str | None, tuple[Event | None, Event | None]] = {}

    def attach(self, before_batch_end_hooks: Event, after_batch_end_hooks: Event) -> None:
        trainer, marker, until = self._trainer, self._marker, self._session.cleanup
        start_update: Event = marker.start_update
        if trainer.strategy.handles_gradient_accumulation:
            start_update = self._start_update_unless_accumulating
        augments = of_trainer.overrides(trainer, "on_after_batch_transfer")
        # What happens at each action's start and stop
        self._on_action = {
            "training loop": (self._start_training, self._stop_training),
            "validation's zero_grad": (marker.end_iteration, None),  # The first sign of validation
            "fetch": (marker.start_fetch, self._stop_fetch),
            "transfer": (partial(marker.prepare, TRANSFER), marker.stop_preparing),
            "augment": (partial(marker.prepare, AUGMENT) if augments else None, None),
            "batch start hook": (marker.start_batch, None),
            "step": (marker.start_step, marker.stop_step),
            "training_step": (marker.start_forward, None),
            "before backward hook": (marker.start_backward, None),
            "after backward hook": (marker.expect_update, None),
            "manual optimizer step": (marker.expect_update, marker.start_forward),
            "before optimizer step hook": (start_update, None),
            "train batch end hook": (before_batch_end_hooks, None),
            "last train batch end hook": (None, after_batch_end_hooks),
            "evaluation end hook": (self._stop_loop, None),
        }
        listener_for = self._session.failures.guard(TIMING, self._listener_for)
        actions.listen_to_profiler(until, trainer, listener_for)

        # The profiler is not told of these.
        listen, loop = self._session.listener, trainer.fit_loop.epoch_loop
        CallPatch(until, loop.val_loop, "run", listen(self._start_validation, self._end_validation))
        release = Version(package_of(trainer).__version__).release
        if trainer.world_size > 1 and release >= _FIRST_WITH_A_BROADCAST:
            with IF_PRESENT:
                broadcast = listen(partial(marker.begin, STEP_SYNC))
                CallPatch(until, loop, "_broadcast_sigterm_tensor", broadcast)
        for stage in STAGES:
            for method in ["setup_data", *["reset"] * (stage != "train")]:
                its_loop = of_trainer.loop_of(trainer, stage)
                CallPatch(until, its_loop, method, self._session.loader_start(stage))
        for owner, methods, callee in self._callees_without_action():
            for method in methods:
                with IF_PRESENT:
                    CallPatch(until, owner, method, listen(callee=callee))

    def start_evaluation(self, stage: str) -> None:
        self._start_loop(stage)
        self._marker.start_loader()
        iterator = of_trainer.combined_iterator(self._trainer, stage)

        def after_start() -> None:
            if iterator.iterators:  # Or else that was the last loader's end.
                self._marker.start_loader_in_fetch()

        # In turn, each later loader starts inside the fetch that has found the one before empty.
        if iterator is not None and len(iterator.iterators) < len(iterator.iterables):
            with IF_PRESENT:
                listener = self._session.listener(on_stop=after_start)
                CallPatch(self._loop_patches, iterator, "_load_current_iterator", listener)

    def warn_of_unheard_actions(self) -> None:
        for action in actions.unheard(self._heard):
            self._heard.add(action)
            warn(
                f"this release of Lightning does not tell its profiler of the {action} under a "
                "known name. Its time is in another phase."
            )

    def _listener_for(self, name: str) -> Listener:
        self._heard.add(action := actions.action_of(str(name)))
        on_start, on_stop = self._on_action.get(action, (None, None))
        callee = actions.callee_of(self._trainer, str(name))
        return self._session.listener(on_start, on_stop, callee, name)

    def _callees_without_action(self) -> Iterator[tuple[object, list[str], Callee]]:
        trainer = self._trainer
        yield trainer, ["_run_sanity_check"], ("sanity_check", "sanity check")
        with IF_PRESENT:  # Where Lightning gathers what was logged, and reads it from the device
            yield trainer._logger_connector, ["on_batch_end", "log_metrics"], ("logger", "self.log")
        if trainer.world_size > 1:
            # `max_time` broadcasts in each step, and a checkpoint has a barrier.
            yield trainer.strategy, ["broadcast", "barrier"], ("wait", "other ranks")
        for logger in trainer.loggers:
            yield logger, ["log_metrics", "save"], ("logger", type(logger).__name__)

    def _start_loop(self, stage: str) -> None:
        trainer, session = self._trainer, self._session
        self._on_loop()
        inputs = session.describe_loaders(stage, of_trainer.loaders(trainer, stage))
        inputs.has_hook = of_trainer.overrides(trainer, "on_before_batch_transfer")
        inputs.cast_for = of_trainer.precision_that_casts_batches(trainer)

        def iterators() -> Any:
            return getattr(of_trainer.combined_iterator(trainer, stage), "iterators", ())

        # No hook is given a batch that is still in the host's memory.
        see = session.failures.guard(INPUTS, partial(inputs.see, iterators))
        self._loop_patches.close()
        StartPatch(self._loop_patches, trainer.strategy, "batch_to_device", see)
        self._marker.start_loop(stage)

    def _stop_loop(self) -> None:
        self._loop_patches.close()
        if self._marker.stage == "train" and self._marker.position == HAS_BATCH:
            self._marker.finish_batch()  # on_train_batch_start has returned -1.
        self._marker.stop_loop()

    def _start_training(self) -> None:
        trainer, marker, until = self._trainer, self._marker, self._step_patches
        until.close()
        if model := of_trainer.ddp_model(trainer):
            ddp.mark_buffer_broadcast(until, model, self._session)
        marker.follow(model)
        if not trainer.lightning_module.automatic_optimization:
            # A compiled step holds these calls, and can swallow the profiler's. Both end in a graph
            # break, so their patches do run.
            torch_internals.keep_uncompiled(CallPatch.__call__)
            plugin, listen = trainer.precision_plugin, self._session.listener
            CallPatch(
                until, plugin, "backward", listen(marker.start_backward, marker.expect_update)
            )
            with IF_PRESENT:
                closure = listen(marker.start_closure, marker.start_update)
                CallPatch(until, plugin, "_wrap_closure", closure)
        # The Tuner runs this loop with the callbacks taken out.
        self._in_training_loop = of_trainer.has_callback(trainer, self._callback)
        if self._in_training_loop:
            self._session.failures.run(FORECAST, self._schedule.start_epoch)
            self._start_loop("train")
        marker.start_loader()
        marker.start_fetch()

    def _start_validation(self) -> None:
        if self._in_training_loop:  # Not the sanity check
            self._session.failures.run(FORECAST, self._session.forecast.enter, VALIDATION)
        self._stop_loop()

    def _end_validation(self) -> None:
        if self._in_training_loop:
            self._start_loop("train")
            self._session.failures.run(FORECAST, self._session.forecast.leave)

    def _stop_training(self) -> None:
        if self._in_training_loop:
            self._session.failures.run(FORECAST, self._schedule.end_epoch)
        self._in_training_loop = False
        self._stop_loop()

    def _stop_fetch(self) -> None:
        if self._marker.position == IN_STEP:  # It takes `dataloader_iter`.
            self._marker.stop_fetch_in_step(got_batch=sys.exc_info()[0] is not StopIteration)

    def _start_update_unless_accumulating(self) -> None:
        """DeepSpeed has the optimizer's hooks run in every batch."""
        if not of_trainer.only_accumulates(self._trainer):
            self._marker.start_update()
