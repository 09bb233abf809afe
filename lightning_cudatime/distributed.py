"""Merges statistics over all ranks, in the same few collectives whatever each rank has seen."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from lightning_cudatime._core import BINS
from lightning_cudatime.phases import MOST_REGIONS, REGION_PREFIX
from lightning_cudatime.rank_report import RankReport
from lightning_cudatime.statistics import Key, Statistic, Tally


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Meeting:
    """Ranks differ in their loaders, regions and callbacks, so they first agree on the keys."""

    def __init__(self, device: torch.device, on_refused_region: Callable[[str], None]) -> None:
        self._device = device
        self._on_refused_region = on_refused_region
        self._keys: dict[Key, None] = {}  # In the same order on every rank
        self._regions: set[str] = set()

    @torch.inference_mode(False)  # Gloo's threads cannot write to inference tensors.
    def exchange(self, own: Tally, report: RankReport | None) -> tuple[Tally, list[RankReport]]:
        """Every rank must call this, also one without iterations. All get the same result."""
        rows: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(rows, ([key for key in own if key not in self._keys], report))
        self._admit(key for new_keys, _ in rows for key in new_keys)
        reports = [report for _, report in rows if report]
        if not self._keys:
            return Tally(), reports
        keys = list(self._keys)
        additive, extreme = pack(own, keys)
        additive = self._reduced(additive, dist.ReduceOp.SUM)
        return unpack(additive, self._reduced(extreme, dist.ReduceOp.MAX), keys), reports

    def _admit(self, keys: Iterable[Key]) -> None:
        for key in dict.fromkeys(keys):
            if key.name.startswith(REGION_PREFIX) and key.name not in self._regions:
                if len(self._regions) == MOST_REGIONS:
                    self._on_refused_region(key.name.removeprefix(REGION_PREFIX))
                    continue
                self._regions.add(key.name)
            self._keys[key] = None

    def _reduced(self, tensor: torch.Tensor, operation: dist.ReduceOp.RedOpType) -> torch.Tensor:
        tensor = tensor.to("cpu" if "gloo" in dist.get_backend() else self._device)
        dist.all_reduce(tensor, operation)
        return tensor.cpu()


def pack(tally: Tally, keys: Sequence[Key]) -> tuple[torch.Tensor, torch.Tensor]:
    """Two tensors that merge by sum and by maximum: counts, sums and bins; maxima and -minima.

    Times are whole nanoseconds, which float64 adds without error up to 104 days in all.
    """
    places: list[int] = []
    values: list[int] = []
    extremes: list[tuple[float, float]] = []
    start = 0
    for key in keys:
        if statistic := tally.get(key):
            places += (start, start + 1, *(start + 2 + index for index in statistic.bins))
            values += (statistic.count, statistic.sum, *statistic.bins.values())
        extremes.append((statistic.max, -statistic.min) if statistic else (0, -torch.inf))
        start += _width(key)
    additive = torch.zeros(start, dtype=torch.float64, device="cpu")
    additive[additive.new_tensor(places, dtype=torch.long)] = additive.new_tensor(values)
    return additive, additive.new_tensor(extremes)


def unpack(additive: torch.Tensor, extreme: torch.Tensor, keys: Sequence[Key]) -> Tally:
    tally = Tally()
    pieces = additive.split([_width(key) for key in keys])  # type: ignore[no-untyped-call]
    for key, piece, (high, negated_low) in zip(keys, pieces, extreme.tolist(), strict=True):
        if piece[0]:
            count, total, *bins = map(int, piece.tolist())
            filled = Counter({index: size for index, size in enumerate(bins) if size})
            tally[key] = Statistic(count, total, int(-negated_low), int(high), filled)
    return tally


def _width(key: Key) -> int:
    return 2 + BINS * key.has_bins
