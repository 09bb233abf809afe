"""Turns statistics and the ranks' reports into the summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from statistics import fmean
from typing import Literal, get_args

from lightning_cudatime.phases import NAMES, REGION_PREFIX, WHOLE, Stage
from lightning_cudatime.phases import SECONDS_PER_NANOSECOND as SECONDS
from lightning_cudatime.statistics.rank_report import RankReport, StageReport, Work
from lightning_cudatime.statistics.tally import Series, Tally, iterations_in, sums_of
from lightning_cudatime.statistics.unsteady import Unsteady
from lightning_cudatime.summarizing.throughput import throughput_of
from lightning_cudatime.summary import (
    FORMAT,
    Distribution,
    HostCost,
    Input,
    LoaderStart,
    Method,
    RankRow,
    RankStage,
    StageSummary,
    Status,
    StepSettings,
    Summary,
    WarmUp,
)
from lightning_cudatime.words import rank_list


@dataclass(frozen=True)
class OwnRun:
    """What only the rank that sums up can tell. Lengths are in nanoseconds."""

    id: str
    method: Method
    status: Status
    clock: Literal["cuda", "host"]
    world_size: int
    rank: int
    wall: int
    startup: int | None  # None before the first iteration
    stages: dict[str, Series]
    outside: list[HostCost]
    is_ahead_of_others: bool  # It has iterations that it has not shared.
    validation_schedule: dict[str, int | float | str | None]
    backend: str | None = None
    step_settings: StepSettings = field(default_factory=StepSettings)


@dataclass(frozen=True)
class Snapshot:
    own: OwnRun
    tally: Tally
    reports: Iterable[RankReport]  # Of the tally's iterations. Read once; a rank's last counts.


def summarize(snapshot: Snapshot, posted: Iterable[RankReport] = ()) -> Summary:
    """`posted` may be newer than the snapshot's reports. The result has no findings yet."""
    own, series = snapshot.own, snapshot.tally.by_stage()
    tallied = list({report.rank: report for report in snapshot.reports}.values())
    by_rank_and_age = sorted([*posted, *tallied], key=lambda report: (report.rank, report.age))
    reports = list({report.rank: report for report in by_rank_and_age}.values())
    stages: dict[str, StageSummary] = {
        stage: _stage(stage, series[stage], tallied, reports, own.world_size)
        for stage in get_args(Stage)
        if stage in series
    }
    return Summary(
        format=FORMAT,
        id=own.id,
        method=own.method,
        status=own.status,
        clock=own.clock,
        world_size=own.world_size,
        sees_all_waits=not any(report.hider_of_waits for report in reports),
        run=_account(own, list(stages)),
        outside_iterations=own.outside,
        stages=stages,
        ranks=list(_rows(reports)),
        validation_schedule=own.validation_schedule,
        notes=list(_notes(own, stages, reports)),
        findings=[],
        backend=own.backend,
        step_settings=own.step_settings,
    )


def _account(own: OwnRun, stages: Sequence[str]) -> dict[str, float]:
    parts = {"startup": own.wall if own.startup is None else own.startup}
    for stage in stages:
        series = own.stages.get(stage, Series())
        parts[stage] = sums_of(series.device).get(WHOLE, 0) + sums_of(series.dropped).get(WHOLE, 0)
    # In a day the device's clock can gain a second on the host's, which is more than `other` has.
    known = sum(parts.values())
    scale = SECONDS * own.wall / known if known > own.wall else SECONDS
    seconds = {name: length * scale for name, length in parts.items()}
    return {"wall": own.wall * SECONDS, **seconds, "other": max(own.wall - known, 0) * SECONDS}


def _stage(
    stage: str,
    series: Series,
    tallied: Sequence[RankReport],
    ranks: Sequence[RankReport],
    world: int,
) -> StageSummary:
    reports = [rank.stages[stage] for rank in ranks if stage in rank.stages]
    unsteady = Unsteady.total([it.stages[stage].unsteady for it in tallied if stage in it.stages])
    excess = max((report.unsteady.warm_up_excess for report in reports), default=0)
    distributions = _distributions(series, unsteady, [report.noise for report in reports])
    work = Work.total(report.work for report in reports)
    gpu_busy, gpu_busy_reason = _gpu_busy(stage, ranks)
    return StageSummary(
        iterations=iterations_in(series.device),
        dropped=iterations_in(series.dropped),
        batch_size=work.amounts["samples"] / work.batches if "samples" in work.amounts else None,
        phases={name: distributions[name] for name in NAMES if name in distributions},
        regions={
            name.removeprefix(REGION_PREFIX): distribution
            for name, distribution in distributions.items()
            if name.startswith(REGION_PREFIX)
        },
        host_costs=_highest_costs(reports),
        warm_up=WarmUp(
            unsteady.warm_up_iterations, unsteady.warm_up_sum * SECONDS, excess * SECONDS
        ),
        loader_start=max(
            (report.loader_start for report in reports),
            key=lambda start: start.outside_iterations + start.inside_iterations,
            default=LoaderStart(0, 0.0, 0.0, 0, 0.0),
        ),
        input=reports[0].input if reports else Input([], False, None, None),
        throughput=throughput_of(stage, ranks, world, steady=False),
        steady_throughput=throughput_of(stage, ranks, world, steady=True),
        gpu_busy=gpu_busy,
        gpu_busy_reason=gpu_busy_reason,
    )


def _gpu_busy(stage: str, ranks: Sequence[RankReport]) -> tuple[float | None, str | None]:
    """The mean over the ranks, or else why one of them does not know its own."""
    reports = {rank.rank: rank.stages[stage] for rank in ranks if stage in rank.stages}
    shares = [report.gpu_busy for report in reports.values() if report.gpu_busy is not None]
    if reports and len(shares) == len(reports):
        return fmean(shares), None
    reasons = (it.gpu_busy_reason for it in reports.values() if it.gpu_busy is None)
    reason = next(reasons, "no rank has reported it")
    where = [rank for rank, report in reports.items() if report.gpu_busy_reason == reason]
    return None, reason if len(where) == len(reports) else f"on {rank_list(where)}, {reason}"


def _distributions(
    series: Series, unsteady: Unsteady, noises: Sequence[Mapping[str, float]]
) -> dict[str, Distribution]:
    iterations = iterations_in(series.device)
    steady_iterations = iterations - unsteady.warm_up_iterations
    return {
        name: Distribution(
            **statistic.reduced(iterations),
            steady_mean=(statistic.sum - unsteady.sums.get(name, 0)) / steady_iterations * SECONDS,
            steady_noise=_pooled_noise(noises, name),
            host_mean=series.host[name].mean(iterations),
        )
        for name, statistic in series.device.items()
    }


def _pooled_noise(ranks: Sequence[Mapping[str, float]], name: str) -> float | None:
    """Ranks wait for one another, so their noise does not average out."""
    known = [noise.get(name, 0) for noise in ranks if noise]
    return fmean(known) * SECONDS if known else None


def _highest_costs(reports: Sequence[StageReport]) -> list[HostCost]:
    """A mean over ranks would hide a logger, for which all ranks wait although only one runs it."""
    costs = (cost for report in reports for cost in report.host_costs)
    highest: dict[tuple[str, str, str], HostCost] = {}
    for cost in sorted(costs, key=lambda cost: -cost.sum):
        highest.setdefault((cost.kind, cost.name, cost.during), cost)
    return list(highest.values())


def _rows(reports: Sequence[RankReport]) -> Iterator[RankRow]:
    on_host = Counter(report.host for report in reports)
    on_cores = Counter((report.host, report.cores.first) for report in reports)
    for report in reports:
        first, number, quota = report.cores
        cores = min(number / on_cores[report.host, first], (quota or inf) / on_host[report.host])
        stages = {name: _means(stage) for name, stage in report.stages.items()}
        yield RankRow(report.rank, report.host, report.device, round(cores, 2), stages, report.card)


def _means(stage: StageReport) -> RankStage:
    device, host = (
        {name: total / stage.iterations * SECONDS for name, total in sums.items()}
        for sums in (stage.device, stage.host)
    )
    return RankStage(
        *(stage.iterations, stage.dropped, device, host, stage.steady, stage.recent),
        gpu_busy=stage.gpu_busy,
        gpu_busy_reason=stage.gpu_busy_reason,
    )


def _notes(
    own: OwnRun, stages: Mapping[str, StageSummary], reports: Sequence[RankReport]
) -> Iterator[str]:
    for part in dict.fromkeys(part for report in reports for part in report.failures):
        failed = [report for report in reports if part in report.failures]
        ranks = rank_list([report.rank for report in failed])
        yield f"On {ranks}, {part} has failed: {failed[0].failures[part]}"
    for hider in dict.fromkeys(filter(None, (report.hider_of_waits for report in reports))):
        yield (
            f"Waits for other ranks inside {hider} cannot be seen. They are not in sync_time, and "
            "which rank is slow cannot always be told."
        )
    if own.is_ahead_of_others and own.world_size > 1:
        yield (
            f"Of the epoch that was under way, the table and the stages have only rank "
            f"{own.rank}'s iterations. The findings use each rank's latest row."
        )
    if dropped := sum(stage.dropped for stage in stages.values()):
        yield f"{dropped:,} iterations could not be measured, and are in no phase's figures."
    if missed := sum(report.missed_regions for report in reports):
        yield (
            f"{missed:,} passes through regions are not in their times: a CUDA graph was being "
            "captured, or too many marks were in flight."
        )
