"""Adds totals up over all ranks, in the same four collectives whatever each rank has seen."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch

from lightning_cudatime.distributed import exchange
from lightning_cudatime.distributed.group import Group
from lightning_cudatime.failures import THE_REST, Failures
from lightning_cudatime.model.phases import MOST_REGIONS, REGION_PREFIX, Loader, SeriesKey
from lightning_cudatime.model.schema import BINS, RankSnapshot, Statistic, Totals
from lightning_cudatime.model.statistics import Reduced

Epoch = dict[SeriesKey, Totals]
_WHOLE_RUN = -1  # In place of a loader: all of the stage's loaders and epochs


class Key(NamedTuple):
    stage: str
    loader: Loader
    measure: str  # A field of Totals
    name: str

    @property
    def width(self) -> int:
        return 2 + BINS * (self.measure in ("device", "dropped"))


class Reducer:
    """Ranks differ in their loaders and regions, so they first agree on the keys."""

    def __init__(self, group: Group, failures: Failures, on_refused: Callable[[str], None]) -> None:
        """`on_refused` is told of a region that all ranks together have no room for."""
        self._group, self._failures, self._on_refused = group, failures, on_refused
        self._keys: dict[Key, None] = {}  # In the same order on every rank
        self._regions: set[str] = set()
        self._last: tuple[Mapping[str, Totals], Mapping[str, Totals], list[memoryview]] = {}, {}, []

    def reduce(self, snapshot: RankSnapshot | None, epoch: Epoch) -> Epoch | None:
        """Gives all ranks' epoch. Every rank must call it, also one whose figures have failed."""
        run, own = self._failures.run, snapshot.totals if snapshot else {}
        tally = run(THE_REST, flatten, epoch | {(it, _WHOLE_RUN): own[it] for it in own}) or {}
        new_keys = msgspec.json.encode([key for key in tally if key not in self._keys])
        encoded = run(THE_REST, exchange.encode, snapshot) or b"null"
        proposals, snapshots = self._group.all_gather(new_keys, encoded)
        for proposal in dict.fromkeys(map(bytes, proposals)):  # Most ranks' are the same.
            self._admit(msgspec.json.decode(proposal, type=list[Key]))

        of_all: Epoch | None = {}
        if keys := list(self._keys):
            additive, extreme = run(THE_REST, pack, tally, keys) or pack({}, keys)
            additive = self._group.all_reduce(additive, "SUM")
            extreme = self._group.all_reduce(extreme, "MAX")
            of_all = run(THE_REST, unpack, additive, extreme, keys)
        if of_all is not None:
            stages = [stage for stage, loader in of_all if loader == _WHOLE_RUN]
            self._last = (
                own,
                {stage: of_all.pop((stage, _WHOLE_RUN)) for stage in stages},
                snapshots,
            )
        return of_all

    def reduced(self) -> Reduced:
        """Only now are the snapshots decoded, which takes seconds for thousands of ranks."""
        own, of_all, snapshots = self._last
        return Reduced(own, of_all, exchange.decode(snapshots))

    def _admit(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if key.name.startswith(REGION_PREFIX) and key.name not in self._regions:
                if len(self._regions) == MOST_REGIONS:
                    self._on_refused(key.name.removeprefix(REGION_PREFIX))
                    continue
                self._regions.add(key.name)
            self._keys[key] = None


def flatten(epoch: Epoch) -> dict[Key, Statistic]:
    return {
        Key(*series, measure, name): statistic
        for series, totals in epoch.items()
        for measure, statistics in vars(totals).items()
        for name, statistic in statistics.items()
    }


def pack(tally: Mapping[Key, Statistic], keys: Sequence[Key]) -> tuple[torch.Tensor, torch.Tensor]:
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
        start += key.width
    additive = torch.zeros(start, dtype=torch.float64, device="cpu")
    additive[additive.new_tensor(places, dtype=torch.long)] = additive.new_tensor(values)
    return additive, additive.new_tensor(extremes)


def unpack(additive: torch.Tensor, extreme: torch.Tensor, keys: Sequence[Key]) -> Epoch:
    epoch: Epoch = defaultdict(Totals)
    numbers, start = additive.numpy(), 0
    for key, (high, negated_low) in zip(keys, extreme.tolist(), strict=True):
        (count, total), bins = numbers[start : start + 2], numbers[start + 2 : start + key.width]
        start += key.width
        if count:
            filled = {index: int(bins[index]) for index in bins.nonzero()[0].tolist()}
            statistic = Statistic(int(count), int(total), int(-negated_low), int(high), filled)
            getattr(epoch[key.stage, key.loader], key.measure)[key.name] = statistic
    return dict(epoch)
