"""Marks the last local gradient of a backward, after which DDP only waits for other ranks."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from lightning_cudatime._core import Recorder
from lightning_cudatime.failures import TIMING, Failures
from lightning_cudatime.measure import torch_internals
from lightning_cudatime.model.phases import BACKWARD, COLUMNS, GRADIENT_SYNC

_BACKWARD, _WAIT = COLUMNS[BACKWARD], COLUMNS[GRADIENT_SYNC]

# All parameters are hooked until this many steps in a row have ended on a known one.
_STEPS_TO_LEARN = 8
# And again once in so many steps. A prime, so that no short cycle of graphs escapes the check.
_STEPS_BETWEEN_CHECKS = 251


class LastGradient:
    """A hook on each parameter and its mark cost microseconds, so this learns which come last."""

    def __init__(
        self, model: DistributedDataParallel, recorder: Recorder, failures: Failures
    ) -> None:
        self._model, self._recorder, self._failures = model, recorder, failures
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
        torch_internals.keep_uncompiled(LastGradient._hear)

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

    def stop_backward(self) -> None:
        if not self._in_shared_backward:
            return
        self._in_shared_backward = False
        is_new = self._latest not in self._known_last
        if is_new:
            self._steps_to_learn = _STEPS_TO_LEARN
            if self._latest is not None:
                self._known_last.add(self._latest)
        elif self._is_learning and not self._step_has_shared:
            self._steps_to_learn -= 1
        self._step_has_shared = True
        if is_new and not self._is_learning and self._recorder.phase() == _WAIT:
            self._recorder.relabel(_BACKWARD)  # Gradients came after the last one that was marked.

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
                self._failures.run(TIMING, self._mark)

    def _mark(self) -> None:
        """It may come several times. The wait for other ranks starts at the last."""
        if self._recorder.phase() in (_BACKWARD, _WAIT):
            self._recorder.relabel(_BACKWARD)
            self._recorder.mark(_WAIT)
