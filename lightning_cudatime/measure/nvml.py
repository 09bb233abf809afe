"""One card as NVML, the library behind nvidia-smi, tells of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import pynvml

from lightning_cudatime.model.schema import Card

_IDLE: Final = 0x1
_LIMITS: Final[dict[str, int]] = {
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "heat": 0x20 | 0x40,
    "power_brake": 0x80,
}
# Bytes a second on one lane of PCIe 3.0. Each generation doubles it, and a copy gets four fifths.
_LANE_RATE: Final = 0.985e9 * 0.8

# What a card, a driver or a container may not offer
_LACKS: Final = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_INSUFFICIENT_SIZE,  # A list has grown while it was read.
)


class UnavailableError(Exception):
    """There is no NVML for this card. The message says why."""


class Reading(NamedTuple):
    shares: list[float]  # In which a kernel ran, of each sample period since the last reading
    is_shared: bool  # With another process, whose kernels count too
    clock: int | None  # In MHz. None if the card is idle, and so has lowered it.
    limits: list[str]


class Nvml:
    def __init__(self, pci_bus_id: str) -> None:
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
        except pynvml.NVMLError as error:
            raise UnavailableError(f"NVML is not available ({error})") from error
        mode = self._ask(pynvml.nvmlDeviceGetMigMode)
        self.is_mig = bool(mode) and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        self._last_sample = 0
        # Later drivers have renamed it.
        renamed = getattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", None)
        has_new_name = renamed is not None and self._ask(renamed) is not None
        self._reasons: Any = (
            renamed if has_new_name else pynvml.nvmlDeviceGetCurrentClocksThrottleReasons
        )

    def card(self) -> Card:
        # Not the current generation, which an idle card lowers.
        generation = self._ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration)
        lanes = self._ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth)
        return Card(
            max_clock=self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            link_rate=_LANE_RATE * lanes * 2 ** (generation - 3) if generation and lanes else None,
        )

    def read(self) -> Reading:
        reasons = self._ask(self._reasons) or 0
        clock = self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
        # Counted, not matched with ours: in a container, their ids are the host's.
        processes = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
        return Reading(
            shares=[] if self.is_mig else [percent / 100 for percent in self._percentages()],
            is_shared=len({process.pid for process in processes}) > 1,
            clock=None if reasons & _IDLE else clock,
            limits=[limit for limit, bits in _LIMITS.items() if reasons & bits],
        )

    def _percentages(self) -> list[int]:
        """The driver's buffer has every period. Where it is empty, the last one stands for all."""
        kind = pynvml.NVML_GPU_UTILIZATION_SAMPLES
        _, samples = self._ask(pynvml.nvmlDeviceGetSamples, kind, self._last_sample) or (0, [])
        # Their timestamps only give the order: not every driver has them on the same clock.
        fresh = sorted(
            (it.timeStamp, it.sampleValue.uiVal)
            for it in samples
            if it.timeStamp > self._last_sample
        )
        if fresh:
            self._last_sample = fresh[-1][0]
            return [percent for _, percent in fresh if percent <= 100]
        rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        return [rates.gpu] if rates and rates.gpu <= 100 else []

    def _ask(self, query: Callable[..., Any], *arguments: int) -> Any:
        try:
            return query(self._handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value in _LACKS:
                return None
            raise
