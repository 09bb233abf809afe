"""The keys that figures are logged under."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from zlib import crc32

from lightning_cudatime.model.phases import SECONDS, SeriesKey, is_logged
from lightning_cudatime.model.schema import Statistic, Totals
from lightning_cudatime.model.statistics import iterations_in, mean_share, reduce

TIME_REMAINING = "time_remaining"

# MLflow takes a key for a path, which must be plain and normalised.
_REFUSED = re.compile(r"[^\w./ -]|(?<=/)(/|\.(?=\.?(/|$)))|/$", re.ASCII)
_LONGEST_KEY = 250


def key(series: SeriesKey, name: str) -> str:
    stage, loader = series
    return f"{stage}/{name}" if loader is None else f"{stage}/{name}/dataloader_idx_{loader}"


@lru_cache(4096)
def for_mlflow(key: str) -> str:
    """Spells out what it refuses or drops in a region's name. Different keys stay different."""
    safe = _REFUSED.sub(lambda match: f"_x{ord(match[0]):x}_", key)
    if len(safe) <= _LONGEST_KEY:
        return safe
    return f"{safe[: _LONGEST_KEY - 9]}_{crc32(safe.encode()):08x}"


def row_values(series: SeriesKey, means: Mapping[str, float]) -> dict[str, float]:
    return {key(series, f"{name}_step"): mean for name, mean in means.items()}


def epoch_values(
    series: SeriesKey, totals: Totals, reductions: Iterable[str], mean_suffix: str
) -> dict[str, float]:
    gauges = {key(series, name): _of_all_ranks(name, it) for name, it in totals.gauges.items()}
    return {
        **reduced_times(series, totals.device, reductions, mean_suffix),
        **gauges,
        key(series, "iterations"): iterations_in(totals.device),
        key(series, "dropped"): iterations_in(totals.dropped),
    }


def _of_all_ranks(name: str, gauge: Statistic) -> float:
    """A peak is that of the rank that is closest to its limit, and the end that of the last."""
    if name == TIME_REMAINING:
        return gauge.max * SECONDS
    return gauge.max if name.startswith("peak_") else mean_share(gauge)


def reduced_times(
    series: SeriesKey, times: Mapping[str, Statistic], reductions: Iterable[str], mean_suffix: str
) -> dict[str, float]:
    return {
        key(series, name + (mean_suffix if reduction == "mean" else f"_{reduction}")): seconds
        for name, statistic in times.items()
        for reduction, seconds in reduce(statistic, iterations_in(times), reductions).items()
        if is_logged(name, reduction)
    }
