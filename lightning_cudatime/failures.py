"""What a failure of the timer does: one warning with the cause, a note, and training goes on."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from lightning_cudatime.words import as_unicode

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_KEPT_CAUSE = 300  # In characters. It travels in the rank's short row.


def warn(message: str) -> None:
    text = f"lightning-cudatime: {message}"
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # Under `-W error`, too, the run outlives its timer.
        logging.getLogger(__name__).warning(text)


def leaves_no_traceback(error: BaseException) -> bool:
    """Only then is the table printed, which would be in a traceback's way."""
    return isinstance(error, KeyboardInterrupt | SystemExit)


class FuseBox:
    """Hands out one rank's fuses for one run, and keeps what has failed for the summary's notes."""

    def __init__(self, rank: int | None) -> None:
        self.rank = rank
        self.causes: dict[str, str] = {}  # By the part that has failed

    def fuse(self, part: str) -> Fuse:
        return Fuse(part, self)

    def retry(self, part: str) -> Retry:
        return Retry(part, self)

    def note(self, part: str, cause: str) -> None:
        # A new dict, as another thread may be reading the old one.
        self.causes = self.causes | {part: as_unicode(cause[:_LONGEST_KEPT_CAUSE])}

    def report(self, part: str, consequence: str, error: Exception) -> None:
        cause = f"{type(error).__name__}: {error}"
        self.note(part, cause)
        where = "" if self.rank is None else f" on rank {self.rank}"
        warn(f"{part} failed{where} and {consequence}. Training goes on. The cause: {cause}")


class Retry:
    """For work that may recover, as on a disk. Only the first failure is reported."""

    def __init__(self, part: str, box: FuseBox) -> None:
        self._part = part
        self._box = box
        self._has_failed = False

    def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return work(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            if not self._has_failed:
                self._has_failed = True
                self._box.report(self._part, "will be tried again", error)
            return None


class Fuse:
    """Runs one part of the timer until it first raises, and from then on skips it."""

    def __init__(self, part: str, box: FuseBox) -> None:
        self._part = part
        self._box = box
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
        self._box.report(self._part, "is off for the rest of this run", error)
