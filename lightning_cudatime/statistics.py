"""An epoch's statistics, in a form that adds up over ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from lightning_cudatime import _core
from lightning_cudatime.phases import NAMES, SECONDS_PER_NANOSECOND, Loader

_DEVICE, _HOST = range(2)
_COLUMNS = range(len(NAMES))


@dataclass(frozen=True)
class Figures:
    """One loader on one clock: `seconds[reduction][column]`, for the columns that were seen."""

    count: int
    seconds: dict[str, dict[int, float]]


@dataclass(frozen=True)
class LoaderEpoch:
    device: Figures
    host: Figures

    @property
    def dropped(self) -> int:
        return self.host.count - self.device.count


@dataclass(frozen=True)
class EpochTable:
    """Two float64 tensors, [loader slot, clock, field, column], that merge by sum and by maximum.

    Times are whole nanoseconds, which float64 adds without error up to 104 days in all.
    """

    additive: torch.Tensor  # count, sum
    extreme: torch.Tensor  # seen, max, -min

    @staticmethod
    def slots_for(epochs: Mapping[Loader, _core.Epoch]) -> int:
        return max((_slot(loader) + 1 for loader in epochs), default=0)

    @classmethod
    def of(cls, epochs: Mapping[Loader, _core.Epoch], slots: int) -> EpochTable:
        def table(fields: int, neutral: float) -> torch.Tensor:
            shape = (slots, 2, fields, len(NAMES))
            return torch.full(shape, neutral, dtype=torch.float64, device="cpu")

        additive, extreme = table(2, 0.0), table(3, -torch.inf)
        for loader, epoch in epochs.items():
            for clock, totals in ((_DEVICE, epoch.device), (_HOST, epoch.host)):
                if totals.count == 0:
                    continue
                sums, highs, lows = totals.sum, totals.max, totals.min
                additive[_slot(loader), clock] = additive.new_tensor(
                    [(totals.count, sums.get(column, 0)) for column in _COLUMNS]
                ).T
                extreme[_slot(loader), clock] = extreme.new_tensor(
                    [(c in sums, highs.get(c, 0), -lows.get(c, 0)) for c in _COLUMNS]
                ).T
        return cls(additive, extreme)

    def by_loader(self) -> dict[Loader, LoaderEpoch]:
        """The loaders that had an iteration."""
        epochs = {
            _loader(slot): LoaderEpoch(self._figures(slot, _DEVICE), self._figures(slot, _HOST))
            for slot in range(len(self.additive))
        }
        return {loader: epoch for loader, epoch in epochs.items() if epoch.host.count}

    def _figures(self, slot: int, clock: int) -> Figures:
        counts, sums = self.additive[slot, clock].tolist()
        seen, highs, negated_lows = self.extreme[slot, clock].tolist()
        count = int(counts[0])
        columns = [column for column in _COLUMNS if seen[column] > 0]
        return Figures(
            count,
            {
                "mean": {c: sums[c] / count * SECONDS_PER_NANOSECOND for c in columns},
                "sum": {c: sums[c] * SECONDS_PER_NANOSECOND for c in columns},
                "min": {c: abs(negated_lows[c]) * SECONDS_PER_NANOSECOND for c in columns},
                "max": {c: highs[c] * SECONDS_PER_NANOSECOND for c in columns},
            },
        )


def _slot(loader: Loader) -> int:
    return 0 if loader is None else loader + 1


def _loader(slot: int) -> Loader:
    return None if slot == 0 else slot - 1
