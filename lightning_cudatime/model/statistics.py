"""Arithmetic on the schema's statistics, which add up exactly over loaders, epochs and ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Final, NamedTuple

from lightning_cudatime.model.phases import ITERATION, SECONDS
from lightning_cudatime.model.schema import (
    BIN_GROWTH,
    RankSnapshot,
    Statistic,
    Totals,
    Unsteady,
    Work,
)

REDUCTIONS: Final = ("mean", "sum", "min", "max", "p50", "p95", "p99")

_WHOLE_SHARE: Final = 10**9


class Reduced(NamedTuple):
    """The run up to the ranks' last reduction. Totals are by stage."""

    own: Mapping[str, Totals]  # What this rank put in
    of_all: Mapping[str, Totals]
    snapshots: Sequence[RankSnapshot]  # Of that moment, without their totals


def iterations_in(times: Mapping[str, Statistic]) -> int:
    return times[ITERATION].count if times else 0


def add(one: Statistic, other: Statistic) -> Statistic:
    bins = Counter(one.bins)
    bins.update(other.bins)
    extremes = min(one.min, other.min), max(one.max, other.max)
    return Statistic(one.count + other.count, one.sum + other.sum, *extremes, +bins)


def negated(totals: Totals) -> Totals:
    """Adding these takes the iterations out again, except from the extremes."""

    def negative(it: Statistic) -> Statistic:
        return Statistic(-it.count, -it.sum, it.min, it.max, {i: -n for i, n in it.bins.items()})

    return Totals(*({name: negative(it[name]) for name in it} for it in vars(totals).values()))


def add_totals(parts: Iterable[Totals]) -> Totals:
    whole = Totals()
    for part in parts:
        for known, new in zip(vars(whole).values(), vars(part).values(), strict=True):
            for name, statistic in new.items():
                known[name] = add(known[name], statistic) if name in known else statistic
                if not known[name].count:
                    del known[name]
    return whole


def add_unsteady(parts: Collection[Unsteady]) -> Unsteady:
    sums: Counter[str] = Counter()
    for part in parts:
        sums.update(part.sums)
    return Unsteady(
        sum(part.warm_up_iterations for part in parts),
        sum(part.warm_up_sum for part in parts),
        sum(part.warm_up_excess for part in parts),
        sum(part.loader_start for part in parts),
        dict(sums),
        sum(part.first_loader_start for part in parts),
    )


def add_work(parts: Iterable[Work]) -> Work:
    parts = [part for part in parts if part.batches]
    known = [name for it in parts[:1] for name in it.amounts]
    known = [name for name in known if all(name in part.amounts for part in parts)]
    amounts = {name: sum(part.amounts[name] for part in parts) for name in known}
    return Work(sum(part.batches for part in parts), amounts)


def share_as_statistic(share: float) -> Statistic:
    parts = round(share * _WHOLE_SHARE)
    return Statistic(1, parts, parts, parts)


def mean_share(shares: Statistic) -> float:
    return shares.sum / shares.count / _WHOLE_SHARE


def reduce(
    statistic: Statistic, iterations: int, reductions: Iterable[str] = REDUCTIONS
) -> dict[str, float]:
    """In seconds. The iterations that lacked the phase count as 0."""
    if lacking := iterations - statistic.count:
        statistic = add(statistic, Statistic(lacking, 0, 0, 0, {0: lacking}))
    known = {"mean": statistic.sum / iterations, **vars(statistic)}
    return {
        name: (known[name] if name in known else _percentile(statistic, int(name[1:]))) * SECONDS
        for name in reductions
    }


def _percentile(statistic: Statistic, percent: int) -> float:
    """Interpolates between the two nearest samples, as numpy and torch do."""
    below, beyond = divmod((statistic.count - 1) * percent, 100)
    lower = _sample(statistic, below)
    return lower + (_sample(statistic, below + 1) - lower) * beyond / 100


def _sample(statistic: Statistic, place: int) -> float:
    """Estimates the sample with that place in ascending order."""
    if place == 0:
        return statistic.min
    if place >= statistic.count - 1:
        return statistic.max
    indexes = sorted(statistic.bins)
    counts = accumulate(map(statistic.bins.__getitem__, indexes))
    index = next((it for it, n in zip(indexes, counts, strict=True) if n > place), indexes[-1])
    middle = BIN_GROWTH ** (index - 0.5) if index else 0.0
    return float(min(max(middle, statistic.min), statistic.max))
