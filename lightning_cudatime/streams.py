"""Writes to a job's stdout or stderr, where a closed or full stream must cost the job nothing."""

from __future__ import annotations

import os
import select
import sys
from typing import TextIO

_MOST_MILLISECONDS_TO_WAIT = 2000
_BYTES_AT_ONCE = 4096  # A pipe that has any room takes so many without blocking.


def write(stream: TextIO | None, text: str) -> None:
    """Raises OSError or ValueError if the stream does not take it."""
    if stream is None:
        return
    # Notebooks, progress bars and experiment trackers listen to `write`.
    is_plain = stream in (sys.__stdout__, sys.__stderr__) and "write" not in vars(stream)
    for piece in _pieces(text):
        if not has_room(stream):
            raise OSError("nothing reads the job's output")
        if is_plain:
            # Past the buffer. Text that is left there would make Python exit with status 120.
            stream.flush()
            os.write(stream.fileno(), piece.encode(stream.encoding, "backslashreplace"))
        else:
            stream.write(piece)
            stream.flush()


def has_room(stream: TextIO | None) -> bool:
    """False for a pipe whose reader has gone, or has stopped reading."""
    try:
        poll = select.poll()
        poll.register(stream, select.POLLOUT)  # type: ignore[arg-type]
    except Exception:  # noqa: BLE001 (It is closed or no file, or this is Windows.)
        return getattr(stream, "closed", False) is not True
    events = [event for _, event in poll.poll(_MOST_MILLISECONDS_TO_WAIT)]
    return bool(events) and not events[0] & (select.POLLERR | select.POLLHUP)


def _pieces(text: str) -> list[str]:
    """As few as will do, so that other ranks' output seldom cuts in."""
    pieces = [""]
    for line in text.splitlines(keepends=True):
        if pieces[-1] and len((pieces[-1] + line).encode()) > _BYTES_AT_ONCE:
            pieces.append("")
        pieces[-1] += line
    return pieces
