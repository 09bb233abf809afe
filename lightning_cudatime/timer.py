"""The timer for Fabric and plain loops."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from lightning_cudatime import phases
from lightning_cudatime.adapters.loop_run import LoopRun
from lightning_cudatime.adapters.timed_loader import TimedLoader
from lightning_cudatime.engine.starting import start_on_all_ranks
from lightning_cudatime.failures import leaves_no_traceback
from lightning_cudatime.options import Options, parse_dirpath, parse_reductions
from lightning_cudatime.phases import Stage
from lightning_cudatime.ranks.collectives import has_process_group
from lightning_cudatime.summary import Status, Summary
from lightning_cudatime.words import listed

T = TypeVar("T")

PhaseName = Literal["transfer", "augment", "forward", "backward", "optimizer"]
_COLUMNS = {name: phases.NAMES.index(f"{name}_time") for name in get_args(PhaseName)}


class LoopTimer:
    """Times a loop of your own as `CudaIterationTimer` times a Trainer's.

    Under torch.distributed, every rank creates it, calls :meth:`finish_epoch` and closes it.

    Args:
        model: The model as the loop calls it: on its device, and after DDP or ``fabric.setup``.
        device: Where the step runs. By default, where the model's first parameter is, or under
            NCCL the current GPU if that is on the CPU.
        reduce_fx: The figures of :meth:`finish_epoch`: any of ``"mean"``, ``"sum"``, ``"min"``,
            ``"max"``, ``"p50"``, ``"p95"`` and ``"p99"``.
        dirpath: The run folder. Without it nothing is written.
        print_summary: Print a table and the findings at the end, and a costly finding as soon as
            it is sure.
        batch_size_fn: Gives the number of samples in a batch, as the loader yields it.
        length_fn: Gives the number of tokens in it.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If ``reduce_fx`` names an unknown reduction, or the device is not known.

    Example::

        with LoopTimer(model, dirpath="runs/first") as timer:
            for batch in timer.wrap(loader):
                with timer.phase("forward"):
                    loss = model(batch)
                with timer.phase("backward"):
                    loss.backward()
                with timer.phase("optimizer"):
                    optimizer.step()
                    optimizer.zero_grad()
            print(timer.finish_epoch())
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        device: torch.device | str | int | None = None,
        reduce_fx: str | Sequence[str] = ("mean", "sum"),
        dirpath: str | Path | None = None,
        print_summary: bool = True,
        batch_size_fn: Callable[[Any], int] | None = None,
        length_fn: Callable[[Any], int] | None = None,
    ) -> None:
        options = Options(
            prog_bar=False,
            on_step=False,
            on_epoch=True,
            reductions=parse_reductions(reduce_fx),
            dirpath=parse_dirpath(dirpath),
            print_summary=print_summary,
            batch_size_fn=batch_size_fn,
            length_fn=length_fn,
        )
        device = _device_of(model, device)
        self._run = start_on_all_ranks(partial(LoopRun, model, device, options), device)
        self._last_summary: Summary | None = None
        atexit.register(self._close_at_exit)

    def wrap(self, loader: Iterable[T], stage: Stage = "train") -> TimedLoader[T]:
        """Gives the same batches, as often as the loader does, and makes an iteration of each.

        Raises:
            TypeError: If ``loader`` cannot be iterated over.
            ValueError: If ``stage`` is not "train", "validation", "test" or "predict".
        """
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise TypeError(f"wrap takes a loader or another iterable, not {loader!r}.")
        if stage not in get_args(Stage):
            raise ValueError(_not_one_of("stage", get_args(Stage), stage))
        return TimedLoader(loader, stage, self._run)

    def phase(self, name: PhaseName) -> AbstractContextManager[None]:
        """Books a ``with`` block to that phase. What is in no block is ``other_time``.

        Outside an iteration, and in compiled code, it does nothing.

        Raises:
            ValueError: If ``name`` is not "transfer", "augment", "forward", "backward" or
                "optimizer".
        """
        if is_dynamo_compiling():
            return nullcontext()
        if name not in _COLUMNS:
            raise ValueError(_not_one_of("phase", get_args(PhaseName), name))
        return _Block(self._run, _COLUMNS[name]) if self._run else nullcontext()

    def finish_epoch(self) -> dict[str, float]:
        """The figures since the last call, of every stage and over all ranks, by logging key.

        It waits for the device and the other ranks, so call it outside ``model.join()``. A time
        that was not measured has no key. The summary is the same without this call.
        """
        return (self._run and self._run.last_resort.run(self._run.finish_epoch)) or {}

    def summary(self) -> Summary:
        """Sums up the run so far. It has other ranks' iterations up to the last `finish_epoch`.

        Raises:
            RuntimeError: If the summary has failed, as a warning has said.
        """
        if (summary := self._run.summary() if self._run else self._last_summary) is None:
            raise RuntimeError("There is no summary. A warning has said why.")
        return summary

    def close(self) -> None:
        """Meets the other ranks, saves the run and prints it. Leaving the ``with`` does so too."""
        if run := self._run:
            run.last_resort.run(run.finish)
        self._close("finished", prints=True)

    def __enter__(self) -> LoopTimer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            is_success = isinstance(error, SystemExit) and not error.code
            self._close(
                "finished" if is_success else "interrupted", prints=leaves_no_traceback(error)
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in that of a model that holds the timer, is a timer that has been closed."""
        return {"_run": None, "_last_summary": self._last_summary}

    def _close_at_exit(self) -> None:
        """With no collective, since the other ranks may be gone."""
        has_failed = hasattr(sys, "last_value")
        self._close("interrupted" if has_failed else "finished", prints=not has_failed)

    def _close(self, status: Status, *, prints: bool) -> None:
        atexit.unregister(self._close_at_exit)
        run, self._run = self._run, None
        if run:
            self._last_summary = run.last_resort.run(run.close, status, prints=prints)


class _Block:
    def __init__(self, run: LoopRun, phase: int) -> None:
        self._run, self._phase = run, phase

    def __enter__(self) -> None:
        self._run.enter_block(self._phase)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._run.leave_block(has_failed=error is not None)


def _device_of(model: nn.Module, device: torch.device | str | int | None) -> torch.device:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}.")
    if device is not None:
        try:
            return torch.device(device)
        except RuntimeError as error:
            raise ValueError(f"device={device!r} names no device: {error}") from None
    parameter = next(model.parameters(), None)
    if parameter is None or parameter.is_meta:
        raise ValueError("The model has no parameter on a device, so pass device=...")
    if parameter.is_cpu and has_process_group() and torch.distributed.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())  # The weights are offloaded.
    return parameter.device


def _not_one_of(what: str, names: Sequence[str], given: object) -> str:
    return f"The {what}s are {listed(map(repr, names))}, and {given!r} is none of them."
