"""One logger: the timer's rows go to it, and must neither break nor move the user's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

from lightning_cudatime.failures import FuseBox
from lightning_cudatime.probes.taps import DetourTap, Tap

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger

# `save` can cost as much as a short step. Lightning saves too, with its rows and at the end.
_SECONDS_BETWEEN_SAVES = 1.0


class Outlet:
    def __init__(
        self, logger: Logger, epoch_keys: Collection[str], fuses: FuseBox, *, carries_step_on: bool
    ) -> None:
        """W&B `carries_step_on`: it puts a row without a step on the last that it was given."""
        self._logger = logger
        self._epoch_keys = epoch_keys
        self._carries_step_on = carries_step_on
        self._fuse = fuses.fuse(f"writing to {type(logger).__name__}")
        self._last_step: int | None = None
        self._next_save = monotonic()
        self.write = self._fuse.protect(self._write)

    def tap(self) -> Iterator[Tap]:
        yield DetourTap(self._logger, "log_metrics", self._pass_on)

    def _write(self, values: Mapping[str, float], step: int) -> None:
        users_step = self._last_step
        self._logger.log_metrics(dict(values), step=step)
        if self._carries_step_on and users_step not in (None, step):
            self._logger.log_metrics({}, step=users_step)
        self._last_step = users_step
        if monotonic() >= self._next_save:
            self._next_save = monotonic() + _SECONDS_BETWEEN_SAVES
            self._logger.save()

    def _pass_on(self, log: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        """Lightning puts an epoch's figures into the user's row. If that fails, it goes without."""
        given = dict(zip(("metrics", "step"), args, strict=False)) | named
        if given.get("step") is not None:
            self._last_step = given["step"]
        metrics = named.get("metrics")  # As Lightning passes them, and the timer does not
        if not isinstance(metrics, Mapping) or not any(key in self._epoch_keys for key in metrics):
            return log(*args, **named)
        users = {key: value for key, value in metrics.items() if key not in self._epoch_keys}
        self._fuse.run(log, **named)
        if self._fuse.blown and users.keys() - {"epoch"}:
            log(**named | {"metrics": users})
        return None
