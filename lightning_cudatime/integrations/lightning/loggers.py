"""One logger: the timer's rows go to it, and must neither break nor move the user's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling

from lightning_cudatime.failures import LOGGING, Domain, Failures
from lightning_cudatime.integrations.patches import Patch

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger

# `save` can cost as much as a short step. Lightning saves too, with its rows and at the end.
_SECONDS_BETWEEN_SAVES = 1.0


class LoggerWriter(Patch[None]):
    """It writes the timer's own rows, and stands in for `log_metrics` to see Lightning's."""

    def __init__(
        self,
        until: ExitStack,
        logger: Logger,
        failures: Failures,
        epoch_keys: Collection[str],
        place_row: Callable[[int, bool], int],
        *,
        carries_step_on: bool,
        spell: Callable[[str], str],
    ) -> None:
        """W&B `carries_step_on`: it puts a row without a step on the last that it was given.

        `place_row` is given the step of each of Lightning's rows, and whether the row is there
        only for the timer's keys. It gives the step for the row.
        """
        self.failures, self._epoch_keys, self._place_row = failures, epoch_keys, place_row
        self.domain = Domain(f"writing to {type(logger).__name__}", owner=id(logger))
        self.saves_for_timer = False
        self._carries_step_on, self._spell = carries_step_on, spell
        self._last_step: int | None = None
        self._next_save = monotonic()
        super().__init__(until, logger, "log_metrics", observer=None)
        _Save(until, logger, "save", self)

    def write(self, values: Mapping[str, float], step: int) -> None:
        users_step = self._last_step
        row = {self._spell(key): it for key, it in values.items()}
        self._owner.log_metrics(row, step=step)  # Through any wrapper above this one
        if self._carries_step_on and users_step not in (None, step):
            self._owner.log_metrics({}, step=users_step)
        self._last_step = users_step
        if monotonic() >= self._next_save:
            self._next_save = monotonic() + _SECONDS_BETWEEN_SAVES
            self._owner.save()

    def __call__(self, *args: Any, **named: Any) -> Any:
        """Lightning puts an epoch's figures into the user's row. If that fails, it goes without."""
        if is_dynamo_compiling() or get_ident() != self._thread:
            return self._method(*args, **named)
        users = self.failures.run(LOGGING, self._see_row, args, named)
        if users is None:
            return self._method(*args, **named)
        self.failures.run(self.domain, self._method, **named)
        if self.domain in self.failures.off and not self.saves_for_timer:
            self._method(**named | {"metrics": users})
        return None

    def _see_row(self, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, float] | None:
        """The user's part of a row that has the timer's keys too. It may change step and keys."""
        users, metrics = None, named.get("metrics")  # Lightning passes them by name.
        self.saves_for_timer = False
        if isinstance(metrics, Mapping) and named.get("step") is not None:
            if any(key in self._epoch_keys for key in metrics):
                users = {key: it for key, it in metrics.items() if key not in self._epoch_keys}
                named["metrics"] = {
                    key if key in users else self._spell(key): it for key, it in metrics.items()
                }
                self.saves_for_timer = not users.keys() - {"epoch"}
            named["step"] = self._place_row(named["step"], self.saves_for_timer)
        if (step := args[1] if len(args) > 1 else named.get("step")) is not None:
            self._last_step = step
        return users


class _Save(Patch[LoggerWriter]):
    """Lightning saves after each row. Without the timer, some rows and their saves would not be."""

    def __call__(self, *args: Any, **named: Any) -> Any:
        writer = self._observer
        if is_dynamo_compiling() or get_ident() != self._thread or not writer.saves_for_timer:
            return self._method(*args, **named)
        writer.saves_for_timer = False
        return writer.failures.run(writer.domain, self._method, *args, **named)
