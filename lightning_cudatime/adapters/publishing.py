"""Hands figures to Lightning: to its loggers, its monitors and its progress bar.

Only an epoch's figures go through `self.log`. It costs hundreds of microseconds, and would put a
value that arrives late on the wrong step.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from lightning_cudatime import _core
from lightning_cudatime.adapters.outlet import Outlet
from lightning_cudatime.failures import FuseBox
from lightning_cudatime.options import Options
from lightning_cudatime.phases import (
    HEADLINE,
    NAMES,
    SECONDS_PER_NANOSECOND,
    Loader,
    Stage,
    is_logged,
    key,
)
from lightning_cudatime.probes import of_trainer
from lightning_cudatime.probes.namespaces import package_of
from lightning_cudatime.probes.taps import Tap
from lightning_cudatime.statistics.keys import epoch_values, reduced_times
from lightning_cudatime.statistics.tally import Series, Tally, iterations_in

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def _tensor(value: float) -> torch.Tensor:
    # On the CPU, or it would stall the GPU.
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


def _tensors(values: Mapping[str, float]) -> dict[str, torch.Tensor]:
    return {name: _tensor(value) for name, value in values.items()}


class Publisher:
    def __init__(
        self, trainer: Trainer, options: Options, column_names: Sequence[str], fuses: FuseBox
    ) -> None:
        self._trainer = trainer
        self._options = options
        self._column_names = column_names
        self._fuses = fuses
        self._step_suffix = options.mean_suffix("step")
        self._live_keys = [
            (column, key("train", NAMES[column]), key("train", NAMES[column] + self._step_suffix))
            for column in HEADLINE
        ]
        self._epoch_keys: set[str] = set()
        self._known_outlets: dict[int, Outlet] = {}

    def tap_loggers(self) -> Iterator[Tap]:
        """On every rank, since Lightning gives an epoch's row to each rank's loggers."""
        for outlet in self._outlets():
            yield from outlet.tap()

    def show_live(self, times: Mapping[int, int], *, from_run_clock: bool) -> None:
        """Shows one training iteration. Host times in place of the GPU's feed only monitors."""
        monitors = of_trainer.callback_metrics(self._trainer)
        bar = of_trainer.progress_bar_metrics(self._trainer)
        for column, bare_key, step_key in self._live_keys:
            seconds = times.get(column, 0) * SECONDS_PER_NANOSECOND
            monitors[bare_key] = monitors[step_key] = _tensor(seconds)
            if from_run_clock and self._options.prog_bar:
                bar[step_key] = seconds
            else:
                bar.pop(step_key, None)

    def write_row(self, row: _core.Row) -> None:
        stage, loader = row.series
        scale = SECONDS_PER_NANOSECOND / row.count
        means = {
            key(stage, name + self._step_suffix, loader): total * scale
            for column, total in sorted(row.sum.items())
            if is_logged(name := self._column_names[column], "mean")
        }
        if stage == "train":  # As Lightning does. Rows are all written before their epoch is over.
            means["epoch"] = self._trainer.current_epoch
        self._write(means, row.step)

    def log_epoch(self, stage: Stage, epoch: Tally) -> None:
        """Logs figures that are already reduced. Call it from an epoch-end hook, on every rank."""
        for (_, loader), series in epoch.by_series().items():
            values = epoch_values((stage, loader), series, self._options)
            if stage == "predict":  # self.log raises there.
                self._write(values, of_trainer.logger_step_getter(self._trainer)())
                continue
            self._epoch_keys.update(values)
            self._feed_monitors(stage, loader, series, values)
            if loader is None:
                self._log(stage, values)
            else:
                of_trainer.loader_result(self._trainer, loader).update(_tensors(values))

    def _feed_monitors(
        self, stage: Stage, loader: Loader, series: Series, logged: Mapping[str, float]
    ) -> None:
        values, times = dict(logged), series.device
        if not times:  # A monitor raises on a missing key, so host times stand in.
            times = series.dropped
            values |= reduced_times((stage, loader), times, self._options)
        for name, statistic in times.items():
            if is_logged(name, "mean"):
                values[key(stage, name, loader)] = statistic.mean(iterations_in(times))
        of_trainer.callback_metrics(self._trainer).update(_tensors(values))

    def _log(self, stage: Stage, values: Mapping[str, float]) -> None:
        # Without per-step values, the bar shows the epoch's means in their place.
        fills_bar = self._options.prog_bar and not self._options.on_step and stage == "train"
        bar_keys = {key(stage, NAMES[column]) for column in HEADLINE if fills_bar}
        for name, value in values.items():
            self._trainer.lightning_module.log(
                name,
                _tensor(value),
                prog_bar=name in bar_keys,
                on_step=False,
                on_epoch=True,
                batch_size=1,
                add_dataloader_idx=False,
                # Together these say "already reduced": no second collective, and no warning.
                sync_dist=True,
                rank_zero_only=True,
            )

    def _write(self, values: dict[str, float], step: int) -> None:
        for outlet in self._outlets() if self._trainer.is_global_zero else ():
            outlet.write(values, step)

    def _outlets(self) -> Iterator[Outlet]:
        wandb = package_of(self._trainer).loggers.WandbLogger
        for logger in self._trainer.loggers:
            if id(logger) not in self._known_outlets:
                self._known_outlets[id(logger)] = Outlet(
                    logger, self._epoch_keys, self._fuses, carries_step_on=isinstance(logger, wandb)
                )
            yield self._known_outlets[id(logger)]
