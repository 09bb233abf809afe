"""One call of `fit`, `validate`, `test` or `predict`: which parts may fail, and who must meet."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_cudatime import _core, clocks, distributed, probes
from lightning_cudatime.failures import Fuse, warn
from lightning_cudatime.options import Options
from lightning_cudatime.phases import Loader, Stage
from lightning_cudatime.publishing import Publisher
from lightning_cudatime.stand_in import StandIn
from lightning_cudatime.statistics import EpochTable, LoaderEpoch
from lightning_cudatime.timing import BatchCounts, RankTiming

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Run:
    """Each part has its own fuse, so a rank whose timing has failed still joins the reduction."""

    def __init__(
        self, callback: object, trainer: Trainer, options: Options, batch_counts: BatchCounts
    ) -> None:
        self._trainer = trainer
        self._options = options
        self._publisher = Publisher(trainer, options)
        self._timing_fuse = Fuse("timing", trainer.global_rank)
        self._reduction_fuse = Fuse("the reduction over ranks", trainer.global_rank)
        self._logging_fuse = Fuse("logging", trainer.global_rank)
        self._warned_of_own_figures = False

        timebase = self._timing_fuse.run(clocks.open_timebase, trainer.strategy.root_device)
        timebase = timebase or clocks.open_host_timebase()
        self._recorder = timebase.recorder
        self._stand_in = StandIn(self._recorder, self._publisher, on_step=options.on_step)
        self._timing = RankTiming(
            callback, trainer, options, timebase, self._publisher, batch_counts
        )
        self._finish_timed_batch = self._timing_fuse.protect(self._timing.finish_batch)
        self._timing_fuse.run(self._timing.attach, self._timing_fuse)

    def start_evaluation(self, stage: Stage) -> None:
        if not self._trainer.sanity_checking:
            self._timing_fuse.run(self._timing.enter_loop, stage)

    def finish_batch(self, stage: Stage, loader: Loader) -> None:
        self._finish_timed_batch(stage, loader)
        if self._timing_fuse.blown and not self._trainer.sanity_checking:
            self._logging_fuse.run(self._stand_in.finish_batch, stage, loader)

    def finish_epoch(self, stage: Stage) -> None:
        if self._trainer.sanity_checking:
            return
        self._timing_fuse.run(self._timing.finish_epoch, stage)
        if self._timing_fuse.blown:
            self._stand_in.finish_epoch()
        own = self._recorder.take_epoch(stage)
        if not self._options.on_epoch:
            return
        if self._trainer.world_size > 1:
            # This read reduces the user's `sync_dist` metrics. Left to the progress bar, it would
            # happen on rank 0 while the other ranks are already in our collective.
            _ = self._trainer.callback_metrics
        if epochs := self._reduction_fuse.run(self._reduce, stage, own):
            self._logging_fuse.run(self._publisher.log_epoch, stage, epochs)

    def close(self) -> None:
        """Waits for neither the device nor other ranks, since an exception may be on its way."""
        self._timing_fuse.run(self._timing.poll)
        self._timing.detach()
        self._recorder.close()

    def _reduce(self, stage: Stage, own: dict[Loader, _core.Epoch]) -> dict[Loader, LoaderEpoch]:
        if self._trainer.world_size > 1:
            obstacle = self._obstacle_to_reducing(stage)
            if obstacle is None:
                return distributed.reduce_epoch(own, self._trainer.strategy.root_device).by_loader()
            if not self._warned_of_own_figures:
                self._warned_of_own_figures = True
                warn(f"{stage} figures are each rank's own and not reduced, because {obstacle}.")
        return EpochTable.of(own, EpochTable.slots_for(own)).by_loader()

    def _obstacle_to_reducing(self, stage: Stage) -> str | None:
        if not distributed.has_process_group():
            return "the strategy does not use torch.distributed"
        if stage != "train" and probes.allows_empty_loaders(self._trainer):
            return (
                "allow_zero_length_dataloader_with_multiple_devices lets a rank skip the stage, "
                "and the others would wait for it forever"
            )
        if stage == "validation" and probes.validates_by_the_clock(self._trainer):
            return "with a val_check_interval in time, ranks may validate after different batches"
        return None
