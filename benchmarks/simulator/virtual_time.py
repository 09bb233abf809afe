"""Time that passes only when a job says so, in milliseconds. Results are therefore exact."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar
from weakref import WeakMethod

import torch

from lightning_cudatime import _core
from lightning_cudatime.measure import (
    clocks,
    cores,
    memory,
    pauses,
    sampler,
    session,
    torch_internals,
)
from lightning_cudatime.running import monitor
from simulator import driver
from simulator.nvml import Nvml

W = TypeVar("W", bound="HostWorld")

FLAT_PHASES = [0] * 6  # The whole iteration, and five phases directly under it
PAGEABLE_RATE, PINNED_RATE = 12e9, 25e9  # Bytes a second, as over PCIe 4.0
CAPACITY = 80 * 10**9  # Of the card's memory

_world: Any = None


class Patcher(Protocol):
    """pytest's `monkeypatch` or, where nothing need be undone, `builtins`."""

    def setattr(self, owner: Any, name: str, value: Any, /) -> None: ...


def host(ms: float) -> None:
    """The host is busy."""
    _world.host(ms)


def gpu(ms: float) -> None:
    """The host queues one kernel, at no cost to itself."""
    _world.gpu(ms)


def sync() -> None:
    """The host waits for the device."""
    _world.sync()


def _nanoseconds(ms: float) -> int:
    return round(ms * 1e6)


class HostWorld:
    """A machine without a GPU: the device's work takes the host's time."""

    def __init__(self) -> None:
        self._now = 0
        self.resident = 300 << 20
        self._next_ticks: dict[WeakMethod[Callable[[], object]], int] = {}
        self.waits_for_blocking_calls = True  # Or virtual time would leave them far behind.

    def now(self) -> int:
        return self._now

    def host(self, ms: float) -> None:
        self._pass_until(self.now() + _nanoseconds(ms))

    def gpu(self, ms: float) -> None:
        self.host(ms)

    def sync(self) -> None:
        pass

    def install(self: W, patch: Patcher) -> W:
        patch.setattr(sys.modules[__name__], "_world", self)
        core = SimpleNamespace(**vars(_core))
        core.Recorder = partial(_core.Recorder, now=self.now)
        patch.setattr(clocks, "_core", core)
        # On a busy machine, the real wait for a core would excuse a planted straggler.
        patch.setattr(cores, "_THREADS", Path("threads"))
        patch.setattr(monitor, "repeat", self._repeat)
        # Stacks and memory are those of real time.
        patch.setattr(sampler.Sampler, "start", lambda *_: False)
        patch.setattr(pauses.Pauses, "watch", lambda _: None)
        patch.setattr(memory, "resident", lambda: self.resident)
        patch.setattr(memory, "in_files", lambda: 0)
        patch.setattr(memory, "highest_resident", lambda: 0)
        return self

    def _repeat(self, tick: Callable[[], object]) -> Callable[[], object]:
        """Stands for the monitor's thread, which would keep real time."""
        self._next_ticks[weak := WeakMethod(tick)] = self.now()
        self._pass_until(self.now())
        return lambda: self._next_ticks.pop(weak, None)

    def _pass_until(self, end: int) -> None:
        while due := [(at, weak) for weak, at in self._next_ticks.items() if at <= end]:
            at, weak = min(due, key=lambda it: it[0])
            self._pass(max(at - self.now(), 0))
            self._next_ticks[weak] = self.now() + round(monitor.TICK_SECONDS * 1e9)
            if tick := weak():
                tick()
            else:
                del self._next_ticks[weak]
            for thread in threading.enumerate() if self.waits_for_blocking_calls else ():
                if thread.name == monitor.BLOCKING_THREAD_NAME:
                    thread.join()
        self._pass(max(end - self.now(), 0))

    def _pass(self, nanoseconds: int) -> None:
        self._now += nanoseconds


class CudaWorld(HostWorld):
    """The real clock and gauge on the simulated driver and NVML. The model stays on the CPU."""

    def __init__(self, library: str, device: int = 0) -> None:
        super().__init__()
        self.driver = driver.load(library)
        self.nvml = Nvml(self.now, partial(self.driver.sim_busy, device))
        self.library = library
        self.device = device
        self.stream = 0
        self.timer_sleeps = 0
        self.allocated = self._peak_allocated = 0

    def now(self) -> int:
        return self.driver.sim_now()

    def gpu(self, ms: float) -> None:
        self.kernels(1, ms, 0)

    def kernels(self, count: int, gpu_ms: float, launch_ms: float) -> None:
        """So many alike, which take the GPU and the host that long in all."""
        each = _nanoseconds(gpu_ms * self.nvml.slowdown / count), _nanoseconds(launch_ms / count)
        self.driver.sim_launch_many(self.device, self.stream, count, *each)
        self.host(0)

    def enqueue(self, stream: int, kernel_ms: float, *, after_ms: float = 0) -> None:
        """The stream first spends `after_ms` without a kernel, as in a copy."""
        self.driver.sim_enqueue(self.device, stream, *map(_nanoseconds, (after_ms, kernel_ms)))

    def copy(self, size: int, *, pinned: bool) -> None:
        """To the device. From pageable memory, the host waits for it and for all before it."""
        rate = PINNED_RATE if pinned else PAGEABLE_RATE
        self.enqueue(self.stream, 0, after_ms=1e3 * size / rate)
        if not pinned:
            self.sync_stream()

    def allocate(self, size: int) -> None:
        """As torch's allocator counts it. A negative size frees."""
        self.allocated += size
        self._peak_allocated = max(self._peak_allocated, self.allocated)

    def wait_for(self, stream: int, other: int) -> None:
        self.driver.sim_wait_for(self.device, stream, other)

    def free_at(self, stream: int) -> int:
        return self.driver.sim_free_at(self.device, stream)

    def sync_stream(self) -> None:
        """As `.item()` does."""
        self._pass_until(self.free_at(self.stream))

    def sync(self) -> None:
        self._pass_until(self.driver.sim_all_free_at(self.device))

    def count(self, name: str) -> int:
        return self.driver.sim_count(name.encode())

    def fail(self, call: str, code: int, after: int = 0) -> None:
        self.driver.sim_fail(call.encode(), after, code)

    def new_stream(self, blocking: bool = False) -> int:
        return self.driver.sim_new_stream(self.device, blocking)

    def recorder(self, capacity: int = 64) -> _core.Recorder:
        clock = _core.CudaClock(self.device, lambda: self.stream, self.library)
        return _core.Recorder(clock, capacity, FLAT_PHASES, self.now)

    def install(self, patch: Patcher) -> "CudaWorld":
        super().install(patch)
        self.nvml.install(patch)
        open_timebase, device = clocks.open_timebase, torch.device("cuda", self.device)
        patch.setattr(clocks, "open_timebase", lambda _: open_timebase(device))
        clocks._core.CudaClock = lambda *args: _core.CudaClock(*args, library=self.library)
        patch.setattr(torch_internals, "current_stream_getter", lambda _: lambda: self.stream)
        patch.setattr(session, "sleep", self._timer_sleeps)
        patch.setattr(memory, "allocator", self._allocator)
        patch.setattr(memory, "card_capacity", lambda _: CAPACITY)
        return self

    def _allocator(self, _: torch.device) -> dict[str, Any]:
        if not self._peak_allocated:
            return {}
        sizes = {"all": {"current": self.allocated, "peak": self._peak_allocated}}
        cache = {"all": dict.fromkeys(("current", "peak"), self._peak_allocated)}
        return {"allocated_bytes": sizes, "reserved_bytes": cache, "num_alloc_retries": 0}

    def _timer_sleeps(self, seconds: float) -> None:
        self.timer_sleeps += 1
        self.sync()

    def _pass(self, nanoseconds: int) -> None:
        self.driver.sim_pass(nanoseconds)
