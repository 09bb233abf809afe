"""Adds the ranks' snapshots up to a summary that has no findings yet."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from statistics import fmean

from lightning_cudatime.analysis.standing import notes_on_standing
from lightning_cudatime.model.hangs import Hang
from lightning_cudatime.model.phases import ITERATION, PHASES, REGION_PREFIX, SECONDS, STAGES
from lightning_cudatime.model.schema import (
    FORMAT,
    Distribution,
    HostCost,
    Input,
    LoaderStart,
    RankRow,
    RankSnapshot,
    RankStage,
    StageSnapshot,
    StageSummary,
    Summary,
    Throughput,
    Totals,
    Unsteady,
    WarmUp,
    Work,
)
from lightning_cudatime.model.statistics import (
    Reduced,
    add_totals,
    add_unsteady,
    add_work,
    iterations_in,
    negated,
    reduce,
)
from lightning_cudatime.words import listed, rank_list


def summarize(
    snapshots: Sequence[RankSnapshot], reduced: Reduced | None = None, rows: Sequence[RankRow] = ()
) -> Summary:
    own = snapshots[0]
    if reduced:  # The totals have this rank up to now, and the others up to the reduction.
        counted = [own, *(it for it in reduced.snapshots if it.rank != own.rank)]
        earlier = {stage: negated(totals) for stage, totals in reduced.own.items()}
        totals = _by_stage([reduced.of_all, _by_stage([own.totals, earlier])])
    else:
        counted, totals = list(snapshots), _by_stage([it.totals for it in snapshots])
    oldest_first = sorted([*snapshots, *counted], key=lambda it: (it.rank, it.wall))
    ranks = list({it.rank: it for it in oldest_first}.values())

    stages = {name: _stage(name, it, counted, ranks) for name, it in totals.items()}
    hangs = hangs_of(ranks)
    is_hung = not all(hang.is_over for hang in hangs or ())
    remaining = own.progress.seconds_left if own.progress and own.status == "running" else None
    rows_by_rank = {row.rank: row for row in [*rows, *_rows(ranks)]}
    return Summary(
        format=FORMAT,
        id=own.id,
        method=own.method,
        status=own.status,
        clock=own.clock,
        world_size=own.world_size,
        sees_all_waits=not any(rank.hider_of_waits for rank in ranks),
        run=_account(own, list(stages)),
        outside_iterations=own.outside,
        stages=stages,
        ranks=[rows_by_rank[rank] for rank in sorted(rows_by_rank)],
        validation_schedule=own.validation_schedule,
        notes=[
            *(() if is_hung else notes_on_standing(ranks)),
            *_notes(own, reduced, stages, ranks),
        ],
        findings=[],
        backend=own.backend,
        step_settings=own.step_settings,
        version=own.version,
        ended_by=ended_by(ranks),
        hangs=hangs,
        progress=own.progress,
        time_remaining=None if is_hung else remaining,
    )


def hangs_of(ranks: Sequence[RankSnapshot]) -> list[Hang] | None:
    """Those of the rank that knows most. Each rank hears of every hang, unless it is cut off."""
    known = (rank.hangs for rank in ranks if rank.hangs)
    return max(
        known, key=lambda its: (len(its), its[-1].is_over, its[-1].has_culprit), default=None
    )


def ended_by(ranks: Sequence[RankSnapshot]) -> str | None:
    causes: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        if rank.ended_by:
            causes[rank.ended_by].append(rank.rank)
    if not causes or ranks[0].world_size == 1:
        return next(iter(causes), None)
    return listed(f"{cause} on {rank_list(its_ranks)}" for cause, its_ranks in causes.items())


def _by_stage(parts: Sequence[Mapping[str, Totals]]) -> dict[str, Totals]:
    totals = {name: add_totals(part[name] for part in parts if name in part) for name in STAGES}
    return {name: it for name, it in totals.items() if it.device or it.dropped}


def _account(own: RankSnapshot, stages: Sequence[str]) -> dict[str, float]:
    parts = {"startup": own.wall if own.startup is None else own.startup}
    for stage in stages:
        totals = own.totals.get(stage, Totals())
        parts[stage] = sum(it[ITERATION].sum for it in (totals.device, totals.dropped) if it)
    for cost in own.outside:
        if cost.during in STAGES:
            parts[cost.during] = parts.get(cost.during, 0) + round(cost.sum / SECONDS)
    # In a day the device's clock can gain a second on the host's, which is more than `other` has.
    known = sum(parts.values())
    scale = SECONDS * own.wall / known if known > own.wall else SECONDS
    seconds = {name: length * scale for name, length in parts.items()}
    return {"wall": own.wall * SECONDS, **seconds, "other": max(own.wall - known, 0) * SECONDS}


def _stage(
    name: str, totals: Totals, counted: Sequence[RankSnapshot], ranks: Sequence[RankSnapshot]
) -> StageSummary:
    """`counted` are the snapshots whose iterations are in the totals, and `ranks` the latest."""
    by_rank = {rank.rank: rank.stages[name] for rank in ranks if name in rank.stages}
    stages = list(by_rank.values())
    unsteady = add_unsteady([it.stages[name].unsteady for it in counted if name in it.stages])
    excess = max((stage.unsteady.warm_up_excess for stage in stages), default=0)
    times = _distributions(totals, unsteady, [stage.noise for stage in stages if stage.noise])
    work = add_work(stage.work for stage in stages)
    gpu_busy, gpu_busy_reason = _gpu_busy(by_rank)
    return StageSummary(
        iterations=iterations_in(totals.device),
        dropped=iterations_in(totals.dropped),
        batch_size=work.amounts["samples"] / work.batches if "samples" in work.amounts else None,
        phases={phase: times[phase] for phase in PHASES if phase in times},
        regions={
            region.removeprefix(REGION_PREFIX): distribution
            for region, distribution in times.items()
            if region.startswith(REGION_PREFIX)
        },
        host_costs=_highest_costs(stages),
        warm_up=WarmUp(
            unsteady.warm_up_iterations, unsteady.warm_up_sum * SECONDS, excess * SECONDS
        ),
        loader_start=max(
            (stage.loader_start for stage in stages),
            key=lambda start: start.outside_iterations + start.inside_iterations,
            default=LoaderStart(0, 0.0, 0.0, 0, 0.0),
        ),
        input=stages[0].input if stages else Input([], False, None, None),
        throughput=_throughput(name, ranks, steady=False),
        steady_throughput=_throughput(name, ranks, steady=True),
        gpu_busy=gpu_busy,
        gpu_busy_reason=gpu_busy_reason,
    )


def _gpu_busy(by_rank: Mapping[int, StageSnapshot]) -> tuple[float | None, str | None]:
    """The mean over the ranks that know their own, or else why none does."""
    shares = [stage.gpu_busy for stage in by_rank.values() if stage.gpu_busy is not None]
    if shares:
        return fmean(shares), None
    reasons = (stage.gpu_busy_reason for stage in by_rank.values())
    reason = next(reasons, "no rank has reported it")
    where = [rank for rank, stage in by_rank.items() if stage.gpu_busy_reason == reason]
    return None, reason if len(where) == len(by_rank) else f"on {rank_list(where)}, {reason}"


def _distributions(
    totals: Totals, unsteady: Unsteady, noises: Sequence[Mapping[str, float]]
) -> dict[str, Distribution]:
    iterations = iterations_in(totals.device)
    steady_iterations = iterations - unsteady.warm_up_iterations
    return {
        name: Distribution(
            **reduce(statistic, iterations),
            steady_mean=(statistic.sum - unsteady.sums.get(name, 0)) / steady_iterations * SECONDS,
            # Ranks wait for one another, so their noise does not average out.
            steady_noise=fmean([it.get(name, 0) for it in noises]) * SECONDS if noises else None,
            host_mean=totals.host[name].sum / iterations * SECONDS,
        )
        for name, statistic in totals.device.items()
    }


def _highest_costs(stages: Sequence[StageSnapshot]) -> list[HostCost]:
    """A mean over ranks would hide a logger, for which all ranks wait although only one runs it."""
    costs = (cost for stage in stages for cost in stage.host_costs)
    highest: dict[tuple[str, str, str], HostCost] = {}
    for cost in sorted(costs, key=lambda cost: -cost.sum):
        highest.setdefault((cost.kind, cost.name, cost.during), cost)
    return list(highest.values())


def _throughput(stage: str, ranks: Sequence[RankSnapshot], *, steady: bool) -> Throughput:
    """All the work, over the time of the rank that took longest. Evaluation is not in lockstep."""
    working = [rank for rank in ranks if stage in rank.stages]
    parts = [_work_and_seconds(rank.stages[stage], steady=steady) for rank in working]
    if not (seconds := max((seconds for _, seconds in parts), default=0)):
        return Throughput(None, None, None, None)
    # A rank that has not reported yet is taken to work like the others.
    world_size = ranks[0].world_size
    scale = world_size / len(ranks) / seconds
    amounts = add_work(work for work, _ in parts).amounts
    rates = {quantity: amount * scale for quantity, amount in amounts.items()}

    peaks = [rank.peak_flops or 0 for rank in working]
    mfu = rates["flops"] / (fmean(peaks) * world_size) if "flops" in rates and all(peaks) else None
    return Throughput(rates.get("samples"), rates.get("tokens"), rates.get("flops"), mfu)


def _work_and_seconds(stage: StageSnapshot, *, steady: bool) -> tuple[Work, float]:
    work, left_out = (stage.steady_work, stage.unsteady) if steady else (stage.work, Unsteady())
    if not stage.iterations:
        return work, 0
    measured = stage.iterations - left_out.warm_up_iterations
    mean = (stage.device[ITERATION] - left_out.sums.get(ITERATION, 0)) / measured
    # A batch may still be on the device, and an iteration that was turned away has none.
    return work, mean * max(work.batches, measured + stage.dropped) * SECONDS


def _rows(ranks: Sequence[RankSnapshot]) -> Iterator[RankRow]:
    on_host = Counter(rank.host for rank in ranks)
    on_cores = Counter((rank.host, rank.cores[0]) for rank in ranks)
    for rank in ranks:
        first, number, quota = rank.cores
        cores = min(number / on_cores[rank.host, first], (quota or inf) / on_host[rank.host])
        stages = {name: _means(stage) for name, stage in rank.stages.items()}
        yield RankRow(
            rank.rank,
            rank.host,
            rank.device,
            round(cores, 2),
            stages,
            rank.card,
            rank.profiles,
            rank.memory,
            rank.setup,
            rank.startup_cores,
            rank.tracing,
            rank.wall * SECONDS,
        )


def _means(it: StageSnapshot) -> RankStage:
    device, host = (
        {name: total / it.iterations * SECONDS for name, total in sums.items()}
        for sums in (it.device, it.host)
    )
    return RankStage(
        it.iterations,
        it.dropped,
        device,
        host,
        it.steady,
        it.recent,
        it.gpu_busy,
        it.gpu_busy_reason,
        it.drift,
        it.workers,
        it.padding,
        it.warm_up_cores,
    )


def _notes(
    own: RankSnapshot,
    reduced: Reduced | None,
    stages: Mapping[str, StageSummary],
    ranks: Sequence[RankSnapshot],
) -> Iterator[str]:
    for part in dict.fromkeys(part for rank in ranks for part in rank.failures):
        failed = [rank for rank in ranks if part in rank.failures]
        where = rank_list([rank.rank for rank in failed])
        yield f"On {where}, {part} has failed: {failed[0].failures[part]}"
    for hider in dict.fromkeys(filter(None, (rank.hider_of_waits for rank in ranks))):
        yield (
            f"Waits for other ranks inside {hider} cannot be seen. They are not in sync_time, and "
            "which rank is slow cannot always be told."
        )
    if reduced and own.totals != reduced.own:
        yield (
            f"Of the epoch that was under way, the table and the stages have only rank "
            f"{own.rank}'s iterations. The findings use each rank's latest row."
        )
    if dropped := sum(stage.dropped for stage in stages.values()):
        yield f"{dropped:,} iterations could not be measured, and are in no phase's figures."
    if missed := sum(rank.missed_regions for rank in ranks):
        yield (
            f"{missed:,} passes through regions are not in their times: a CUDA graph was being "
            "captured, or too many marks were in flight."
        )
    if not reduced and len(ranks) < own.world_size:
        yield f"The stages have only the iterations of {rank_list([it.rank for it in ranks])}."
