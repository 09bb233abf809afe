"""Keeps the summary current while the run goes on, with all waiting done on another thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from threading import Event, Thread

from lightning_cudatime.marks.instruments import Place
from lightning_cudatime.summary import Finding
from lightning_cudatime.thresholds import LEAST_TIMES_TO_ANNOUNCE, SHARE_TO_ANNOUNCE

# Gaps double from this up to the interval. A round waits for a batch's end, and so may be late.
_FIRST_SECONDS = 10.0
_INTERVAL_SECONDS = 20.0
_INTERVAL_SECONDS_PER_RANK = 0.15  # Rank 0 holds the GIL for under a millisecond a row.
# The others take their turn a little before rank 0, so that it finds rows of the same moment.
_HEAD_START_SECONDS = 2.0
_GRACE_SECONDS = 1.0
_MOST_SECONDS_TO_STOP = 1.0

Errand = Callable[[], object]


class Rounds:
    """Runs an errand at regular times from the first batch on, each on a thread of its own."""

    def __init__(self, place: Place, prepare: Callable[[], Errand]) -> None:
        rank, world_size = place.rank, place.world_size
        self._prepare = prepare
        self._fuse = place.fuses.fuse("the thread that keeps the summary current")
        interval = max(_INTERVAL_SECONDS, _INTERVAL_SECONDS_PER_RANK * world_size)
        self._times = _times(interval, early_by=_HEAD_START_SECONDS * (rank > 0))
        self._start: int | None = None
        self._grace = _GRACE_SECONDS if rank == 0 and world_size > 1 else 0
        self._thread: Thread | None = None
        self._stopped = Event()
        self.due = 0

    def run(self, now: int) -> None:
        """Call it between batches once `due` has come. A round that is still at work skips one."""
        is_first_batch = self._start is None
        start = self._start = now if self._start is None else self._start
        self.due = next(start + time for time in self._times if start + time > now)
        if not is_first_batch and not (self._thread and self._thread.is_alive()):
            errand = self._fuse.protect(partial(self._work, self._prepare()))
            thread = Thread(target=errand, name="lightning-cudatime", daemon=True)
            thread.start()
            self._thread = thread

    def stop(self) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join(_MOST_SECONDS_TO_STOP)

    def _work(self, errand: Errand) -> None:
        if not self._stopped.wait(self._grace):
            errand()


def _times(interval: float, early_by: float) -> Iterator[int]:
    """In nanoseconds after the first batch."""
    seconds = _FIRST_SECONDS
    while True:
        yield round(1e9 * (seconds - early_by))
        seconds += min(seconds, interval)


class News:
    """Picks the findings that are worth interrupting for, each once."""

    def __init__(self) -> None:
        self._told: set[tuple[object, ...]] = set()

    def pick(self, findings: list[Finding]) -> list[Finding]:
        fresh = {
            finding.subject: finding
            for finding in findings
            if finding.share > SHARE_TO_ANNOUNCE
            and finding.evidence.get("times", inf) >= LEAST_TIMES_TO_ANNOUNCE
            and finding.subject not in self._told
        }
        self._told.update(fresh)
        return list(fresh.values())
