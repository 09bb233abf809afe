"""Reads a run folder again and again, from before the run's start to its end."""

from __future__ import annotations

from collections.abc import Iterator
from time import monotonic, sleep
from typing import NamedTuple

from lightning_cudatime.errors import BadFileError
from lightning_cudatime.model.schema import Summary
from lightning_cudatime.storage import names
from lightning_cudatime.storage.run_folder import seconds_between_uploads
from lightning_cudatime.storage.saved_run import SavedRun, open_run
from lightning_cudatime.storage.search import NoRunError

_LEAST_SECONDS_BETWEEN, _READING_PART = 1.0, 0.25  # Reading thousands of ranks takes seconds.
# A launcher starts a job that has failed again within so long. A job that lives saves far sooner.
_SECONDS_FOR_A_RESTART, _MOST_SILENT_SECONDS = 15.0, 30.0


class Look(NamedTuple):
    run: SavedRun | None  # None while there is none yet
    silence: float  # How long nothing new has been seen, beyond the gap between its saves
    is_last: bool


def follow(location: str, method: str | None) -> Iterator[Look]:
    """Always the latest run there, so a restart takes over. Raises BadFileError."""
    if not location:
        raise FileNotFoundError("the path of the run is empty")
    run, state, changed_at, failures = None, None, monotonic(), 0
    while True:
        start = monotonic()
        try:
            latest = open_run(location, methods=[method] if method else [])
            run = latest if method in (None, names.method_of(latest.summary.id)) else None
            failures = 0
        except (FileNotFoundError, NoRunError):
            pass
        except BadFileError:  # Once, it may be a file that a network disk shows half written.
            if (failures := failures + 1) > 1:
                raise
        now = monotonic()
        if (new := run and _state(run)) != state:
            state, changed_at = new, now
        silence, is_last = _silence(run.summary, now - changed_at) if run else (0.0, False)
        yield Look(run, silence, is_last)
        if is_last:
            return
        sleep(max(_LEAST_SECONDS_BETWEEN, (now - start) / _READING_PART))


def _state(run: SavedRun) -> object:
    walls = [rank.snapshot.wall for rank in run.ranks]
    return run.summary.id, run.summary.status, run.summary.run["wall"], walls


def _silence(summary: Summary, unchanged: float) -> tuple[float, bool]:
    """Of a run that has not changed for so many seconds, and whether to stop following it."""
    if summary.status != "running":
        return unchanged, summary.status != "interrupted" or unchanged >= _SECONDS_FOR_A_RESTART
    # A folder that looks like a disk here may be a mounted bucket.
    silence = max(unchanged - seconds_between_uploads(summary.run["wall"]), 0.0)
    return silence, silence >= _MOST_SILENT_SECONDS
