"""Keeps signals from costing a run its last save."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import current_thread, main_thread
from traceback import walk_tb


def came_from_a_handler(error: BaseException) -> bool:
    """Python runs a signal's handler inside whatever the main thread is doing."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    functions = (it if hasattr(it, "__code__") else type(it).__call__ for it in handlers)
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame, _ in walk_tb(error.__traceback__))


def _has_native_handler() -> bool:
    """Python takes one for the default, and could not put it back. Only Linux tells of it."""
    with suppress(OSError):
        if caught := re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text()):
            is_caught = int(caught[1], 16) >> (signal.SIGTERM - 1) & 1
            return bool(is_caught) and not callable(signal.getsignal(signal.SIGTERM))
    return False


def _can_replace_handler() -> bool:
    is_known = signal.getsignal(signal.SIGTERM) is not None and not _has_native_handler()
    return is_known and current_thread() is main_thread()


@contextmanager
def sigterm_deferred() -> Iterator[None]:
    """A SIGTERM that comes inside the block takes effect after it."""
    handler, received = signal.getsignal(signal.SIGTERM), []
    if not _can_replace_handler():
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        if received:
            signal.raise_signal(signal.SIGTERM)


class _SavesOnSigterm:
    """Saves runs before SIGTERM ends the process. It does nothing if the program has a handler.

    Python runs a handler only when the main thread returns to it, which a thread that hangs in a
    collective never does. So the monitor also looks for the signal, in Python's wakeup pipe.
    """

    def __init__(self) -> None:
        self._saves: list[Callable[[], object]] = []
        self._pipe: tuple[int, ...] = ()
        self._is_saving = False

    def add(self, save: Callable[[], object]) -> None:
        self._saves.append(save)
        # A container's first process is not ended by the default.
        is_fatal = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and os.getpid() != 1
        if not is_fatal or not _can_replace_handler() or sys.platform == "win32":
            return
        if (taken := signal.set_wakeup_fd(-1)) != -1:  # As by asyncio. A hang would then not end.
            signal.set_wakeup_fd(taken)
            return
        signal.signal(signal.SIGTERM, self._handle)
        self._pipe = os.pipe()
        for end in self._pipe:
            os.set_blocking(end, False)
        signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)

    def remove(self, save: Callable[[], object] | None = None) -> None:
        """By default all, as in a forked child, whose signals are its own."""
        self._saves = [it for it in self._saves if save and it != save]
        if self._saves or current_thread() is not main_thread():
            return
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        pipe, self._pipe = self._pipe, ()
        if pipe and (current := signal.set_wakeup_fd(-1)) != pipe[1]:
            signal.set_wakeup_fd(current)
        for end in pipe:
            os.close(end)

    def check(self) -> None:
        """For the monitor."""
        with suppress(OSError):  # The pipe is empty, or has just been closed.
            if (pipe := self._pipe) and signal.SIGTERM in os.read(pipe[0], 4096) and self._save():
                os._exit(128 + signal.SIGTERM)

    def _handle(self, *_: object) -> None:
        if self._save():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _save(self) -> bool:
        """Not if a later handler has taken over, even if that one calls this one."""
        if self._is_saving or signal.getsignal(signal.SIGTERM) != self._handle:
            return False
        self._is_saving = True
        for save in self._saves:
            save()
        return True


SAVES_ON_SIGTERM = _SavesOnSigterm()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=SAVES_ON_SIGTERM.remove)
