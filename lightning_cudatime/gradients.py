"""Hears the last local gradient of a backward, after which DDP only waits for other ranks."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

# All parameters are hooked until this many steps in a row have ended on a known one.
_STEPS_TO_LEARN = 8
# And again once in so many steps. A prime, so that no short cycle of graphs escapes the check.
_STEPS_BETWEEN_CHECKS = 251


class LastGradient:
    """A hook on each parameter would cost 2 us apiece, so this learns which ones come last."""

    def __init__(self, model: DistributedDataParallel, listener: Callable[[], object]) -> None:
        self._model = model
        self._listener = listener
        self._parameters = list(model.parameters())
        self._hooks: dict[int, RemovableHandle] = {}
        self._hooks_all = False
        self._known_last: set[int] = set()
        self._steps_to_learn = _STEPS_TO_LEARN
        self._steps = 0
        self._in_shared_backward = False
        self._step_has_shared = False
        self._latest: int | None = None

    def start_step(self) -> None:
        """Hooks change only here, where no compiled code is running."""
        if self._step_has_shared:
            self._step_has_shared = False
            self._steps += 1
            if self._steps % _STEPS_BETWEEN_CHECKS == 0:
                self._steps_to_learn = max(self._steps_to_learn, 1)
        if self._hooks_all != (self._steps_to_learn > 0):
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
        if self._latest not in self._known_last:
            self._steps_to_learn = _STEPS_TO_LEARN
            if self._latest is not None:
                self._known_last.add(self._latest)
        elif self._hooks_all and not self._step_has_shared:
            self._steps_to_learn -= 1
        self._step_has_shared = True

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
            self._listener()
