"""What Linux tells of the cores that this process may use. Elsewhere, it may use all."""

import os
from pathlib import Path
from threading import get_native_id
from time import process_time

from lightning_cudatime.measure import system
from lightning_cudatime.measure.track import Track
from lightning_cudatime.model.phases import SECONDS
from lightning_cudatime.model.schema import CoreUse

_THREADS = Path("/proc/self/task")
# A control group's quota and its period. The first has both under v2, and the others are v1's.
_QUOTA_FILES = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"


def allowed_cores() -> tuple[int, int, float | None]:
    """The first, their number, and the quota of all ranks in the container.

    Ranks on one host that have the same first core share their cores.
    """
    if not hasattr(os, "sched_getaffinity"):
        return 0, os.cpu_count() or 1, None
    allowed = os.sched_getaffinity(0)
    return min(allowed), len(allowed), _quota()


def _quota() -> float | None:
    limits = (system.numbers_in(group, *_QUOTA_FILES) for group in system.control_groups("cpu"))
    return min((limit[0] / limit[1] for limit in limits if len(limit) == 2), default=None)


def waited_for_core(thread: int) -> int | None:
    """The nanoseconds in which that thread could have run so far, but had no core."""
    times = system.numbers_in(_THREADS / str(thread), "schedstat")
    return times[1] if times else None


class CoreGauge:
    def __init__(self) -> None:
        self._thread = get_native_id()
        self._waited, self._used = Track(), Track()

    def read(self, age: int, workers_seconds: float) -> None:
        if (waited := waited_for_core(self._thread)) is not None:
            self._waited.add(age, waited)
            self._used.add(age, (process_time() + workers_seconds) / SECONDS)

    def between(self, start: int, end: int) -> CoreUse | None:
        """The share of that time in which the loop had no core, and how many the rank kept busy."""
        wait, use = self._waited.rate(start, end), self._used.rate(start, end)
        return None if wait is None or use is None else CoreUse(wait, use)
