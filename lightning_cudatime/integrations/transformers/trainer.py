"""What the timer reads from Hugging Face's Trainer."""

from __future__ import annotations

from math import ceil
from typing import Any, Final

from transformers import DefaultFlowCallback, PrinterCallback, ProgressCallback, TrainerCallback
from transformers.trainer_utils import has_length

from lightning_cudatime.measure.forecast import ToDo

CHECKPOINT: Final = ("checkpoint", "the Trainer")


def kind_of(callback: TrainerCallback) -> str:
    module = type(callback).__module__
    if isinstance(callback, ProgressCallback | PrinterCallback) or module.endswith(".notebook"):
        return "progress_bar"
    return "logger" if module.startswith("transformers.integrations") else "callback"


def is_worth_timing(callback: TrainerCallback, hook: str) -> bool:
    """The timer's own hooks hold iterations' ends, and the flow's only set flags."""
    is_own = type(callback).__module__.startswith(str(__package__))
    is_inherited = getattr(type(callback), hook, None) in (None, getattr(TrainerCallback, hook))
    return not (is_own or is_inherited or type(callback) is DefaultFlowCallback)


def name_of_metrics(trainer: Any) -> str:
    """Of what follows an evaluation's last batch. sentence-transformers has an `evaluator`."""
    if (evaluator := getattr(trainer, "evaluator", None)) is not None:
        return type(evaluator).__name__
    return "compute_metrics" if trainer.compute_metrics else "gathering the results"


def is_empty(loader: Any) -> bool:
    return has_length(loader) and not len(loader)


def validation_schedule(trainer: Any) -> dict[str, int | float | str | None]:
    strategy = trainer.args.eval_strategy.value
    steps = {"eval_steps": trainer.state.eval_steps} if strategy == "steps" else {}
    return {"eval_strategy": strategy, **steps}


def to_do(trainer: Any, *, is_evaluating: bool) -> ToDo:
    """It only reads counters, so any thread may."""
    state, strategy = trainer.state, trainer.args.eval_strategy.value
    step, last = state.global_step, state.max_steps
    has_length = state.num_train_epochs <= last  # Or else it is the largest integer.
    epoch = int(state.epoch or 0)
    epoch_ends = max(state.num_train_epochs - epoch, 0) if has_length else 0
    validations = int(trainer.control.should_evaluate and not is_evaluating)  # At this step
    if strategy == "epoch":
        validations += epoch_ends
    elif strategy == "steps" and step < last:  # The last step has one too.
        validations += ceil(last / state.eval_steps) - step // state.eval_steps
    return ToDo(
        stage="train",
        step=step,
        iterations=max(last - step, 0),
        epoch=min(epoch, state.num_train_epochs - 1),
        epochs=state.num_train_epochs if has_length else None,
        epoch_ends=epoch_ends,
        validations=validations,
        may_stop_early=any(
            "EarlyStopping" in type(it).__name__ for it in trainer.callback_handler.callbacks
        ),
    )


def stop_progress_bar(trainer: Any) -> None:
    """After an exception it is still open, and would redraw itself below the summary."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
            callback.training_bar.close()
