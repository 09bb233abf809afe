"""The only module that wraps anything of Lightning or torch, or uses their private names.

No callback hook brackets the fetch or the transfer, and those that exist depend on the timer's
place among the callbacks. The trainer's profiler is told of nearly everything, so the timer listens
there. Nothing is put on the module or the datamodule, where it would be saved, copied and taken for
an override.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lightning_cudatime.namespaces import package_of
from lightning_cudatime.taps import ActionTap, CallTap, Listener, ProfileBypass, Tap

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Activity(Enum):
    """Something that Lightning does, whose start and stop can be heard."""

    TRAINING_LOOP = auto()  # From after the last epoch-start hook to before the first epoch-end one
    VALIDATION_ZERO_GRAD = auto()  # The first sign of validation in `fit`, unless accumulating
    VALIDATION_IN_FIT = auto()  # With the start of its loaders, which no hook precedes
    BROADCAST = auto()  # Of the SIGTERM flag, before each training fetch under DDP
    FETCH = auto()
    TRANSFER = auto()  # transfer_batch_to_device and on_after_batch_transfer
    AUGMENT = auto()
    BATCH_START_HOOK = auto()  # Each callback's
    STEP = auto()
    TRAIN_BATCH_END_HOOK = auto()  # Each callback's
    LAST_TRAIN_BATCH_END_HOOK = auto()  # The module's, after which Lightning writes its row
    EVALUATION_END_HOOK = auto()  # Each callback's


_ACTIONS = {
    Activity.TRAINING_LOOP: r"run_training_epoch",
    Activity.VALIDATION_ZERO_GRAD: r"\[LightningModule\].*\.on_validation_model_zero_grad",
    Activity.FETCH: r"\[\w+\]\.(train_dataloader|val|test|predict)_next",
    Activity.TRANSFER: r"\[Strategy\].*\.batch_to_device",
    Activity.AUGMENT: r"\[Lightning(Data)?Module\].*\.on_after_batch_transfer",
    Activity.BATCH_START_HOOK: r"\[Callback\].*\.on_(train|validation|test|predict)_batch_start",
    Activity.STEP: r"run_training_batch|\[Strategy\].*\.(validation|test|predict)_step",
    Activity.TRAIN_BATCH_END_HOOK: r"\[Callback\].*\.on_train_batch_end",
    Activity.LAST_TRAIN_BATCH_END_HOOK: r"\[LightningModule\].*\.on_train_batch_end",
    Activity.EVALUATION_END_HOOK: r"\[Callback\].*\.on_(validation|test|predict)_epoch_end",
}

Listeners = Mapping[Activity, Listener]


def tap_trainer(trainer: Trainer, on_start: Listeners, on_stop: Listeners) -> Iterator[Tap]:
    """Yields each tap as it is installed, so that the caller can remove them after any failure."""
    profiler = trainer.profiler  # type: ignore[attr-defined]
    does_nothing = type(profiler) is package_of(trainer).profilers.PassThroughProfiler and not (
        vars(profiler).keys() & {"start", "stop", "profile"}
    )
    yield ActionTap(profiler, "start", partial(_listener_for, on_start))
    yield ActionTap(profiler, "stop", partial(_listener_for, on_stop))
    if does_nothing:
        yield ProfileBypass(profiler, lambda action: _activity_of(action) is not None)

    def tap(owner: object, method: str, activity: Activity) -> Tap:
        return CallTap(owner, method, on_start.get(activity), on_stop.get(activity))

    loop = trainer.fit_loop.epoch_loop
    yield tap(loop.val_loop, "run", Activity.VALIDATION_IN_FIT)
    if hasattr(loop, "_broadcast_sigterm_tensor"):  # Since Lightning 2.5.2
        yield tap(loop, "_broadcast_sigterm_tensor", Activity.BROADCAST)


def _activity_of(action: str) -> Activity | None:
    for activity, pattern in _ACTIONS.items():
        if re.fullmatch(pattern, str(action), re.DOTALL):
            return activity
    return None


def _listener_for(listeners: Listeners, action: str) -> Listener | None:
    activity = _activity_of(action)
    return listeners.get(activity) if activity else None


def _data_hook_owners(trainer: Trainer) -> list[Any]:
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    return [owner for owner in owners if owner is not None]


def has_callback(trainer: Trainer, callback: object) -> bool:
    return any(each is callback for each in trainer.callbacks)  # type: ignore[attr-defined]


def overrides_augment(trainer: Trainer) -> bool:
    is_overridden = package_of(trainer).utilities.model_helpers.is_overridden
    return any(is_overridden("on_after_batch_transfer", it) for it in _data_hook_owners(trainer))


def allows_empty_loaders(trainer: Trainer) -> bool:
    """If so, a rank whose evaluation loaders are empty skips every hook of that stage."""
    owners = _data_hook_owners(trainer)
    return any(owner.allow_zero_length_dataloader_with_multiple_devices for owner in owners)


def validates_by_the_clock(trainer: Trainer) -> bool:
    """If so, each rank goes by its own watch, and they may validate after different batches."""
    has_interval = getattr(trainer, "_val_check_time_interval", None) is not None
    return has_interval and trainer.state.fn == "fit"


def logger_step(trainer: Trainer) -> int:
    """The x-axis of Lightning's rows. With two optimizers it is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def row_interval(trainer: Trainer) -> int:
    """0 if Lightning writes no rows."""
    return trainer.log_every_n_steps  # type: ignore[attr-defined, no-any-return]


def writes_training_row(trainer: Trainer) -> bool:
    """Whether Lightning, if it writes rows, writes one for the training batch that is ending."""
    due = (logger_step(trainer) + 1) % row_interval(trainer) == 0 or trainer.should_stop
    return due and not (
        trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization
    )


# The public properties of these two recompute every metric, which is slow and can be a collective.
def callback_metrics(trainer: Trainer) -> dict[str, torch.Tensor]:
    return trainer._logger_connector._callback_metrics


def progress_bar_metrics(trainer: Trainer) -> dict[str, float]:
    return trainer._logger_connector._progress_bar_metrics


def loader_result(trainer: Trainer, loader: int) -> dict[str, torch.Tensor]:
    """What the ending evaluation will log, print and return for one of several loaders.

    `self.log` cannot add to it from an epoch-end hook. Older releases reject the key's suffix, and
    newer ones copy the value to every loader, so that all columns of their table show the last.
    """
    results = trainer._active_loop._logged_outputs  # type: ignore[union-attr]
    return results[min(loader, len(results) - 1)]  # An empty loader has no entry.


def current_stream_getter(device_index: int) -> Callable[[], int]:
    """Returns a function that gives the handle of this thread's current stream on the device."""
    # 0.08 us a call on an H200, against 4.6 for the public way.
    if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        torch.cuda.init()  # type: ignore[no-untyped-call]
        return partial(raw_stream, device_index)
    return lambda: torch.cuda.current_stream(device_index).cuda_stream
