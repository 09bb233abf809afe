"""What Lightning does in a loop, and the names under which it tells its profiler."""

from __future__ import annotations

import re
from collections.abc import Collection
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from lightning_cudatime.probes.namespaces import package_of
from lightning_cudatime.summary import Payer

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
    BATCH_START_HOOK = auto()  # Each callback's, as with all hooks below
    STEP = auto()
    TRAINING_STEP_METHOD = auto()  # Once for each run of an automatic optimizer's closure
    BUFFER_BROADCAST = auto()
    BEFORE_BACKWARD_HOOK = auto()
    AFTER_BACKWARD_HOOK = auto()
    MANUAL_BACKWARD = auto()
    MANUAL_OPTIMIZER_STEP = auto()
    MANUAL_CLOSURE = auto()  # With the hooks before the update
    BEFORE_OPTIMIZER_STEP_HOOK = auto()
    TRAIN_BATCH_END_HOOK = auto()
    LAST_TRAIN_BATCH_END_HOOK = auto()  # The module's, after which Lightning writes its row
    EVALUATION_END_HOOK = auto()


_ACTIONS = {
    Activity.TRAINING_LOOP: r"run_training_epoch",
    Activity.VALIDATION_ZERO_GRAD: r"\[LightningModule\].*\.on_validation_model_zero_grad",
    Activity.FETCH: r"\[\w+\]\.(train_dataloader|val|test|predict)_next",
    Activity.TRANSFER: r"\[Strategy\].*\.batch_to_device",
    Activity.AUGMENT: r"\[Lightning(Data)?Module\].*\.on_after_batch_transfer",
    Activity.BATCH_START_HOOK: r"\[Callback\].*\.on_(train|validation|test|predict)_batch_start",
    Activity.STEP: r"run_training_batch|\[Strategy\].*\.(validation|test|predict)_step",
    Activity.TRAINING_STEP_METHOD: r"\[Strategy\].*\.training_step",
    Activity.BEFORE_BACKWARD_HOOK: r"\[Callback\].*\.on_before_backward",
    Activity.AFTER_BACKWARD_HOOK: r"\[Callback\].*\.on_after_backward",
    Activity.MANUAL_OPTIMIZER_STEP: r"optimizer_step",
    Activity.BEFORE_OPTIMIZER_STEP_HOOK: r"\[Callback\].*\.on_before_optimizer_step",
    Activity.TRAIN_BATCH_END_HOOK: r"\[Callback\].*\.on_train_batch_end",
    Activity.LAST_TRAIN_BATCH_END_HOOK: r"\[LightningModule\].*\.on_train_batch_end",
    Activity.EVALUATION_END_HOOK: r"\[Callback\].*\.on_(validation|test|predict)_epoch_end",
}

_HOOK_ACTION = re.compile(r"\[(Callback|LightningModule|LightningDataModule)\](.*)\.(\w+)", re.S)
# These are the work of a phase, and no overhead on top of it.
_PHASE_HOOK = re.compile(r".*batch_transfer|transfer_batch_to_device|optimizer_.*|.*_clipping")

# The first never happens without the second.
_IMPLIED = {
    Activity.TRANSFER: Activity.FETCH,
    Activity.AUGMENT: Activity.TRANSFER,
    Activity.TRAINING_STEP_METHOD: Activity.STEP,
}


def unheard_activities(heard: Collection[Activity | None]) -> list[Activity]:
    """Those that must have happened too, and so have a new name in this release of Lightning."""
    return [then for first, then in _IMPLIED.items() if first in heard and then not in heard]


def activity_of(action: str) -> Activity | None:
    for activity, pattern in _ACTIONS.items():
        if re.fullmatch(pattern, action, re.DOTALL):
            return activity
    return None


def payer_of(trainer: Trainer, action: str) -> Payer | None:
    if action == "save_checkpoint":
        return Payer("checkpoint", action)
    if not (match := _HOOK_ACTION.fullmatch(action)):
        return None
    kind, owner, hook = match.groups()
    if kind == "Callback":
        return _callback_payer(trainer, owner, hook)
    if _PHASE_HOOK.fullmatch(hook) or (hook.startswith("on_") and not overrides(trainer, hook)):
        return None
    return Payer("module", f"{owner}.{hook}")


def _callback_payer(trainer: Trainer, state_key: str, hook: str) -> Payer | None:
    package = package_of(trainer)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if callback.state_key == state_key and _replaces(callback, package.Callback, hook):
            name = type(callback).__name__
            if isinstance(callback, package.callbacks.ProgressBar):
                return Payer("progress_bar", name)
            if isinstance(callback, package.callbacks.Checkpoint):
                return Payer("checkpoint", name)
            return Payer("callback", name)
    return None


def _replaces(owner: object, base: type, hook: str) -> bool:
    """Unlike Lightning's `is_overridden`, this does not raise on a hook that is no function."""
    if (method := getattr(owner, hook, None)) is None:
        return False
    return not hasattr(base, hook) or getattr(method, "__func__", None) is not getattr(base, hook)


def data_hook_owners(trainer: Trainer) -> list[Any]:
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    return [owner for owner in owners if owner is not None]


def overrides(trainer: Trainer, hook: str) -> bool:
    """Whether the module or the datamodule does."""
    base = package_of(trainer).LightningModule
    return any(_replaces(owner, base, hook) for owner in data_hook_owners(trainer))
