"""The callback that users add to Hugging Face's Trainer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from transformers import Trainer, TrainerCallback

from lightning_cudatime.failures import LOGGING, THE_REST, TIMING, Failures
from lightning_cudatime.integrations.transformers.adapter import TrainerAdapter
from lightning_cudatime.options import Options
from lightning_cudatime.running.timers import SelfClosingTimer


class CudaIterationCallback(SelfClosingTimer[TrainerAdapter], TrainerCallback):
    """Times ``Trainer.train``. An iteration is one of its steps, with all of that step's batches.

    The arguments are those of `CudaIterationTimer`. By default the run folder is under
    ``output_dir/_cudatime``, which ``push_to_hub`` leaves out.

    Example::

        trainer = Trainer(model, args, train_dataset=data, callbacks=[CudaIterationCallback()])
    """

    _error_at_exit = SystemExit()  # The Trainer has not come to its end.

    def __init__(
        self,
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
            print_summary=print_summary,
            batch_size_fn=batch_size_fn,
            length_fn=length_fn,
            profile=profile,
        )

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self._close(RuntimeError("the Trainer has started again"))
        failures = Failures(args.process_index)
        if adapter := failures.run(THE_REST, self._start, failures):
            self._open(adapter)
            failures.run(TIMING, adapter.hear_callbacks_after, self)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._tell(TrainerAdapter.start_epoch)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._tell(TrainerAdapter.start_update)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._tell(TrainerAdapter.stop_update)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._tell(TrainerAdapter.finish_step)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._tell(TrainerAdapter.finish_evaluation_batch)

    def on_log(self, *_: Any, **__: Any) -> None:
        if adapter := self._adapter:
            adapter.failures.run(LOGGING, adapter.publisher.join_new_entry)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._finish_epoch("validation")

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._finish_epoch("train")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close(None)

    def _start(self, failures: Failures) -> TrainerAdapter | None:
        return TrainerAdapter.start(_calling_trainer(), self._options, failures, self._close)

    def _tell(self, event: Callable[[TrainerAdapter], None]) -> None:
        if adapter := self._adapter:
            adapter.failures.run(TIMING, event, adapter)

    def _finish_epoch(self, stage: str) -> None:
        """Not by `_tell`: a rank whose timing has failed must still join the collectives."""
        if adapter := self._adapter:
            adapter.failures.run(THE_REST, adapter.finish_epoch, stage)


def _calling_trainer() -> Trainer:
    """No hook is given the Trainer, or brackets the fetch, the passes or a checkpoint."""
    frame = inspect.currentframe()
    while frame:
        if isinstance(owner := frame.f_locals.get("self"), Trainer):
            return owner
        frame = frame.f_back
    raise RuntimeError("on_train_begin was not called by a transformers.Trainer")
