"""Chooses the clock for a device."""

from dataclasses import dataclass

import torch

from lightning_cudatime import _core, probes

# About 800 iterations of head start, at five marks each.
RING_CAPACITY = 4096


@dataclass(frozen=True)
class Timebase:
    recorder: _core.Recorder
    is_cuda: bool


def open_host_timebase() -> Timebase:
    return Timebase(_core.Recorder(_core.HostClock(), RING_CAPACITY), is_cuda=False)


def open_timebase(device: torch.device) -> Timebase:
    # ROCm builds of torch call their devices "cuda" too.
    if device.type != "cuda" or torch.version.hip is not None:
        return open_host_timebase()
    index = torch.cuda.current_device() if device.index is None else device.index
    clock = _core.CudaClock(index, probes.current_stream_getter(index))
    return Timebase(_core.Recorder(clock, RING_CAPACITY), is_cuda=True)
