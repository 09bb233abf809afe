"""An epoch's figures under the keys that they are logged with."""

from __future__ import annotations

from collections.abc import Mapping

from lightning_cudatime.options import Options
from lightning_cudatime.phases import SeriesKey, is_logged, key
from lightning_cudatime.statistics.tally import Series, Statistic, iterations_in


def epoch_values(of: SeriesKey, series: Series, options: Options) -> dict[str, float]:
    stage, loader = of
    shares = {key(stage, name, loader): it.mean_share() for name, it in series.gauges.items()}
    return {
        **reduced_times(of, series.device, options),
        **{name: share for name, share in shares.items() if share is not None},
        key(stage, "iterations", loader): iterations_in(series.device),
        key(stage, "dropped", loader): iterations_in(series.dropped),
    }


def reduced_times(
    of: SeriesKey, times: Mapping[str, Statistic], options: Options
) -> dict[str, float]:
    stage, loader = of
    suffixes = {
        name: options.mean_suffix("epoch") if name == "mean" else f"_{name}"
        for name in options.reductions
    }
    return {
        key(stage, name + suffixes[reduction], loader): seconds
        for name, statistic in times.items()
        for reduction, seconds in statistic.reduced(iterations_in(times)).items()
        if reduction in suffixes and is_logged(name, reduction)
    }
