"""Time that passes only when a test says so, in milliseconds. Results are therefore exact."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

import simulated_driver
from lightning_cudatime import _core
from lightning_cudatime.marks import clocks, cores, instruments
from lightning_cudatime.probes import of_torch

FLAT_PHASES = [0] * 6  # The whole iteration, and five phases directly under it

_world = None


def host(ms):
    """The host is busy."""
    _world.host(ms)


def gpu(ms):
    """The host queues work for the device."""
    _world.gpu(ms)


def sync():
    """The host waits for the device."""
    _world.sync()


def _nanoseconds(ms):
    return round(ms * 1e6)


class HostWorld:
    """A machine without a GPU: the device's work takes the host's time."""

    def __init__(self):
        self._now = 0

    def now(self):
        return self._now

    def host(self, ms):
        self._now += _nanoseconds(ms)

    def gpu(self, ms):
        self.host(ms)

    def sync(self):
        pass

    def install(self, monkeypatch):
        monkeypatch.setitem(globals(), "_world", self)
        core = SimpleNamespace(**vars(_core))
        core.Recorder = partial(_core.Recorder, now=self.now)
        monkeypatch.setattr(clocks, "_core", core)
        # On a busy machine, the real wait for a core would excuse a planted straggler.
        monkeypatch.setattr(cores, "_THREADS", Path("threads"))
        return self


class CudaWorld(HostWorld):
    """The real CUDA clock on the simulated driver. The model itself stays on the CPU."""

    def __init__(self, library, device=0):
        self.driver = simulated_driver.load(library)
        self.library = library
        self.device = device
        self.stream = 0
        self.timer_sleeps = 0

    def now(self):
        return self.driver.sim_now()

    def host(self, ms):
        self.driver.sim_pass(_nanoseconds(ms))

    def gpu(self, ms):
        self.driver.sim_launch(self.device, self.stream, _nanoseconds(ms))

    def sync(self):
        self.driver.sim_catch_up(self.device)

    def count(self, name):
        return self.driver.sim_count(name.encode())

    def fail(self, call, code, after=0):
        self.driver.sim_fail(call.encode(), after, code)

    def new_stream(self, blocking=False):
        return self.driver.sim_new_stream(self.device, blocking)

    def recorder(self, capacity=64):
        clock = _core.CudaClock(self.device, lambda: self.stream, self.library)
        return _core.Recorder(clock, capacity, FLAT_PHASES, self.now)

    def install(self, monkeypatch):
        super().install(monkeypatch)
        open_timebase = clocks.open_timebase
        monkeypatch.setattr(
            clocks, "open_timebase", lambda _: open_timebase(torch.device("cuda", self.device))
        )
        clocks._core.CudaClock = lambda *args: _core.CudaClock(*args, library=self.library)
        monkeypatch.setattr(of_torch, "current_stream_getter", lambda _: lambda: self.stream)
        monkeypatch.setattr(instruments, "sleep", self._timer_sleeps)
        return self

    def _timer_sleeps(self, seconds):
        self.timer_sleeps += 1
        self.sync()
