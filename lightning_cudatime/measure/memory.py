"""The gauges of memory: the rank's, its workers', and that of torch's allocator on the card."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import psutil
import torch

from lightning_cudatime.measure import system
from lightning_cudatime.measure.track import Track
from lightning_cudatime.model.phases import SECONDS
from lightning_cudatime.model.schema import Growth, Memory

Reading = tuple[int, float]  # An age and a size

# A control group's limit and use, and the part of that which is cache. Under v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)

_LEAST_GROWTH = 64 << 20  # Less is what allocators and caches take as they settle.
# In its first seconds a heap can fragment by up to this part of the process, and then stop.
_SETTLING_SECONDS, _SETTLING_PART, _MOST_SETTLING = 30, 0.4, 1 << 30
# From each quarter's lowest reading to the next, it must grow at this part of its mean rate.
_QUARTERS, _LEAST_PACE = 4, 0.36
# It has come to rest if this last part of the time has less than that part of the growth.
_RESTING_TIME, _RESTING_PART = 1 / 6, 0.12
# With more readings, only the later half counts, so a cache that is full is no leak.
_READINGS_TO_HALVE = 24
_COPIED_PART = 0.5  # Workers grow by copying if their shared pages shrink by this part of that.


class WorkerMemory(NamedTuple):
    """In bytes, of one worker or of several."""

    own: int
    shared: int  # With the process that it was forked from, until either writes to it


def of_this_worker() -> WorkerMemory | None:
    """The system walks all its pages for that, which takes milliseconds for each gigabyte."""
    if not (sizes := system.sizes_in("smaps_rollup")):
        return None
    own = sizes["Private_Dirty"]
    return WorkerMemory(own, max(sizes["Anonymous"] - own, 0))


def resident() -> int:
    return int(_handle(os.getpid()).memory_info().rss)


_handle = lru_cache(1)(psutil.Process)  # Making one costs more than a reading.


def in_files() -> int:
    """The resident bytes of mapped files, as of a dataset. The system drops those when it must."""
    return system.sizes_in("status").get("RssFile", 0)


def highest_resident() -> int:
    """In the life of the process. It sees what comes and goes between two readings."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    from resource import RUSAGE_SELF, getrusage

    return getrusage(RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def allocator(device: torch.device) -> dict[str, Any]:
    return torch.cuda.memory_stats_as_nested_dict(device) if device.type == "cuda" else {}


def card_capacity(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def host_room() -> tuple[int, int, bool]:
    """The bytes that are left, the limit, and whether that is a container's or a scheduler's."""
    machine = psutil.virtual_memory()
    limits = (it for it in _cgroup_rooms() if it[1] < machine.total)
    return min([(machine.available, machine.total, False), *((*it, True) for it in limits)])


def _cgroup_rooms() -> Iterator[tuple[int, int]]:
    for group in system.control_groups("memory"):
        for *files, cache in _CGROUP_FILES:
            if len(sizes := system.numbers_in(group, *files)) == 2:
                limit, used = sizes
                parts = dict(map(str.split, system.read(group / "memory.stat").splitlines()))
                yield max(limit - used + int(parts.get(cache, 0)), 0), limit


class MemoryGauge:
    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda" and device.index is None and torch.cuda.is_initialized():
            device = torch.device("cuda", torch.cuda.current_device())  # Each thread has its own.
        self._device = device
        self._tracks: dict[str, Track] = defaultdict(Track)
        self._shared = Track()  # Of the workers
        self._now: dict[str, int | None] = {}
        self._peaks: dict[str, int] = {}
        # The system's and torch's own peaks are not reset, so they count only once they have moved.
        self._inherited: dict[str, int] = {}

    def read_host(self, age: int, workers: WorkerMemory | None) -> None:
        self._note("resident", size := resident(), highest_resident())
        self._tracks["resident"].add(age, size - in_files())
        self._now["workers"] = None
        if workers:
            self._note("workers", workers.own)
            self._tracks["workers"].add(age, workers.own)
            self._shared.add(age, workers.shared)

    def read_allocator(self, age: int | None) -> None:
        """Without an `age`, it is not at the usual place of an iteration, and is in no track."""
        if not (stats := allocator(self._device)):
            return
        for name in ("allocated", "reserved"):
            sizes = stats[f"{name}_bytes"]["all"]
            self._note(name, sizes["current"], sizes["peak"])
            if age is not None:
                self._tracks[name].add(age, sizes["current"])
        retries = stats["num_alloc_retries"]
        self._now["retries"] = retries - self._inherited.setdefault("retries", retries)

    def _note(self, name: str, size: int, highest: int = 0) -> None:
        has_moved = highest != self._inherited.setdefault(name, highest)
        self._peaks[name] = max(self._peaks.get(name, 0), size, highest if has_moved else 0)
        self._now[name] = size

    @property
    def peaks(self) -> dict[str, int]:
        """By the name of their logged keys."""
        keys = {"resident": "peak_memory", "allocated": "peak_gpu_memory"}
        return {key: self._peaks[name] for name, key in keys.items() if name in self._peaks}

    def tracks(self) -> dict[str, list[tuple[int, float]]]:
        return {name: track.points() for name, track in dict(self._tracks).items()}

    def memory(self, steady_since: int) -> Memory | None:
        if "resident" not in (now := self._now):
            return None
        names = ("resident", "workers", "allocated", "reserved")
        sizes = [it.get(name) for name in names for it in (now, self._peaks)]
        growths = []
        for name in ("resident", "workers", "allocated"):
            points = [point for point in self._tracks[name].points() if point[0] >= steady_since]
            growth = self._growth(name, points, steady_since)
            growths.append((growth or self._copying(points)) if name == "workers" else growth)
        return Memory(*sizes, now.get("retries"), list(filter(None, growths)))  # type: ignore[arg-type, call-arg]

    def _copying(self, points: list[Reading]) -> Growth | None:
        """Workers that are forked anew for each epoch copy anew. This is the longest such life."""
        falls = [n for n in range(1, len(points)) if 2 * points[n][1] < points[n - 1][1]]
        life = max((points[a:b] for a, b in pairwise([0, *falls, len(points)])), key=len)
        growth = self._growth("workers", life, life[0][0]) if falls else None
        return growth if growth and growth.left_to_copy is not None else None

    def _growth(self, name: str, points: list[Reading], since: int) -> Growth | None:
        size_at_first = points[0][1] if points else 0
        later = [it for it in points if 2 * it[0] >= since + points[-1][0]]
        if len(points) > _READINGS_TO_HALVE and (lows := _lows(later)):
            points = later
        elif not (lows := _lows(points)):
            return None
        (start, first), (end, last) = points[0], points[-1]
        rise, rate = lows[-1][1] - lows[0][1], _rate(lows[0], lows[-1])
        if rise < _LEAST_GROWTH or min(starmap(_rate, pairwise(lows))) < _LEAST_PACE * rate:
            return None
        lately = max(age for age, _ in points if end - age >= _RESTING_TIME * (end - start))
        if last - min(size for age, size in points if age >= lately) < _RESTING_PART * rise:
            return None
        to_copy = self._left_to_copy(start, end, last - first) if name == "workers" else None
        shared = self._shared.points()[-1][1] if name == "workers" and to_copy is None else 0
        settling = min(_SETTLING_PART * (size_at_first + shared), _MOST_SETTLING)
        is_brief = (end - start) * SECONDS < _SETTLING_SECONDS and name != "allocated"
        if is_brief and last - size_at_first < settling:
            return None
        if name == "allocated":
            limit = card_capacity(self._device)
            room = limit - self._peaks[name], limit, False
        else:
            room = host_room()
        return Growth(name, int(first), int(last), (end - start) * SECONDS, rate, *room, to_copy)

    def _left_to_copy(self, start: int, end: int, rise: float) -> int | None:
        """None unless the workers have grown by copying the pages that they shared."""
        copied = -(self._shared.rate(start, end) or 0) * (end - start)
        return int(self._shared.points()[-1][1]) if copied >= _COPIED_PART * rise else None


def _lows(readings: Sequence[Reading]) -> list[Reading]:
    """The lowest of each quarter of their time, or none if a quarter has no reading."""
    if len(readings) < _QUARTERS:
        return []
    start, end = readings[0][0], readings[-1][0]
    quarters: dict[int, list[Reading]] = defaultdict(list)
    for it in readings:
        quarters[(it[0] - start) * _QUARTERS // (end - start + 1)].append(it)
    lows = [min(its, key=lambda it: it[1]) for its in quarters.values()]
    return lows if len(lows) == _QUARTERS else []


def _rate(earlier: Reading, later: Reading) -> float:
    return (later[1] - earlier[1]) / ((later[0] - earlier[0]) * SECONDS)
