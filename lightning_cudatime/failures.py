"""What a failure of the timer does: one warning with the cause, a note, and training goes on."""

from __future__ import annotations

import inspect
import logging
import signal
import sys
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from traceback import walk_tb
from types import FrameType
from typing import Final, NamedTuple, ParamSpec, TypeVar

from lightning_cudatime.streams import has_room
from lightning_cudatime.words import as_unicode

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_KEPT_CAUSE = 300  # In characters. It is sent to the other ranks.


class Domain(NamedTuple):
    """A part of the timer that fails on its own, and leaves the others working."""

    name: str
    retries: bool = False  # Otherwise it is off after its first failure.
    owner: int = 0  # Tells apart two of one name, such as loggers of one class


TIMING: Final = Domain("timing")
NVML: Final = Domain("reading NVML", retries=True)
STACKS: Final = Domain("sampling stacks")
WORKERS: Final = Domain("timing the loaders' workers")
TRACING: Final = Domain("taking a trace", retries=True)
HANGS: Final = Domain("watching for hangs")
FORECAST: Final = Domain("estimating the time remaining")
LOGGING: Final = Domain("logging")
COLLECTIVES: Final = Domain("the reduction over ranks")
EXCHANGE: Final = Domain("the exchange of rows between epochs' ends", retries=True)
SUMMARY: Final = Domain("the summary", retries=True)
PRINTING: Final = Domain("printing", retries=True)
SAVING: Final = Domain("saving the run", retries=True)
FINDING_THE_FOLDER: Final = Domain(SAVING.name)
# What no other domain covers. It never gives up, or the rank would miss its peers' collectives.
THE_REST: Final = Domain("the timer", retries=True)
# Besides, what the user has supplied fails on its own: each logger, each function, and the batches.


def warn(message: str) -> None:
    if not has_room(sys.stderr):  # The job would wait here. The summary's notes still tell.
        return
    text = f"lightning-cudatime: {message}"
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # Under `-W error`, too, the run outlives its timer.
        logging.getLogger(__name__).warning(text)
    except (OSError, ValueError):  # The stream that it is shown on has been closed.
        pass


class Failures:
    """Those of one rank in one run."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.causes: dict[str, str] = {}  # By the domain's name
        self.off: set[Domain] = set()
        self.is_timing = True
        self._told: set[tuple[Domain, object]] = set()

    def run(
        self, domain: Domain, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """Gives None if the work raises, or if its domain is off."""
        if self.off and domain in self.off:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            self.report(domain, error)
            return None

    def guard(self, domain: Domain, work: Callable[P, T]) -> Callable[P, T | None]:
        """`run`, for work that other code is to call."""
        return partial(self.run, domain, work)

    def report(self, domain: Domain, error: Exception) -> None:
        if _came_from_a_handler(error):  # It only happened to strike in the timer's code.
            raise error
        if not domain.retries:
            self.off.add(domain)
            self.is_timing = TIMING not in self.off
        self.tell(domain, error)

    def tell(self, domain: Domain, error: Exception) -> None:
        functions, kind = [frame.f_code for frame, _ in walk_tb(error.__traceback__)], type(error)
        # Notes are saved, and a message may hold the user's data. So only the warning has it.
        where = f" in `{functions[-1].co_name}`" if functions else ""
        self.note(domain.name, kind.__name__ + where)
        # The rest has many parts, and one's failure must not hide another's.
        if (failure := (domain, functions[-1] if domain is THE_REST else None)) not in self._told:
            self._told.add(failure)
            then = "will be tried again" if domain.retries else "is off for the rest of this run"
            warn(
                f"{domain.name} failed on rank {self.rank} and {then}. Training goes on. "
                f"The cause: {kind.__name__}: {error}"
            )

    def note(self, name: str, cause: str) -> bool:
        """Keeps a part's first cause for the summary's notes. Says whether this is that one."""
        is_first = name not in self.causes
        self.causes.setdefault(name, as_unicode(cause[:_LONGEST_KEPT_CAUSE]))
        return is_first


def _came_from_a_handler(error: BaseException) -> bool:
    """Python runs a signal's handler inside whatever the main thread is doing."""
    codes = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = pairwise(frame for frame, _ in walk_tb(error.__traceback__))
    return any(frame.f_code in codes or _was_given(caller, frame) for caller, frame in frames)


def _was_given(caller: FrameType, frame: FrameType) -> bool:
    """A handler that has replaced itself is known by its arguments: a number, and its caller."""
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    arguments = [*map(values.get, names), *(more if isinstance(more, tuple) else ())]
    return any(isinstance(number, int) and it is caller for number, it in pairwise(arguments))


def _code_of(handler: object) -> object:
    if isinstance(handler, partial):
        return _code_of(handler.func)
    function = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(function, "__code__", None)
