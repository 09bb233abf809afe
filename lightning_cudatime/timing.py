"""One rank's timing of one run: the taps that feed the recorder, and what it logs per step."""

from __future__ import annotations

import logging
from collections import Counter
from time import sleep
from typing import TYPE_CHECKING

from lightning_cudatime import _core, probes
from lightning_cudatime.clocks import Timebase
from lightning_cudatime.failures import Fuse, warn
from lightning_cudatime.marking import Marker, UnheardBatchError
from lightning_cudatime.namespaces import package_of
from lightning_cudatime.options import Options
from lightning_cudatime.phases import Loader, Stage
from lightning_cudatime.probes import Activity
from lightning_cudatime.publishing import Publisher
from lightning_cudatime.taps import Listener, Tap

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# How many batches each evaluation loader has run: the x-axis of its rows.
BatchCounts = Counter[tuple[Stage, Loader]]

_DRAIN_INTERVAL_SECONDS = 2e-4


class RankTiming:
    """Makes no collective, so it may fail on one rank alone."""

    def __init__(
        self,
        callback: object,
        trainer: Trainer,
        options: Options,
        timebase: Timebase,
        publisher: Publisher,
        batch_counts: BatchCounts,
    ) -> None:
        self._callback = callback
        self._trainer = trainer
        self._on_step = options.on_step
        self._has_row_readers = options.on_step and trainer.is_global_zero and bool(trainer.loggers)
        self._publisher = publisher
        self._batch_counts = batch_counts
        self._recorder, self._is_cuda = timebase.recorder, timebase.is_cuda
        self._marker = Marker(self._recorder)
        self._taps: list[Tap] = []
        self._in_training_loop = False
        self._batch_end_heard = False

    def attach(self, fuse: Fuse) -> None:
        marker = self._marker
        on_start: dict[Activity, Listener] = {
            Activity.TRAINING_LOOP: self._enter_training_loop,
            Activity.VALIDATION_ZERO_GRAD: marker.end_iteration,
            Activity.VALIDATION_IN_FIT: marker.leave_loop,
            Activity.BROADCAST: marker.start_broadcast,
            Activity.FETCH: marker.start_fetch,
            Activity.TRANSFER: marker.start_transfer,
            Activity.AUGMENT: marker.start_augment,
            Activity.BATCH_START_HOOK: marker.start_batch_hook,
            Activity.STEP: marker.start_step,
            Activity.TRAIN_BATCH_END_HOOK: self._before_train_batch_end_hook,
            Activity.EVALUATION_END_HOOK: marker.leave_loop,
        }
        on_stop: dict[Activity, Listener] = {
            Activity.TRAINING_LOOP: self._leave_training_loop,
            Activity.VALIDATION_IN_FIT: self._continue_training_loop,
            Activity.FETCH: marker.stop_fetch,
            Activity.TRANSFER: marker.stop_transfer,
            Activity.STEP: marker.stop_step,
            Activity.LAST_TRAIN_BATCH_END_HOOK: self._after_train_batch_end_hooks,
        }

        def fused(listeners: probes.Listeners) -> probes.Listeners:
            return {activity: fuse.protect(each) for activity, each in listeners.items()}

        self._taps.extend(probes.tap_trainer(self._trainer, fused(on_start), fused(on_stop)))
        self._announce_host_clock()
        self.poll()

    def detach(self) -> None:
        for tap in self._taps:
            tap.remove()

    def enter_loop(self, stage: Stage) -> None:
        self._marker.enter_loop(stage, augments=probes.overrides_augment(self._trainer))

    def finish_batch(self, stage: Stage, loader: Loader) -> None:
        if stage == "train":  # The taps have seen to it, unless they are no longer called.
            if not self._batch_end_heard:
                raise UnheardBatchError(stage)
        elif self._marker.finish_batch(loader):
            self._batch_counts[stage, loader] += 1
            batches = self._batch_counts[stage, loader]
            if self._writes_rows() and batches % probes.row_interval(self._trainer) == 0:
                self._recorder.end_row(batches - 1)
            self.poll()

    def finish_epoch(self, stage: Stage) -> None:
        """Waits until the device has passed the epoch's last mark."""
        self.poll()
        while self._recorder.pending():
            sleep(_DRAIN_INTERVAL_SECONDS)  # Unlike a wait in the driver, this heeds Ctrl-C.
            self.poll()
        if self._writes_rows():
            for series, batches in self._batch_counts.items():
                if series[0] == stage:
                    self._recorder.cut_row(series, batches - 1)
            self.poll()

    def poll(self) -> None:
        try:
            rows = self._recorder.poll()
        except _core.ClockError as error:
            warn(
                f"the GPU cannot be timed on rank {self._trainer.global_rank}: {error}. Training "
                "goes on, and this rank's iterations count as dropped. Where no GPU time is left "
                "to give them, monitors get host times; loggers never do."
            )
            rows = self._recorder.poll()
        for row in rows:
            self._publisher.write_row(row)

    def _writes_rows(self) -> bool:
        return self._has_row_readers and probes.row_interval(self._trainer) > 0

    def _announce_host_clock(self) -> None:
        if self._is_cuda or not self._trainer.is_global_zero:
            return
        device = self._trainer.strategy.root_device
        if device.type == "cpu":
            log = logging.getLogger(package_of(self._trainer).__name__)
            log.info("CudaIterationTimer: training on the CPU, so all times are the host clock's.")
        else:
            warn(
                f"{device} is not an NVIDIA GPU, so all times are the host clock's. Work that is "
                "queued on the device shows up in whichever phase next waits for it."
            )

    def _enter_training_loop(self) -> None:
        # The Tuner runs this loop with the callbacks taken out.
        self._in_training_loop = probes.has_callback(self._trainer, self._callback)
        self._batch_end_heard = False
        self._continue_training_loop()
        self._marker.start_fetch()  # Starting the loader counts towards its first batch.

    def _continue_training_loop(self) -> None:
        if self._in_training_loop:
            self.enter_loop("train")

    def _leave_training_loop(self) -> None:
        self._in_training_loop = False
        self._marker.leave_loop()

    def _before_train_batch_end_hook(self) -> None:
        """Acts ahead of the first callback, so that all of them find the live values."""
        if self._batch_end_heard:
            return
        self._batch_end_heard = True
        if not self._marker.finish_batch():
            return
        self.poll()
        if self._on_step:
            measured = self._recorder.latest(("train", None))
            self._publisher.show_live(
                measured or self._recorder.host_so_far(),
                from_run_clock=bool(measured) or not self._is_cuda,
            )

    def _after_train_batch_end_hooks(self) -> None:
        self._batch_end_heard = False
        if self._writes_rows() and probes.writes_training_row(self._trainer):
            self._recorder.end_row(probes.logger_step(self._trainer))
