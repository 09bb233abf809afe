"""Chooses the clock for a device."""

import logging
from dataclasses import dataclass

import torch

from lightning_cudatime import _core, thresholds
from lightning_cudatime.failures import warn
from lightning_cudatime.phases import LOADER_START, PARENTS
from lightning_cudatime.probes import of_torch

# Over 1,000 iterations of head start, at seven marks each.
RING_CAPACITY = 8192

_RULES = _core.HistoryRules(
    loader_start=LOADER_START,
    stall_factor=thresholds.STALL_FACTOR,
    least_stall=round(thresholds.LEAST_STALL * 1e9),
    recent_length=round(thresholds.RECENT_SECONDS * 1e9),
    recent_count=thresholds.RECENT_ITERATIONS,
)


@dataclass(frozen=True)
class Timebase:
    recorder: _core.Recorder
    cuda_clock: _core.CudaClock | None = None

    @property
    def is_cuda(self) -> bool:
        return self.cuda_clock is not None


def open_host_timebase() -> Timebase:
    return Timebase(_recorder(_core.HostClock()))


def open_timebase(device: torch.device) -> Timebase:
    # ROCm builds of torch call their devices "cuda" too.
    if device.type != "cuda" or torch.version.hip is not None:
        return open_host_timebase()
    index = torch.cuda.current_device() if device.index is None else device.index
    clock = _core.CudaClock(index, of_torch.current_stream_getter(index))
    return Timebase(_recorder(clock), clock)


def _recorder(clock: _core.Clock) -> _core.Recorder:
    return _core.Recorder(clock, RING_CAPACITY, PARENTS, rules=_RULES)


def announce_host_clock(device: torch.device, log: logging.Logger) -> None:
    if device.type == "cpu":
        log.info("lightning-cudatime: training on the CPU, so all times are the host clock's.")
    else:
        warn(
            f"{device} is not an NVIDIA GPU, so all times are the host clock's. Work that is "
            "queued on the device shows up in whichever phase next waits for it."
        )
