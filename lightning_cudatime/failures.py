"""What a failure of the timer does: one warning with the cause, and training goes on."""

import logging
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def warn(message: str) -> None:
    text = f"lightning-cudatime: {message}"
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # Under `-W error`, too, the run outlives its timer.
        logging.getLogger(__name__).warning(text)


def leaves_no_traceback(error: BaseException) -> bool:
    """Only then is the table printed, which would be in a traceback's way."""
    return isinstance(error, KeyboardInterrupt | SystemExit)


class Retry:
    """For work that may recover, as on a disk. Only the first failure is warned of."""

    def __init__(self, part: str, rank: int) -> None:
        self._part = part
        self._rank = rank
        self._has_warned = False

    def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return work(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            if not self._has_warned:
                self._has_warned = True
                _warn_of_failure(self._part, self._rank, "will be tried again", error)
            return None


class Fuse:
    """Runs one part of the timer until it first raises, and from then on skips it."""

    def __init__(self, part: str, rank: int | None) -> None:
        self._part = part
        self._rank = rank
        self.blown = False
        self.on_blow: Callable[[], object] | None = None  # Must not raise

    def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        return self.protect(work)(*args, **kwargs)

    def protect(self, work: Callable[P, T]) -> Callable[P, T | None]:
        """`run`, prepared once for work that is called in every iteration."""

        def protected(*args: P.args, **kwargs: P.kwargs) -> T | None:
            if self.blown:
                return None
            try:
                return work(*args, **kwargs)
            except Exception as error:  # noqa: BLE001
                self._blow(error)
                return None

        return protected

    def _blow(self, error: Exception) -> None:
        if self.blown:  # By another thread, in the same moment
            return
        self.blown = True
        if self.on_blow:
            self.on_blow()
        _warn_of_failure(self._part, self._rank, "is off for the rest of this run", error)


def _warn_of_failure(part: str, rank: int | None, consequence: str, error: Exception) -> None:
    where = "" if rank is None else f" on rank {rank}"
    warn(
        f"{part} failed{where} and {consequence}. "
        f"Training goes on. The cause: {type(error).__name__}: {error}"
    )
