"""Turns statistics and the ranks' reports into the summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, get_args

from lightning_cudatime.phases import LOADER_START, NAMES, REGION_PREFIX, Stage
from lightning_cudatime.phases import SECONDS_PER_NANOSECOND as SECONDS
from lightning_cudatime.rank_report import RankReport, StageReport, Work
from lightning_cudatime.statistics import WHOLE, Series, Statistic, Tally, iterations_in
from lightning_cudatime.summary import (
    FORMAT,
    Distribution,
    HostCost,
    LoaderStart,
    Payer,
    RankRow,
    RankStage,
    StageSummary,
    Summary,
    Throughput,
    WarmUp,
)

Calls = Mapping[tuple[Payer, str], Statistic]


@dataclass(frozen=True)
class OwnRun:
    """What only the rank that sums up can tell. Lengths are in nanoseconds."""

    clock: Literal["cuda", "host"]
    world_size: int
    rank: int
    wall: int
    startup: int | None  # None before the first iteration
    stages: dict[str, Series]
    outside: Calls
    is_ahead_of_others: bool  # It has iterations that it has not shared.


def summarize(own: OwnRun, tally: Tally, reports: Sequence[RankReport]) -> Summary:
    series = tally.by_stage()
    stages: dict[str, StageSummary] = {
        stage: _stage(stage, series[stage], own, reports)
        for stage in get_args(Stage)
        if stage in series
    }
    return Summary(
        format=FORMAT,
        clock=own.clock,
        world_size=own.world_size,
        sees_all_waits=not any(report.hider_of_waits for report in reports),
        run=_account(own, list(stages)),
        outside_iterations=_host_costs(own.outside),
        stages=stages,
        ranks=[_row(report) for report in reports],
        notes=list(_notes(own, stages, reports)),
        findings=[],
    )


def _account(own: OwnRun, stages: Sequence[str]) -> dict[str, float]:
    parts = {"startup": own.wall if own.startup is None else own.startup}
    for stage in stages:
        series = own.stages.get(stage, Series())
        parts[stage] = _sum(series.device, WHOLE) + _sum(series.dropped, WHOLE)
    # In a day the device's clock can gain a second on the host's, which is more than `other` has.
    known = sum(parts.values())
    scale = SECONDS * own.wall / known if known > own.wall else SECONDS
    seconds = {name: length * scale for name, length in parts.items()}
    return {"wall": own.wall * SECONDS, **seconds, "other": max(own.wall - known, 0) * SECONDS}


def _stage(stage: str, series: Series, own: OwnRun, ranks: Sequence[RankReport]) -> StageSummary:
    reports = [rank.stages[stage] for rank in ranks if stage in rank.stages]
    iterations, dropped = iterations_in(series.device), iterations_in(series.dropped)
    warm_up = sum((report.warm_up for report in reports), Counter[str]())
    warm_up_iterations = sum(report.warm_up_iterations for report in reports)
    distributions = {
        name: Distribution(
            **statistic.reduced(iterations),
            steady_mean=(statistic.sum - warm_up[name])
            / (iterations - warm_up_iterations)
            * SECONDS,
            host_mean=series.host[name].mean(iterations),
        )
        for name, statistic in series.device.items()
    }
    whole = distributions.get(WHOLE)
    mean, steady_mean = (whole.mean, whole.steady_mean) if whole else (0.0, 0.0)
    excess = warm_up[WHOLE] * SECONDS - warm_up_iterations * steady_mean

    # A rank that has not reported is taken to work like the others.
    busy_ranks = own.world_size - (len(ranks) - len(reports))
    peaks = [rank.peak_flops for rank in ranks if stage in rank.stages]
    peak = fmean(filter(None, peaks)) * busy_ranks if peaks and all(peaks) else None

    def throughput(works: list[Work], count: int, seconds_each: float) -> Throughput:
        work = Work.total(works)
        # An iteration that was turned away has no batch; a batch may still be on the device.
        seconds = max(work.batches, count) * seconds_each / max(busy_ranks, 1)
        rates = {name: amount / seconds for name, amount in work.amounts.items() if seconds}
        mfu = rates["flops"] / peak if "flops" in rates and peak else None
        return Throughput(rates.get("samples"), rates.get("tokens"), rates.get("flops"), mfu)

    count = sum(report.iterations + report.dropped for report in reports)
    return StageSummary(
        iterations=iterations,
        dropped=dropped,
        phases={name: distributions[name] for name in NAMES if name in distributions},
        regions={
            name.removeprefix(REGION_PREFIX): distribution
            for name, distribution in distributions.items()
            if name.startswith(REGION_PREFIX)
        },
        host_costs=_host_costs(series.calls),
        warm_up=WarmUp(warm_up_iterations, warm_up[WHOLE] * SECONDS, excess / max(len(reports), 1)),
        loader_start=_loader_start(stage, own),
        throughput=throughput([report.work for report in reports], count, mean),
        steady_throughput=throughput(
            [report.steady_work for report in reports], count - warm_up_iterations, steady_mean
        ),
    )


def _loader_start(stage: str, own: OwnRun) -> LoaderStart:
    starter = Payer("loader_start", stage)
    outside = sum(each.sum for (payer, _), each in own.outside.items() if payer == starter)
    inside = _sum(own.stages.get(stage, Series()).device, NAMES[LOADER_START])
    return LoaderStart(outside * SECONDS, inside * SECONDS)


def _host_costs(calls: Calls) -> list[HostCost]:
    costs = (
        HostCost(*payer, during, each.count, each.sum * SECONDS, each.max * SECONDS)
        for (payer, during), each in calls.items()
    )
    return sorted(costs, key=lambda cost: (-cost.sum, cost.name, cost.during))


def _row(report: RankReport) -> RankRow:
    def means(stage: StageReport) -> RankStage:
        device, host = (
            {name: total / stage.iterations * SECONDS for name, total in sums.items()}
            for sums in (stage.device, stage.host)
        )
        return RankStage(stage.iterations, stage.dropped, device, host)

    stages = {name: means(stage) for name, stage in report.stages.items()}
    return RankRow(report.rank, report.host, report.device, stages)


def _notes(
    own: OwnRun, stages: Mapping[str, StageSummary], reports: Sequence[RankReport]
) -> Iterator[str]:
    for hider in dict.fromkeys(filter(None, (report.hider_of_waits for report in reports))):
        yield (
            f"Waits for other ranks inside {hider} cannot be seen. They are in compute_time, and "
            "sync_time holds only the rest."
        )
    if own.is_ahead_of_others and own.world_size > 1:
        yield f"Since ranks last met at an epoch's end, only rank {own.rank}'s iterations count."
    if dropped := sum(stage.dropped for stage in stages.values()):
        yield f"{dropped:,} iterations could not be measured, and are in no phase's figures."
    if missed := sum(report.missed_regions for report in reports):
        yield (
            f"{missed:,} passes through regions are not in their times: a CUDA graph was being "
            "captured, or too many marks were in flight."
        )


def _sum(times: Mapping[str, Statistic], name: str) -> int:
    return times[name].sum if name in times else 0
