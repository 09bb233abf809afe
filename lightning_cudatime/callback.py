"""The callback: Lightning's hooks in, one run for each trainer at work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary

from lightning_cudatime.failures import THE_REST, TIMING, Failures
from lightning_cudatime.integrations.lightning.adapter import TrainerAdapter
from lightning_cudatime.integrations.lightning.namespaces import Callback
from lightning_cudatime.model.phases import Loader, SeriesKey
from lightning_cudatime.model.schema import Summary
from lightning_cudatime.options import Options
from lightning_cudatime.running.run import Run
from lightning_cudatime.running.timers import Timer

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


# Lightning puts these methods of the model on each callback, anew for each run.
_MODELS_METHODS = ("log", "log_dict")


class _Shared:
    """What a timer has in common with its copies. Some frameworks train with a deep copy."""

    summary: Summary | None = None

    def __deepcopy__(self, memo: object) -> _Shared:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, ()  # A pickle may end up in a checkpoint, and has no summary.


class CudaIterationTimer(Timer, Callback):
    """Logs where each iteration's time goes, on the GPU's own clock and without waiting for it.

    Keys are ``{stage}/{name}``, in seconds: ``iter_time`` and its parts ``data_time``,
    ``transfer_time``, ``augment_time``, ``compute_time``, ``sync_time`` and ``other_time``.
    On a GPU, each epoch also has ``gpu_busy``, the share of the time in which kernels ran.
    :meth:`summary` accounts for the whole run, and its findings say why that is slow. A timer that
    has never run gives the last summary of a copy of it.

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
        batch_size_fn: Gives the number of samples in a batch. By default that is inferred from
            the shapes of its tensors.
        length_fn: Gives the number of tokens in a whole batch.
        profile: Takes a kernel trace of these training steps, as in ``range(100, 103)``. With
            ``"auto"`` it takes one, once, if that would settle a finding.
        hang_after: After so many seconds without progress, say on stderr where each rank stands.
            ``"auto"`` is two minutes, or ten times the longest such pause. None turns it off.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If ``reduce_fx`` names an unknown reduction, or it or ``dirpath`` is empty, or
            if ``profile`` or ``hang_after`` is out of range.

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
        profile: Literal["auto"] | range | None = None,
        hang_after: float | Literal["auto"] | None = "auto",
    ) -> None:
        self._options = Options.parse(
            reduce_fx,
            dirpath,
            hang_after,
            prog_bar=prog_bar,
            on_step=on_step,
            on_epoch=on_epoch,
            print_summary=print_summary,
            batch_size_fn=batch_size_fn,
            length_fn=length_fn,
            profile=profile,
        )
        self._of_copies = _Shared()
        self._forget_runs()

    @cached_property
    def state_key(self) -> str:
        """Kept, because Lightning reads it before each hook."""
        return str(super().state_key)

    def _current_run(self) -> Run | None:
        return next((it.run for it in reversed(self._adapters.values())), None)

    def _earlier_summary(self) -> Summary | None:
        return self._last_summary or self._of_copies.summary

    def _why_no_summary(self) -> str:
        where = repr(self._options.dirpath) if self._options.dirpath else "the logger's folder"
        return (
            f"{super()._why_no_summary()} If a pickle of it has, as under ddp_spawn, that run is "
            f"on disk: pass {where} to lightning_cudatime.load."
        )

    def _forget_runs(self) -> None:
        self._adapters: dict[Trainer, TrainerAdapter] = {}
        # Kept between runs, so that `validate` after `fit` does not take a key's steps back.
        self._steps: WeakKeyDictionary[Trainer, Counter[SeriesKey]] = WeakKeyDictionary()

    # A run holds native handles, so a copy or a pickle starts without any.
    def __getstate__(self) -> dict[str, Any]:
        left_out = ("_adapters", "_steps", "_last_summary", *_MODELS_METHODS)
        return {name: it for name, it in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_runs()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        failures = Failures(trainer.global_rank)
        failures.run(THE_REST, self._close, trainer, RuntimeError())  # A run that no hook has ended
        self._last_summary = self._of_copies.summary = None
        method = getattr(stage, "value", stage)  # Lightning passes an enum.
        settings = method, self._options, self._steps.setdefault(trainer, Counter()), failures
        if adapter := failures.run(THE_REST, TrainerAdapter.start, self, trainer, *settings):
            self._adapters[trainer] = adapter

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if adapter := self._adapters.get(trainer):
            adapter.failures.run(THE_REST, adapter.finish)
            adapter.failures.run(THE_REST, self._close, trainer, None)
            adapter.failures.run(THE_REST, self._release_model)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if adapter := self._adapters.get(trainer):  # Lightning calls no teardown after this.
            adapter.failures.run(THE_REST, self._close, trainer, exception)
            adapter.failures.run(THE_REST, self._release_model)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if adapter := self._adapters.get(trainer):
            adapter.failures.run(THE_REST, adapter.finish_batch, ("train", None), batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if adapter := self._adapters.get(trainer):
            adapter.failures.run(THE_REST, adapter.finish_epoch, "train")

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if adapter := self._adapters.get(trainer):
            adapter.failures.run(TIMING, adapter.start_evaluation)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: Loader = None,
    ) -> None:
        if adapter := self._adapters.get(trainer):
            series = adapter.evaluation, dataloader_idx
            adapter.failures.run(THE_REST, adapter.finish_batch, series, batch)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if adapter := self._adapters.get(trainer):
            adapter.failures.run(THE_REST, adapter.finish_epoch, adapter.evaluation)

    # A run has only one of these three stages, and its adapter knows which.
    on_test_epoch_start = on_predict_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def _release_model(self) -> None:
        """A timer is often kept for its summary, and must not keep the model's memory."""
        for name in () if self._adapters else _MODELS_METHODS:
            vars(self).pop(name, None)

    def _close(self, trainer: Trainer, error: BaseException | None) -> None:
        if adapter := self._adapters.pop(trainer, None):
            self._last_summary = self._of_copies.summary = adapter.close(error)
