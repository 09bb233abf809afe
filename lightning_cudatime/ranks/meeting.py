"""Merges statistics over all ranks, in the same few collectives whatever each rank has seen."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import msgspec
import torch

from lightning_cudatime._core import BINS
from lightning_cudatime.failures import Fuse
from lightning_cudatime.phases import MOST_REGIONS, REGION_PREFIX
from lightning_cudatime.ranks.collectives import Collectives
from lightning_cudatime.statistics.rank_report import PackedReport
from lightning_cudatime.statistics.tally import Key, Statistic, Tally


class Meeting:
    """Ranks differ in their loaders, regions and callbacks, so they first agree on the keys."""

    def __init__(
        self, device: torch.device, on_refused_region: Callable[[str], None], own_fuse: Fuse
    ) -> None:
        """`own_fuse` is for the work on this rank's figures, without which it still takes part."""
        self._collectives = Collectives(device)
        self._on_refused_region = on_refused_region
        self._own_fuse = own_fuse
        self._keys: dict[Key, None] = {}  # In the same order on every rank
        self._regions: set[str] = set()

    def exchange(self, own: Tally, report: bytes) -> tuple[Tally | None, Sequence[PackedReport]]:
        """Every rank must call this, also one without iterations. All get the same result."""
        new_keys = msgspec.json.encode([key for key in own if key not in self._keys])
        proposals, reports = self._collectives.all_gather(new_keys, report)
        for proposal in dict.fromkeys(map(bytes, proposals)):  # Most ranks' are the same.
            self._admit(msgspec.json.decode(proposal, type=list[Key]))
        if not (keys := list(self._keys)):
            return Tally(), reports
        additive, extreme = self._own_fuse.run(pack, own, keys) or pack(Tally(), keys)
        additive = self._collectives.all_reduce(additive, "SUM")
        extreme = self._collectives.all_reduce(extreme, "MAX")
        return self._own_fuse.run(unpack, additive, extreme, keys), reports

    def _admit(self, keys: Iterable[Key]) -> None:
        for key in dict.fromkeys(keys):
            if key.name.startswith(REGION_PREFIX) and key.name not in self._regions:
                if len(self._regions) == MOST_REGIONS:
                    self._on_refused_region(key.name.removeprefix(REGION_PREFIX))
                    continue
                self._regions.add(key.name)
            self._keys[key] = None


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
        (count, total), bins = map(int, piece[:2].tolist()), piece[2:].numpy()
        if count:
            filled = Counter({index: int(bins[index]) for index in bins.nonzero()[0].tolist()})
            tally[key] = Statistic(count, total, int(-negated_low), int(high), filled)
    return tally


def _width(key: Key) -> int:
    return 2 + BINS * key.has_bins
