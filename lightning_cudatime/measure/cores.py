"""What Linux tells of the cores that this process may use. Elsewhere, it may use all."""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from threading import get_native_id
from time import monotonic_ns

from lightning_cudatime.measure.clocks import RECENT_NANOSECONDS

_THREADS = Path("/proc/self/task")
_CGROUP = Path("/sys/fs/cgroup")
# A container's quota and its period, under cgroup v2 and v1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def allowed_cores() -> tuple[int, int, float | None]:
    """The first, their number, and the quota of all ranks in the container.

    Ranks on one host that have the same first core share their cores.
    """
    if not hasattr(os, "sched_getaffinity"):
        return 0, os.cpu_count() or 1, None
    allowed = os.sched_getaffinity(0)
    return min(allowed), len(allowed), _quota()


def _quota() -> float | None:
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # No quota is "max" or -1.
            quota, period = map(int, " ".join((_CGROUP / it).read_text() for it in names).split())
            return quota / period if quota > 0 else None
    return None


class CoreWait:
    """The share of the time in which the creating thread could have run, but had no core."""

    def __init__(self) -> None:
        self._file = _THREADS / str(get_native_id()) / "schedstat"
        self._first = self._read()
        self._recent = deque([self._first], maxlen=2)

    def shares(self) -> tuple[float | None, float | None]:
        """Since its creation, and as of late."""
        latest = self._read()
        if latest[0] - self._recent[-1][0] > RECENT_NANOSECONDS:
            self._recent.append(latest)
        return _share(self._first, latest), _share(self._recent[0], latest)

    def _read(self) -> tuple[int, int | None]:
        with suppress(OSError):
            return monotonic_ns(), int(self._file.read_text().split()[1])
        return monotonic_ns(), None


def _share(start: tuple[int, int | None], end: tuple[int, int | None]) -> float | None:
    if start[1] is None or end[1] is None:
        return None
    return (end[1] - start[1]) / (end[0] - start[0])
