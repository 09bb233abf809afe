"""Hears what Lightning tells its profiler, which is nearly all that it does in a loop.

No callback hook brackets the fetch or the transfer, and those that exist depend on the timer's
place among the callbacks. So the timer listens to `trainer.profiler`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import lru_cache
from threading import get_ident
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling

from lightning_cudatime.integrations.lightning.namespaces import package_of
from lightning_cudatime.integrations.lightning.trainer import overrides, replaces
from lightning_cudatime.integrations.patches import Patch
from lightning_cudatime.measure.listener import Listener
from lightning_cudatime.measure.session import Callee

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# The patterns of Lightning's names for its actions. Those of hooks come once for each callback.
ACTIONS = {
    "training loop": r"run_training_epoch",  # Between the epoch's hooks
    "validation's zero_grad": r"\[LightningModule\].*\.on_validation_model_zero_grad",
    "fetch": r"\[\w+\]\.(train_dataloader|val|test|predict)_next",
    "transfer": r"\[Strategy\].*\.batch_to_device",
    "augment": r"\[Lightning(Data)?Module\].*\.on_after_batch_transfer",
    "batch start hook": r"\[Callback\].*\.on_(train|validation|test|predict)_batch_start",
    "step": r"run_training_batch|\[Strategy\].*\.(validation|test|predict)_step",
    "training_step": r"\[Strategy\].*\.training_step",  # Once for each run of a closure
    "before backward hook": r"\[Callback\].*\.on_before_backward",
    "after backward hook": r"\[Callback\].*\.on_after_backward",
    "manual optimizer step": r"optimizer_step",
    "before optimizer step hook": r"\[Callback\].*\.on_before_optimizer_step",
    "train batch end hook": r"\[Callback\].*\.on_train_batch_end",
    "last train batch end hook": r"\[LightningModule\].*\.on_train_batch_end",
    "evaluation end hook": r"\[Callback\].*\.on_(validation|test|predict)_epoch_end",
}
# The first never happens without the second.
_IMPLIED = {"transfer": "fetch", "augment": "transfer", "training_step": "step"}

_HOOK_ACTION = re.compile(r"\[(Callback|LightningModule|LightningDataModule)\](.*)\.(\w+)", re.S)
# These are the work of a phase, and no overhead on top of it.
_PHASE_HOOK = re.compile(r".*batch_transfer|transfer_batch_to_device|optimizer_.*|.*_clipping")

_MOST_KNOWN_NAMES = 4096  # Users may make up names without end.

Listeners = Callable[[str], Listener | None]  # By the action's name


def action_of(name: str) -> str | None:
    return next((it for it, form in ACTIONS.items() if re.fullmatch(form, name, re.S)), None)


def unheard(heard: Collection[str | None]) -> list[str]:
    """Actions that must have happened too, and so have a new name in this release of Lightning."""
    return [then for first, then in _IMPLIED.items() if first in heard and then not in heard]


def callee_of(trainer: Trainer, name: str) -> Callee | None:
    """Whose host time the action is, if it is a hook that does anything."""
    if name == "save_checkpoint":
        return "checkpoint", name
    if not (match := _HOOK_ACTION.fullmatch(name)):
        return None
    kind, owner, hook = match.groups()
    if kind != "Callback":
        is_empty = hook.startswith("on_") and not overrides(trainer, hook)
        return None if is_empty or _PHASE_HOOK.fullmatch(hook) else ("module", f"{owner}.{hook}")
    package = package_of(trainer)
    kinds = {
        package.callbacks.ProgressBar: "progress_bar",
        package.callbacks.Checkpoint: "checkpoint",
    }
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if callback.state_key == owner and replaces(callback, package.Callback, hook):
            kind = next(
                (it for base, it in kinds.items() if isinstance(callback, base)), "callback"
            )
            return kind, type(callback).__name__
    return None


def listen_to_profiler(until: ExitStack, trainer: Trainer, listener_for: Listeners) -> None:
    """`listener_for` is given each name once, and must not raise."""
    profiler, listeners = trainer.profiler, lru_cache(_MOST_KNOWN_NAMES)(listener_for)  # type: ignore[attr-defined]
    does_nothing = type(profiler) is package_of(trainer).profilers.PassThroughProfiler and not (
        vars(profiler).keys() & {"start", "stop", "profile"}
    )
    _StartOrStop(until, profiler, "start", listeners)
    _StartOrStop(until, profiler, "stop", listeners)
    if does_nothing:
        _Profile(until, profiler, listeners)


class _StartOrStop(Patch[Listeners]):
    def __init__(self, until: ExitStack, owner: object, name: str, listeners: Listeners) -> None:
        self._tell = Listener.__enter__ if name == "start" else Listener.__exit__
        super().__init__(until, owner, name, listeners)

    def __call__(self, action_name: str) -> None:
        self._method(action_name)
        is_heard = not is_dynamo_compiling() and get_ident() == self._thread
        if is_heard and (listener := self._observer(action_name)):
            self._tell(listener)


class _Unheard:
    """Half of Lightning's actions need no listener. This `with` block runs no Python at all."""

    __enter__ = __exit__ = "".format  # It takes any arguments, and gives nothing true.


class _Profile(Patch[Listeners]):
    """For a profiler that does nothing: hands out the action's listener in place of a generator.

    That spares each action the generator and two patches. It yields to whatever wraps them later.
    """

    def __init__(self, until: ExitStack, owner: Any, listeners: Listeners) -> None:
        self._start = owner.start
        self._known: dict[str, Listener | _Unheard] = {}
        super().__init__(until, owner, "profile", listeners)

    def __call__(self, action_name: str) -> Any:
        if (
            is_dynamo_compiling()
            or get_ident() != self._thread
            or self._owner.start is not self._start
        ):
            return self._method(action_name)
        if action_name in self._known:
            return self._known[action_name]
        if not (listener := self._observer(action_name)):
            return self._method(action_name)
        if len(self._known) < _MOST_KNOWN_NAMES:
            is_unheard = str(action_name).startswith("[") and not (
                listener.on_start or listener.on_stop
            )
            self._known[action_name] = _Unheard() if is_unheard else listener
        return listener
