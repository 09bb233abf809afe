"""One call of `fit`, `validate`, `test` or `predict`: which parts may fail, and who must meet."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from lightning_cudatime import clocks, distributed, probes
from lightning_cudatime.books import Books
from lightning_cudatime.destination import agree_on_destination
from lightning_cudatime.failures import Fuse, warn
from lightning_cudatime.live import Errand, Rounds
from lightning_cudatime.namespaces import package_of
from lightning_cudatime.options import Options
from lightning_cudatime.phases import Loader, Stage
from lightning_cudatime.publishing import Publisher
from lightning_cudatime.regions import Regions
from lightning_cudatime.reporting import Reporter
from lightning_cudatime.saving import Saver
from lightning_cudatime.stand_in import StandIn
from lightning_cudatime.storage.journal import Journal
from lightning_cudatime.storage.run_folder import RunFolder
from lightning_cudatime.summary import Payer, Status, Summary
from lightning_cudatime.timing import BatchCounts, RankTiming

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Run:
    """Each part has its own fuse, so a rank whose timing has failed still joins the reduction."""

    def __init__(
        self,
        callback: object,
        trainer: Trainer,
        method: str,
        options: Options,
        batch_counts: BatchCounts,
    ) -> None:
        self._trainer = trainer
        self._options = options
        rank, device = trainer.global_rank, trainer.strategy.root_device
        self._timing_fuse = Fuse("timing", rank)
        self._statistics_fuse = Fuse("keeping statistics", rank)
        self._reduction_fuse = Fuse("the reduction over ranks", rank)
        self._logging_fuse = Fuse("logging", rank)
        self._books_fuse = Fuse("adding up the figures for the summary and the run folder", rank)
        self._rounds_fuse = Fuse("keeping the summary current", rank)
        self._warned_of_own_figures = False

        run_id, dirpath = agree_on_destination(trainer, method, options.dirpath)
        timebase = self._timing_fuse.run(clocks.open_timebase, device)
        if timebase and not timebase.is_cuda and trainer.is_global_zero:
            clocks.announce_host_clock(device, logging.getLogger(package_of(trainer).__name__))
        timebase = timebase or clocks.open_host_timebase()
        self._recorder = timebase.recorder
        self._regions = Regions(self._recorder, rank)
        self._publisher = Publisher(trainer, options, self._regions.column_names)
        self._stand_in = StandIn(self._recorder, self._publisher, on_step=options.on_step)
        self._timing = RankTiming(
            callback, trainer, options, timebase, self._publisher, batch_counts, self._timing_fuse
        )
        self._books = Books(trainer, run_id, timebase, self._timing, self._regions.column_names)
        self._meeting = distributed.Meeting(device, self._regions.warn_of_limit)
        self._rank_wait = self._timing.host_calls.watch(Payer("wait", "meeting other ranks"))
        self._journal: Journal | None = None
        saving_fuse = Fuse("saving the run", rank)
        saver = saving_fuse.run(self._start_saver, run_id, dirpath) if dirpath else None
        self._reporter = Reporter(trainer, options, self._books, saver, self._books_fuse)
        self._rounds = Rounds(rank, trainer.world_size, self._prepare_errand)
        self._finish_timed_batch = self._timing_fuse.protect(self._timing.finish_batch)
        self._timing_fuse.run(self._timing.attach)
        self._regions.attach()

    def start_evaluation(self, stage: Stage) -> None:
        if not self._trainer.sanity_checking:
            self._timing_fuse.run(self._timing.enter_evaluation, stage)

    def finish_batch(self, stage: Stage, loader: Loader, batch: Any) -> None:
        self._finish_timed_batch(stage, loader, batch)
        if self._timing_fuse.blown and not self._trainer.sanity_checking:
            self._logging_fuse.run(self._stand_in.finish_batch, stage, loader)
        if (now := self._recorder.age()) >= self._rounds.due and not self._trainer.sanity_checking:
            self._rounds_fuse.run(self._rounds.run, now)

    def finish_epoch(self, stage: Stage) -> None:
        if self._trainer.sanity_checking:
            return
        self._timing_fuse.run(self._timing.finish_epoch, stage)
        if self._timing_fuse.blown:
            self._stand_in.finish_epoch()
        self._collect()
        meets = self._can_meet(stage)
        if meets:
            # This read reduces the user's `sync_dist` metrics. Left to the progress bar, it would
            # happen on rank 0 while the other ranks are already in our collective.
            with self._rank_wait:
                _ = self._trainer.callback_metrics
            self._reduction_fuse.run(self._meet)
        epoch = self._books.take_epoch(stage, of_all_ranks=meets)
        if self._options.on_epoch:
            self._logging_fuse.run(self._publisher.log_epoch, stage, epoch)
        self._reporter.finish_epoch()

    def finish(self) -> None:
        """Every rank gets here, also one that has skipped the whole of `validate` or `test`."""
        trainer = self._trainer
        may_have_skipped = trainer.state.fn != "fit" and probes.allows_empty_loaders(trainer)
        if may_have_skipped and trainer.world_size > 1 and distributed.has_process_group():
            self._reduction_fuse.run(self._meet)

    def close(self, status: Status, *, prints: bool) -> Summary | None:
        """Waits for neither the device nor other ranks, since an exception may be on its way."""
        self._timing_fuse.run(self._timing.poll)
        self._timing.detach()
        self._regions.remove()
        self._recorder.close()
        self._rounds.stop()
        self._collect()
        self._books.status = status
        return self._reporter.close(prints=prints)

    def summary(self) -> Summary | None:
        self._collect()
        return self._reporter.summary()

    def _start_saver(self, run_id: str, dirpath: str) -> Saver:
        rank, folder = self._trainer.global_rank, RunFolder(dirpath)
        columns, calls = self._regions.column_names, self._timing.host_calls
        self._journal = Journal(folder, self._recorder, run_id, rank, columns, lambda: calls.payers)
        return Saver(folder, self._save_own_file, rank)

    def _save_own_file(self) -> None:
        if self._journal and (totals := self._books_fuse.run(self._books.own_totals)):
            self._journal.save(totals)

    def _collect(self) -> None:
        self._statistics_fuse.run(self._books.collect)

    def _prepare_errand(self) -> Errand:
        self._timing_fuse.run(self._timing.look_for_hidden_waits)
        self._collect()
        return self._reporter.prepare_errand()

    def _meet(self) -> None:
        report = self._reporter.own_report()
        with self._rank_wait:
            self._books.add_shared(*self._meeting.exchange(self._books.offer(), report))

    def _can_meet(self, stage: Stage) -> bool:
        if self._trainer.world_size == 1:
            return False
        obstacle = self._obstacle_to_reducing(stage)
        if obstacle and self._options.on_epoch and not self._warned_of_own_figures:
            self._warned_of_own_figures = True
            warn(f"{stage} figures are each rank's own and not reduced, because {obstacle}.")
        return obstacle is None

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
