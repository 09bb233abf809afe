"""One call of a Trainer's `fit`, `validate`, `test` or `predict`: what is logged, and when."""

from __future__ import annotations

import logging
import multiprocessing
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_cudatime.adapters.publishing import Publisher
from lightning_cudatime.adapters.stand_in import StandIn
from lightning_cudatime.adapters.trainer_timing import BatchCounts, TrainerTiming
from lightning_cudatime.engine.destination import agree_on_destination
from lightning_cudatime.engine.run import Run
from lightning_cudatime.failures import FuseBox, warn
from lightning_cudatime.marks.instruments import Place
from lightning_cudatime.options import Options
from lightning_cudatime.phases import Loader, Stage
from lightning_cudatime.probes import of_trainer, trainer_taps
from lightning_cudatime.probes.namespaces import package_of
from lightning_cudatime.probes.taps import Watch, keep_until
from lightning_cudatime.ranks.collectives import has_process_group
from lightning_cudatime.summary import Method, Status, Summary

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class TrainerRun:
    def __init__(
        self,
        callback: object,
        trainer: Trainer,
        method: Method,
        options: Options,
        batch_counts: BatchCounts,
    ) -> None:
        self._trainer = trainer
        self._options = options
        fuses = FuseBox(trainer.global_rank)
        place = Place(trainer.global_rank, trainer.world_size, trainer.strategy.root_device, fuses)
        directory = partial(of_trainer.logger_directory, trainer)
        destination = agree_on_destination(
            method, place, options.dirpath, trainer.strategy.broadcast, directory
        )
        log = logging.getLogger(package_of(trainer).__name__)
        self._run = run = Run(place, destination, options, trainer.lightning_module, log)
        run.before_printing = partial(of_trainer.stop_progress_bar, trainer)
        self.summary = run.summary
        # For what no part's fuse covers. It never gives up, or this rank would miss its meetings.
        self.last_resort = fuses.retry("the callback")
        self._timing_fuse = run.instruments.fuse
        self._logging_fuse = fuses.fuse("logging")
        self._warned_of_own_figures = False
        self._publisher = Publisher(trainer, options, run.instruments.regions.column_names, fuses)
        self._stand_in = StandIn(run.instruments.recorder, self._publisher, on_step=options.on_step)
        self._timing = TrainerTiming(callback, trainer, options, run, self._publisher, batch_counts)

    def attach(self, on_exception: Callable[[BaseException], object]) -> None:
        attached = self._run.instruments.attached
        self._timing_fuse.run(self._timing.attach)
        self._logging_fuse.run(keep_until, attached, self._publisher.tap_loggers())
        if multiprocessing.parent_process():  # Lightning tells only the parent of an exception.
            earlier = sys.exc_info()[1]

            def on_stop() -> None:
                if (error := sys.exc_info()[1]) and error is not earlier:
                    on_exception(error)

            keep_until(attached, trainer_taps.tap_stage(self._trainer, Watch([], [on_stop])))

    def start_evaluation(self, stage: Stage) -> None:
        if not self._trainer.sanity_checking:
            self._timing_fuse.run(self._timing.enter_evaluation, stage)

    def finish_batch(self, stage: Stage, loader: Loader, batch: Any) -> None:
        self._timing.finish_batch(stage, loader, batch)
        if self._timing_fuse.blown and not self._trainer.sanity_checking:
            self._logging_fuse.run(self._stand_in.finish_batch, stage, loader)
            self.last_resort.run(self._run.keep_summary_current)

    def finish_epoch(self, stage: Stage) -> None:
        if self._trainer.sanity_checking:
            return
        self._timing_fuse.run(self._timing.finish_epoch, stage)
        if self._timing_fuse.blown:
            self._logging_fuse.run(self._stand_in.finish_epoch)
        self._run.book_gauges([stage])
        has_met = self._can_meet(stage) and self._meet()
        epoch = self._run.take_epoch([stage], of_all_ranks=has_met)
        if self._options.on_epoch:
            self._logging_fuse.run(self._publisher.log_epoch, stage, epoch)
        self._run.save_epoch()

    def finish(self) -> None:
        """Every rank gets here, also one that has skipped the whole of `validate` or `test`."""
        trainer = self._trainer
        may_have_skipped = trainer.state.fn != "fit" and of_trainer.allows_empty_loaders(trainer)
        if may_have_skipped and trainer.world_size > 1 and has_process_group():
            self._run.meet()

    def close(self, status: Status, *, prints: bool) -> Summary | None:
        self._timing_fuse.run(self._timing.close)
        return self._run.close(status, prints=prints)

    def _meet(self) -> bool:
        # This read reduces the user's `sync_dist` metrics. Left to the progress bar, it would
        # happen on rank 0 while the other ranks are already in our collective.
        with self._run.rank_wait:
            _ = self._trainer.callback_metrics
        return self._run.meet()

    def _can_meet(self, stage: Stage) -> bool:
        if self._trainer.world_size == 1:
            return False
        obstacle = self._obstacle_to_reducing(stage)
        if obstacle and self._options.on_epoch and not self._warned_of_own_figures:
            self._warned_of_own_figures = True
            warn(f"{stage} figures are each rank's own and not reduced, because {obstacle}.")
        return obstacle is None

    def _obstacle_to_reducing(self, stage: Stage) -> str | None:
        if not has_process_group():
            return "the strategy does not use torch.distributed"
        if stage != "train" and of_trainer.allows_empty_loaders(self._trainer):
            return (
                "allow_zero_length_dataloader_with_multiple_devices lets a rank skip the stage, "
                "and the others would wait for it forever"
            )
        if stage == "validation" and of_trainer.validates_by_the_clock(self._trainer):
            return "with a val_check_interval in time, ranks may validate after different batches"
        return None
