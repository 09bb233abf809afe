"""The callback: Lightning's hooks in, one run for each trainer at work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

from lightning_cudatime.adapters.trainer_run import TrainerRun
from lightning_cudatime.adapters.trainer_timing import BatchCounts
from lightning_cudatime.engine.starting import start_on_all_ranks
from lightning_cudatime.failures import leaves_no_traceback
from lightning_cudatime.options import Options, parse_dirpath, parse_reductions
from lightning_cudatime.phases import Loader, Stage
from lightning_cudatime.probes.namespaces import Callback
from lightning_cudatime.summary import Method, Status, Summary

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class CudaIterationTimer(Callback):
    """Logs where each iteration's time goes, on the GPU's own clock and without waiting for it.

    Keys are ``{stage}/{name}``, in seconds: ``iter_time`` and its parts ``data_time``,
    ``transfer_time``, ``augment_time``, ``compute_time``, ``sync_time`` and ``other_time``.
    On a GPU, each epoch also has ``gpu_busy``, the share of the time in which kernels ran.
    :meth:`summary` accounts for the whole run, and its findings say why that is slow.

    Args:
        prog_bar: Show ``train/iter_time`` and ``train/data_time`` in the progress bar.
        on_step: Every ``log_every_n_steps``, log rank 0's means since the previous row.
        on_epoch: At each epoch's end, log figures that are reduced over all ranks.
        reduce_fx: Which figures those are: any of ``"mean"``, ``"sum"``, ``"min"``, ``"max"``,
            ``"p50"``, ``"p95"`` and ``"p99"``.
        dirpath: The run folder, for ``summary.json`` and each rank's file. By default each run gets
            its own inside the logger's directory, and with no logger nothing is written.
        print_summary: Print a table and the findings when the run ends, and a costly finding as
            soon as it is sure.
        batch_size_fn: Gives the number of samples in a batch. By default that is the first
            dimension of its tensors, where they agree.
        length_fn: Gives the number of tokens in a whole batch.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If ``reduce_fx`` names an unknown reduction, or it or ``dirpath`` is empty.

    Example::

        trainer = Trainer(callbacks=[CudaIterationTimer()])
    """

    def __init__(
        self,
        prog_bar: bool = True,
        on_step: bool = True,
        on_epoch: bool = True,
        *,
        reduce_fx: str | Sequence[str] = ("mean", "sum"),
        dirpath: str | Path | None = None,
        print_summary: bool = True,
        batch_size_fn: Callable[[Any], int] | None = None,
        length_fn: Callable[[Any], int] | None = None,
    ) -> None:
        self._options = Options(
            prog_bar,
            on_step,
            on_epoch,
            parse_reductions(reduce_fx),
            parse_dirpath(dirpath),
            print_summary,
            batch_size_fn,
            length_fn,
        )
        self._last_summary: Summary | None = None
        self._forget_runs()

    @cached_property
    def state_key(self) -> str:
        """Kept, because Lightning reads it before each hook."""
        return str(super().state_key)

    def summary(self) -> Summary:
        """Sums up the run that is under way, or else the last one. It runs no collective.

        In mid-epoch, it has the other ranks' iterations up to the last epoch's end.

        Raises:
            RuntimeError: If no run has started in this process, or its summary has failed.
        """
        summary = [*self._runs.values()][-1].summary() if self._runs else self._last_summary
        if summary is None:
            raise RuntimeError(
                "There is no summary. Either this timer has not run in this process (under "
                "ddp_spawn, use lightning_cudatime.load), or a warning has said why."
            )
        return summary

    def _forget_runs(self) -> None:
        self._runs: dict[Trainer, TrainerRun] = {}
        # Kept between runs, so that `validate` after `fit` does not take a key's steps back.
        self._batch_counts: WeakKeyDictionary[Trainer, BatchCounts] = WeakKeyDictionary()

    # A run holds native handles, so a copy or a pickle starts without any.
    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_runs", "_batch_counts")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_runs()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close_run(trainer, "interrupted", prints=False)
        self._last_summary = None
        batch_counts = self._batch_counts.setdefault(trainer, BatchCounts())
        method = cast(Method, getattr(stage, "value", stage))  # Lightning passes an enum.
        start = partial(TrainerRun, self, trainer, method, self._options, batch_counts)
        device = trainer.strategy.root_device
        if run := start_on_all_ranks(start, device, has_peers=trainer.world_size > 1):
            self._runs[trainer] = run
            run.last_resort.run(run.attach, partial(self._interrupt, trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if run := self._runs.get(trainer):
            run.last_resort.run(run.finish)
        self._close_run(trainer, "finished", prints=True)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._interrupt(trainer, exception)  # Lightning calls no teardown after this.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if run := self._runs.get(trainer):
            run.finish_batch("train", None, batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish_epoch(trainer, "train")

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation(trainer, "validation")

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: Loader = None,
    ) -> None:
        self._finish_batch(trainer, "validation", dataloader_idx, batch)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish_epoch(trainer, "validation")

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation(trainer, "test")

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: Loader = None,
    ) -> None:
        self._finish_batch(trainer, "test", dataloader_idx, batch)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish_epoch(trainer, "test")

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation(trainer, "predict")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: Loader = None,
    ) -> None:
        self._finish_batch(trainer, "predict", dataloader_idx, batch)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish_epoch(trainer, "predict")

    def _start_evaluation(self, trainer: Trainer, stage: Stage) -> None:
        if run := self._runs.get(trainer):
            run.last_resort.run(run.start_evaluation, stage)

    def _finish_batch(self, trainer: Trainer, stage: Stage, loader: Loader, batch: Any) -> None:
        if run := self._runs.get(trainer):
            run.finish_batch(stage, loader, batch)

    def _finish_epoch(self, trainer: Trainer, stage: Stage) -> None:
        if run := self._runs.get(trainer):
            run.last_resort.run(run.finish_epoch, stage)

    def _interrupt(self, trainer: Trainer, exception: BaseException) -> None:
        self._close_run(trainer, "interrupted", prints=leaves_no_traceback(exception))

    def _close_run(self, trainer: Trainer, status: Status, *, prints: bool) -> None:
        if run := self._runs.pop(trainer, None):
            self._last_summary = run.last_resort.run(run.close, status, prints=prints)
