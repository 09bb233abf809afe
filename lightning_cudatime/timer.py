"""The timer for Fabric and plain loops."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from math import inf
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import is_dynamo_compiling

from lightning_cudatime.distributed.group import Group, has_process_group
from lightning_cudatime.failures import THE_REST, TIMING, Failures, warn
from lightning_cudatime.imports import import_quietly
from lightning_cudatime.integrations.ddp import ddp_wrappers
from lightning_cudatime.integrations.loop import LoopAdapter
from lightning_cudatime.integrations.peak_flops import look_up
from lightning_cudatime.integrations.timed_loader import TimedLoader
from lightning_cudatime.model.phases import STAGES, Stage
from lightning_cudatime.model.schema import LOOP
from lightning_cudatime.options import Options
from lightning_cudatime.running.run import Plan, start_run
from lightning_cudatime.running.timers import SelfClosingTimer
from lightning_cudatime.words import listed

T = TypeVar("T")

PhaseName = Literal["transfer", "augment", "forward", "backward", "optimizer"]
_PHASES = {name: f"{name}_time" for name in get_args(PhaseName)}
_PEAKS = "lightning_fabric.utilities.throughput"  # Its import takes a second.


class LoopTimer(SelfClosingTimer[LoopAdapter]):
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
        process_group: The ranks that are timed together. By default, all.
        log_fn: Is given rank 0's means since the last row, and their step, as ``fabric.log_dict``
            takes them.
        log_every_n_steps: How many iterations a row stands for.
        peak_flops: One device's peak FLOP/s, for MFU. Given the dtype that the step computes in,
            the timer looks the card up. The model needs a ``flops_per_batch``.
        profile: Takes a kernel trace of these training steps, as in ``range(100, 103)``. With
            ``"auto"`` it takes one, once, if that would settle a finding.
        hang_after: After so many seconds without progress, say on stderr where each rank stands.
            ``"auto"`` is two minutes, or ten times the longest such pause. None turns it off.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range, or the device is not known.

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
        process_group: dist.ProcessGroup | None = None,
        log_fn: Callable[[dict[str, float], int], object] | None = None,
        log_every_n_steps: int = 50,
        peak_flops: float | torch.dtype | None = None,
        profile: Literal["auto"] | range | None = None,
        hang_after: float | Literal["auto"] | None = "auto",
    ) -> None:
        options = Options.parse(
            reduce_fx,
            dirpath,
            hang_after,
            print_summary=print_summary,
            batch_size_fn=batch_size_fn,
            length_fn=length_fn,
            profile=profile,
        )
        _check(log_fn, log_every_n_steps, peak_flops)
        group = _group_of(model, device, process_group)
        inner = next((wrapper.module for wrapper in ddp_wrappers(model)), model)
        log = logging.getLogger("lightning_cudatime")
        plan = Plan(LOOP, group, options, inner, log, group.broadcast)
        failures = Failures(group.rank)
        adapt = partial(
            LoopAdapter, model=model, log_fn=log_fn, row_interval=int(log_every_n_steps)
        )
        if isinstance(peak_flops, torch.dtype):  # Now, while no other code draws random numbers
            failures.run(THE_REST, import_quietly, _PEAKS)
        if adapter := failures.run(THE_REST, start_run, plan, adapt, failures):
            self._open(adapter)
            adapter.run.session.find_peak_flops = partial(_peak_flops, group.device, peak_flops)
            failures.run(TIMING, adapter.attach)

    def wrap(self, loader: Iterable[T], stage: Stage = "train") -> TimedLoader[T]:
        """Gives the same batches, as often as the loader does, and makes an iteration of each.

        Raises:
            TypeError: If ``loader`` cannot be iterated over.
            ValueError: If ``stage`` is not "train", "validation", "test" or "predict".
        """
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise TypeError(f"wrap takes a loader or another iterable, not {loader!r}.")
        if stage not in STAGES:
            raise ValueError(_not_one_of("stage", STAGES, stage))
        return TimedLoader(
            loader, weakref.ref(self._adapter) if self._adapter else lambda: None, stage
        )

    def phase(self, name: PhaseName) -> AbstractContextManager[None]:
        """Counts a ``with`` block as that phase. What is in no block is ``other_time``.

        Outside an iteration, and in compiled code, it does nothing.

        Raises:
            ValueError: If ``name`` is not "transfer", "augment", "forward", "backward" or
                "optimizer".
        """
        if is_dynamo_compiling():
            return nullcontext()
        if name not in _PHASES:
            raise ValueError(_not_one_of("phase", get_args(PhaseName), name))
        return _Block(self._adapter, _PHASES[name]) if self._adapter else nullcontext()

    def finish_epoch(self) -> dict[str, float]:
        """The figures since the last call, of every stage and over all ranks, by logging key.

        It waits for the device and the other ranks, so call it outside ``model.join()``. A time
        that was not measured has no key. The summary is the same without this call.
        """
        adapter = self._adapter
        return (adapter and adapter.failures.run(THE_REST, adapter.finish_epoch)) or {}

    def close(self) -> None:
        """Gathers all ranks' figures, saves and prints the run, as leaving the ``with`` does."""
        if adapter := self._adapter:
            adapter.failures.run(THE_REST, adapter.finish_epoch, is_last=True)
            adapter.failures.run(THE_REST, self._close, None)

    def __enter__(self) -> LoopTimer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif adapter := self._adapter:
            is_success = isinstance(error, SystemExit) and not error.code
            adapter.failures.run(THE_REST, self._close, None if is_success else error)


@dataclass
class _Block:
    adapter: LoopAdapter
    phase: str

    def __enter__(self) -> None:
        self.adapter.failures.run(TIMING, self.adapter.enter_block, self.phase)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.adapter.failures.run(TIMING, self.adapter.leave_block, error is not None)


def _check(log_fn: object, log_every_n_steps: object, peak_flops: object) -> None:
    if log_fn is not None and not callable(log_fn):
        raise TypeError(
            f"log_fn must be a function of a row and its step, or None, not {log_fn!r}."
        )
    if not isinstance(log_every_n_steps, Integral):
        raise TypeError(f"log_every_n_steps must be a whole number, not {log_every_n_steps!r}.")
    if int(log_every_n_steps) < 1:
        raise ValueError(f"log_every_n_steps must be at least 1, not {log_every_n_steps}.")
    if not isinstance(peak_flops, Real | torch.dtype | None):
        raise TypeError(f"peak_flops must be a number, a torch.dtype or None, not {peak_flops!r}.")
    if isinstance(peak_flops, Real) and not 1 <= float(peak_flops) < inf:
        raise ValueError(f"peak_flops must be FLOP/s, such as 989e12, not {peak_flops}.")


def _group_of(
    model: nn.Module, device: torch.device | str | int | None, group: dist.ProcessGroup | None
) -> Group:
    if group is not None and not (has_process_group() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"process_group must be a group that this rank is in, not {group!r}.")
    device = _device_of(model, device, group)
    if has_process_group():
        return Group(dist.get_rank(group), dist.get_world_size(group), device, group)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        warn("there is no process group yet, so this LoopTimer takes its rank for the only one.")
    return Group(0, 1, device)


def _device_of(
    model: nn.Module, device: torch.device | str | int | None, group: dist.ProcessGroup | None
) -> torch.device:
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
    if parameter.is_cpu and has_process_group() and _trains_on_a_gpu(group):
        return torch.device("cuda", torch.cuda.current_device())  # The weights are offloaded.
    return parameter.device


def _trains_on_a_gpu(group: dist.ProcessGroup | None) -> bool:
    """A job on the CPU may have NCCL by default, but it has not started CUDA."""
    if dist.get_backend(group) == "nccl":
        return True
    has_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return has_started and "cuda:nccl" in dist.get_backend_config(group)


def _peak_flops(device: torch.device, given: float | torch.dtype | None) -> float | None:
    if not isinstance(given, torch.dtype):
        return given and float(given)
    return look_up(import_module(_PEAKS).get_available_flops, device, given)


def _not_one_of(what: str, names: Sequence[str], given: object) -> str:
    return f"The {what}s are {listed(map(repr, names))}, and {given!r} is none of them."
