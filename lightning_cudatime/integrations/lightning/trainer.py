"""What the timer reads from a Trainer, and where it leaves values for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_cudatime.integrations.ddp import has_sync_batchnorm
from lightning_cudatime.integrations.lightning.namespaces import package_of
from lightning_cudatime.integrations.peak_flops import look_up
from lightning_cudatime.model.schema import StepSettings
from lightning_cudatime.private_names import IF_PRESENT
from lightning_cudatime.words import as_unicode

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def replaces(owner: object, base: type, hook: str) -> bool:
    """Unlike Lightning's `is_overridden`, this does not raise on a hook that is no function."""
    if (method := getattr(owner, hook, None)) is None:
        return False
    return not hasattr(base, hook) or getattr(method, "__func__", None) is not getattr(base, hook)


def overrides(trainer: Trainer, hook: str) -> bool:
    """Whether the module or the datamodule does."""
    base = package_of(trainer).LightningModule
    return any(replaces(owner, base, hook) for owner in _data_hook_owners(trainer))


def _data_hook_owners(trainer: Trainer) -> list[Any]:
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    return [owner for owner in owners if owner is not None]


def loop_of(trainer: Trainer, stage: str) -> Any:
    if stage == "validation":
        is_fit = trainer.state.fn == "fit"
        return trainer.fit_loop.epoch_loop.val_loop if is_fit else trainer.validate_loop
    return trainer.fit_loop if stage == "train" else getattr(trainer, f"{stage}_loop")


def has_callback(trainer: Trainer, callback: object) -> bool:
    return any(each is callback for each in trainer.callbacks)  # type: ignore[attr-defined]


def ddp_model(trainer: Trainer) -> DistributedDataParallel | None:
    """The wrapper that trains in step with other ranks, if there is one."""
    model = trainer.model
    return model if isinstance(model, DistributedDataParallel) and trainer.world_size > 1 else None


def has_torch_profiler(trainer: Trainer) -> bool:
    return isinstance(trainer.profiler, package_of(trainer).profilers.PyTorchProfiler)  # type: ignore[attr-defined]


def hider_of_waits(trainer: Trainer) -> str | None:
    """Names what makes ranks wait for each other where no mark is, as sharded weights do."""
    if trainer.world_size == 1:
        return None
    strategy, strategies = trainer.strategy, package_of(trainer).strategies
    if (
        not isinstance(strategy, strategies.DDPStrategy)
        or isinstance(strategy, strategies.DeepSpeedStrategy)
        or (trainer.state.fn == "fit" and ddp_model(trainer) is None)
    ):
        return type(strategy).__name__
    if trainer.state.fn != "fit":
        return None
    if has_sync_batchnorm(trainer.lightning_module):
        return "SyncBatchNorm"
    if any(meta.sync.should for meta in _logged_on_step(trainer)):
        return "self.log(on_step=True, sync_dist=True)"
    return None


def _logged_on_step(trainer: Trainer) -> list[Any]:
    """The settings of each `self.log(on_step=True)` in training."""
    with IF_PRESENT:
        logged = trainer.fit_loop.epoch_loop._results.values()
        return [metric.meta for metric in logged if metric.meta.on_step]
    return []


def step_settings(trainer: Trainer) -> StepSettings:
    scaler, optimizers = getattr(trainer.precision_plugin, "scaler", None), trainer.optimizers
    batched = set(map(_is_batched, optimizers))
    return StepSettings(
        bar_keys=[as_unicode(meta.name) for meta in _logged_on_step(trainer) if meta.prog_bar],
        scaler_syncs=any(_scaler_syncs(scaler, it) for it in optimizers),
        optimizer_is_batched=False if False in batched else batched == {True} or None,
    )


def _is_batched(optimizer: torch.optim.Optimizer) -> bool | None:
    """Whether it updates many parameters in one kernel. On a GPU, torch's own do by default."""
    groups = optimizer.param_groups
    if not all("foreach" in group or group.get("fused") for group in groups):
        return None
    return all(group.get("fused") or group["foreach"] is not False for group in groups)


def _scaler_syncs(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """It reads on the host whether a gradient has overflowed, unless the optimizer checks that."""
    is_on = scaler is not None and scaler.is_enabled()
    return is_on and not any(group.get("fused") for group in optimizer.param_groups)


def stop_progress_bar(trainer: Trainer) -> None:
    """Until its own teardown, which comes last, the Rich bar redraws itself below all output."""
    bar: Any = trainer.progress_bar_callback
    if isinstance(bar, package_of(trainer).callbacks.RichProgressBar) and bar.progress:
        bar.progress.stop()


def directory_for_runs(trainer: Trainer) -> str | None:
    """Not `trainer.log_dir`, which is a broadcast and names a directory even with no logger."""
    logger = next((it for it in trainer.loggers if it.log_dir or it.save_dir), None)
    if logger is None:
        return None
    # Where ModelCheckpoint saves. MLflow takes any other folder in `save_dir` for an experiment.
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    directory = logger.log_dir or f"{logger.save_dir}/{logger.name}/{version}"
    return f"{directory}/cudatime"


def peak_flops(trainer: Trainer) -> int | None:
    """One device's FLOP/s at the trainer's precision."""
    monitor = import_module(f"{package_of(trainer).__name__}.callbacks.throughput_monitor")
    with IF_PRESENT:
        dtype = monitor._plugin_to_compute_dtype(trainer.precision_plugin)
        return look_up(monitor.get_available_flops, trainer.strategy.root_device, dtype)
    return None


def precision_that_casts_batches(trainer: Trainer) -> str | None:
    """Lightning does that on the host, between the fetch and the transfer."""
    plugin, base = trainer.precision_plugin, package_of(trainer).plugins.Precision
    casts = type(plugin).convert_input is not base.convert_input and plugin.precision != "32-true"
    return str(plugin.precision) if casts else None


def allows_empty_loaders(trainer: Trainer) -> bool:
    """If so, a rank whose evaluation loaders are empty skips every hook of that stage."""
    owners = _data_hook_owners(trainer)
    return any(owner.allow_zero_length_dataloader_with_multiple_devices for owner in owners)


def loaders(trainer: Trainer, stage: str) -> list[object]:
    with IF_PRESENT:
        combined = loop_of(trainer, stage)._combined_loader
        return [] if combined is None else combined.flattened
    return []


def combined_iterator(trainer: Trainer, stage: str) -> Any:
    """It has the loaders as `iterables`, and the `iterators` of those that are being read."""
    with IF_PRESENT:
        return loop_of(trainer, stage)._combined_loader._iterator
    return None


def validation_schedule(trainer: Trainer) -> dict[str, int | float | str | None]:
    names = ("val_check_interval", "check_val_every_n_epoch", "limit_val_batches")
    values = {name: getattr(trainer, name, None) for name in names}
    return {name: _plain(value) for name, value in values.items()}


def _plain(value: object) -> int | float | str | None:
    """Also of NumPy's numbers, and of a bool, which a file's reader takes for no number."""
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return None if value is None else str(value)


def validates_by_the_clock(trainer: Trainer) -> bool:
    """If so, each rank goes by its own watch, and they may validate after different batches."""
    counts_batches = isinstance(getattr(trainer, "val_check_interval", None), Real)
    return trainer.state.fn == "fit" and not counts_batches


def logger_step_getter(trainer: Trainer) -> Callable[[], int]:
    """For the x-axis of Lightning's rows. With two optimizers that is not `global_step`."""
    with IF_PRESENT:
        getter = partial(getattr, trainer.fit_loop.epoch_loop, "_batches_that_stepped")
        getter()
        return getter
    return lambda: max(trainer.global_step - 1, 0)


def only_accumulates(trainer: Trainer) -> bool:
    """Whether Lightning skips the update, and its row, in this training batch."""
    with IF_PRESENT:
        is_automatic = trainer.lightning_module.automatic_optimization
        return is_automatic and trainer.fit_loop._should_accumulate()
    return False


# The public properties of these two recompute every metric, which is slow and can be a collective.
def callback_metrics(trainer: Trainer) -> dict[str, torch.Tensor]:
    with IF_PRESENT:
        return trainer._logger_connector._callback_metrics
    return {}


def progress_bar_metrics(trainer: Trainer) -> dict[str, float]:
    with IF_PRESENT:
        return trainer._logger_connector._progress_bar_metrics
    return {}


def update_logged(trainer: Trainer, stage: str, name: str, value: torch.Tensor) -> bool:
    """Gives a new value to a key that an epoch-end hook has logged before, if one has."""
    with IF_PRESENT:
        results = trainer._results
        if results is not None and (key := f"on_{stage}_epoch_end.{name}") in results:
            results.update_metrics(key, value, 1)
            return True
    return False


def loader_result(trainer: Trainer, stage: str, loader: int) -> dict[str, torch.Tensor]:
    """What the ending evaluation will log, print and return for one of several loaders.

    `self.log` cannot add to it from an epoch-end hook. Older releases reject the key's suffix, and
    newer ones copy the value to every loader, so that all columns of their table show the last.
    """
    with IF_PRESENT:
        results: list[dict[str, torch.Tensor]] = loop_of(trainer, stage)._logged_outputs
        return results[min(loader, len(results) - 1)]  # An empty loader has no entry.
    return {}
