"""A test double of libnvidia-ml, under the real nvidia-ml-py. Its names are the C library's."""

from collections.abc import Callable
from typing import Any

import pynvml

SUCCESS = pynvml.NVML_SUCCESS
POWER_CAP, HEAT, POWER_BRAKE = 0x4, 0x20, 0x80 | 0x8

_BUFFERED_SAMPLES = 70


class Nvml:
    """An output argument is a `byref`, whose `_obj` is what it points to."""

    MAX_CLOCK = 1980

    def __init__(self, now: Callable[[], int], busy: Callable[[int, int], int]) -> None:
        """`busy` gives the kernels' time between two moments. All are in nanoseconds."""
        self._now, self._busy = now, busy
        self.period = 200_000_000
        self.clock, self.reasons = self.MAX_CLOCK, 0
        self.slowdown = 1.0
        self.processes = [4242]  # As in a container, ours has another id here.
        self.is_mig = False
        self.link = 4, 16
        self.errors: dict[str, int] = {}  # What a function returns in place of its answer
        self.asked_for: bytes | None = None

    def throttle(self, clock: int, reasons: int) -> None:
        """Kernels that are launched from now on take that much longer."""
        self.slowdown *= self.clock / clock
        self.clock, self.reasons = clock, reasons

    def install(self, patch: Any) -> None:
        patch.setattr(pynvml, "nvmlLib", self)
        patch.setattr(pynvml, "_nvmlGetFunctionPointer", self._function)

    def _function(self, name: str) -> Callable[..., int]:
        if name in self.errors:
            return lambda *_: self.errors[name]
        return getattr(self, name, lambda *_: pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    def _percent(self, period: int) -> int:
        end = period * self.period
        return round(100 * self._busy(end - self.period, end) / self.period)

    def nvmlInitWithFlags(self, _flags: int) -> int:
        return SUCCESS

    def nvmlDeviceGetHandleByPciBusId_v2(self, bus_id: Any, _handle: Any) -> int:
        self.asked_for = bus_id.value
        return SUCCESS

    def nvmlDeviceGetMigMode(self, _handle: Any, current: Any, _pending: Any) -> int:
        return _answer(current, self.is_mig)

    def nvmlDeviceGetMaxPcieLinkGeneration(self, _handle: Any, generation: Any) -> int:
        return _answer(generation, self.link[0])

    def nvmlDeviceGetCurrPcieLinkWidth(self, _handle: Any, lanes: Any) -> int:
        return _answer(lanes, self.link[1])

    def nvmlDeviceGetMaxClockInfo(self, _handle: Any, _kind: Any, clock: Any) -> int:
        return _answer(clock, self.MAX_CLOCK)

    def nvmlDeviceGetClockInfo(self, _handle: Any, _kind: Any, clock: Any) -> int:
        return _answer(clock, self.clock)

    def nvmlDeviceGetCurrentClocksEventReasons(self, _handle: Any, reasons: Any) -> int:
        return _answer(reasons, self.reasons)

    nvmlDeviceGetCurrentClocksThrottleReasons = nvmlDeviceGetCurrentClocksEventReasons

    def nvmlDeviceGetComputeRunningProcesses_v3(self, _handle: Any, count: Any, found: Any) -> int:
        _answer(count, len(self.processes))
        if found is None:
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE if self.processes else SUCCESS
        for process, pid in zip(found, self.processes, strict=False):
            process.pid = pid
        return SUCCESS

    def nvmlDeviceGetUtilizationRates(self, _handle: Any, rates: Any) -> int:
        if self.is_mig:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        rates._obj.gpu = self._percent(self._now() // self.period)
        return SUCCESS

    def nvmlDeviceGetSamples(
        self, _handle: Any, _kind: Any, seen: Any, _type: Any, count: Any, samples: Any
    ) -> int:
        if self.is_mig:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        last = self._now() // self.period
        first = max(1000 * seen.value // self.period + 1, last - _BUFFERED_SAMPLES + 1)
        periods = range(first, last + 1)
        for sample, period in zip(samples or (), periods, strict=False):
            sample.timeStamp = -(-period * self.period // 1000)
            sample.sampleValue.uiVal = self._percent(period)
        return _answer(count, len(periods)) if periods else pynvml.NVML_ERROR_NOT_FOUND


def _answer(reference: Any, value: int) -> int:
    reference._obj.value = value
    return SUCCESS
