"""The usual iteration timer, as a baseline: the host clock, and `self.log` in every batch."""

from time import perf_counter
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer


class HostTimer(Callback):
    def __init__(self, prog_bar: bool = True, on_step: bool = True, on_epoch: bool = True) -> None:
        self._flags = {"prog_bar": prog_bar, "on_step": on_step, "on_epoch": on_epoch}
        self._previous_end: dict[str, float] = {}

    def _log_since_previous_end(
        self, module: LightningModule, stage: str, name: str, batch: Any
    ) -> None:
        if stage in self._previous_end:  # An epoch's first batch has none.
            seconds = perf_counter() - self._previous_end[stage]
            module.log(f"{stage}/{name}", seconds, batch_size=len(batch["image"]), **self._flags)

    def _end_batch(self, module: LightningModule, stage: str, batch: Any) -> None:
        self._log_since_previous_end(module, stage, "iter_time", batch)
        self._previous_end[stage] = perf_counter()

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._previous_end.pop("train", None)

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, *_: int
    ) -> None:
        self._log_since_previous_end(module, "train", "data_time", batch)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, *_: int
    ) -> None:
        self._end_batch(module, "train", batch)

    def on_validation_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._previous_end.pop("validation", None)

    def on_validation_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, *_: int
    ) -> None:
        self._log_since_previous_end(module, "validation", "data_time", batch)

    def on_validation_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, *_: int
    ) -> None:
        self._end_batch(module, "validation", batch)
