"""Marks the last local gradient of a backward, after which DDP only waits for other ranks."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from lightning_cudatime._core import Recorder
from lightning_cudatime.failures import Fuse
from lightning_cudatime.phases import BACKWARD, GRADIENT_SYNC
from lightning_cudatime.probes import of_torch

# All parameters are hooked until this many steps in a row have ended on a known one.
_STEPS_TO_LEARN = 8
# And again once in so many steps. A prime, so that no short cycle of graphs escapes the check.
_STEPS_BETWEEN_CHECKS = 251


class Gradients:
    """Cuts the wait for other ranks off each backward. It does nothing until it follows a model."""

    def __init__(self, recorder: Recorder, fuse: Fuse) -> None:
        self._recorder = recorder
        self._listener = fuse.protect(self._finish_gradient)
        self._last: LastGradient | None = None

    def follow(self, model: DistributedDataParallel | None) -> None:
        """Starts afresh, since an epoch may train other parameters than the one before."""
        if self._last:
            self._last.remove()
        self._last = None if model is None else LastGradient(model, self._listener)

    def start_step(self) -> None:
        if self._last:
            self._last.start_step()

    def start_backward(self) -> None:
        if self._last and self._recorder.phase() == BACKWARD:
            self._last.start_backward()

    def stop_backward(self) -> None:
        if self._last and self._last.stop_backward() and self._recorder.phase() == GRADIENT_SYNC:
            self._recorder.relabel(BACKWARD)

    def _finish_gradient(self) -> None:
        """May be told of several. The wait for other ranks starts at the last."""
        if self._recorder.phase() in (BACKWARD, GRADIENT_SYNC):
            self._recorder.relabel(BACKWARD)
            self._recorder.mark(GRADIENT_SYNC)


class LastGradient:
    """A hook on each parameter and its mark cost microseconds, so this learns which come last."""

    def __init__(self, model: DistributedDataParallel, listener: Callable[[], object]) -> None:
        self._model = model
        self._listener = listener
        self._parameters = list(model.parameters())
        self._hooks: dict[int, RemovableHandle] = {}
        self._hooks_all = False
        # Then each step may use other parameters, and only a hook on each can tell.
        self._graph_may_change = model.find_unused_parameters and not model.static_graph
        self._known_last: set[int] = set()
        self._steps_to_learn = _STEPS_TO_LEARN
        self._steps = 0
        self._in_shared_backward = False
        self._step_has_shared = False
        self._latest: int | None = None
        self._is_learning = True
        of_torch.keep_uncompiled(LastGradient._hear)

    def start_step(self) -> None:
        """Hooks change only here, where no compiled code is running."""
        if self._step_has_shared:
            self._step_has_shared = False
            self._steps += 1
            if self._steps % _STEPS_BETWEEN_CHECKS == 0:
                self._steps_to_learn = max(self._steps_to_learn, 1)
        self._is_learning = self._steps_to_learn > 0
        if self._hooks_all != (self._is_learning or self._graph_may_change):
            self._hooks_all = not self._hooks_all
            self._hook_only(range(len(self._parameters)) if self._hooks_all else self._known_last)

    def start_backward(self) -> None:
        # Not while gradients accumulate, under `no_sync`.
        self._in_shared_backward = self._model.require_backward_grad_sync
        self._latest = None

    def stop_backward(self) -> bool:
        """Says whether gradients came after the last one that the listener was told of."""
        if not self._in_shared_backward:
            return False
        self._in_shared_backward = False
        is_new = self._latest not in self._known_last
        if is_new:
            self._steps_to_learn = _STEPS_TO_LEARN
            if self._latest is not None:
                self._known_last.add(self._latest)
        elif self._is_learning and not self._step_has_shared:
            self._steps_to_learn -= 1
        self._step_has_shared = True
        return is_new and not self._is_learning

    def remove(self) -> None:
        self._hook_only(())

    def _hook_only(self, indices: Iterable[int]) -> None:
        wanted = {index for index in indices if self._parameters[index].requires_grad}
        for index in self._hooks.keys() - wanted:
            self._hooks.pop(index).remove()
        for index in wanted - self._hooks.keys():
            register = self._parameters[index].register_post_accumulate_grad_hook
            self._hooks[index] = register(partial(self._hear, index))  # type: ignore[no-untyped-call]

    def _hear(self, index: int, _parameter: Tensor) -> None:
        if not is_dynamo_compiling() and self._in_shared_backward:
            self._latest = index
            if self._is_learning or index in self._known_last:
                self._listener()
