"""Hands figures to the Trainer's loggers and its history. Users' callbacks get no extra call."""

from __future__ import annotations

from copy import copy
from typing import Any

from lightning_cudatime.failures import Domain, Failures

# Those that file a row under the state's step. Others count their calls, as DVCLive's does.
_TAKE_A_STEP = {
    *("TensorBoardCallback", "WandbCallback", "MLflowCallback", "CometCallback"),
    *("ClearMLCallback", "NeptuneCallback", "SwanLabCallback"),
}


class Publisher:
    def __init__(self, trainer: Any, failures: Failures) -> None:
        self._trainer, self._failures = trainer, failures
        self._waiting: dict[str, float] = {}  # For the Trainer's next entry

    def log(self, values: dict[str, float], step: int) -> None:
        """Not by `trainer.log`, which prints, takes the loss's turn, and knows only this step."""
        trainer = self._trainer
        if entry := _first_training_entry(trainer.state.log_history, step):
            entry.update(values)
        else:
            self._waiting |= values
        state = copy(trainer.state)
        state.global_step = step
        for callback in trainer.callback_handler.callbacks:
            if logger := _logger_class(callback):  # Not a subclass's own `on_log`
                domain = Domain(f"logging to {type(callback).__name__}", owner=id(callback))
                arguments = callback, trainer.args, state, copy(trainer.control)
                named = {"logs": dict(values), "model": trainer.model}
                self._failures.run(domain, logger.on_log, *arguments, **named)

    def join_new_entry(self) -> None:
        """Call it when the Trainer has logged."""
        history = self._trainer.state.log_history
        if history and _is_of_training(history[-1]):
            history[-1].update(self._waiting)
            self._waiting = {}


def _logger_class(callback: object) -> Any:
    for kind in type(callback).__mro__:
        if (
            kind.__module__.startswith("transformers.integrations")
            and kind.__name__ in _TAKE_A_STEP
        ):
            return kind
    return None


def _first_training_entry(history: list[dict[str, Any]], step: int) -> dict[str, Any] | None:
    """At that step or after it."""
    found = None
    for entry in reversed(history):
        if entry.get("step", step) < step:
            break
        if _is_of_training(entry):
            found = entry
    return found


def _is_of_training(entry: dict[str, Any]) -> bool:
    """A model card makes a column of each key in an evaluation's entry."""
    return "loss" in entry or "train_runtime" in entry
