"""Work a second over all ranks."""

from collections.abc import Sequence
from statistics import fmean

from lightning_cudatime.phases import SECONDS_PER_NANOSECOND, WHOLE
from lightning_cudatime.statistics.rank_report import RankReport, StageReport, Work
from lightning_cudatime.statistics.unsteady import Unsteady
from lightning_cudatime.summary import Throughput


def throughput_of(
    stage: str, ranks: Sequence[RankReport], world_size: int, *, steady: bool
) -> Throughput:
    """All the work, over the time of the rank that took longest. Evaluation is not in lockstep."""
    reports = [rank.stages[stage] for rank in ranks if stage in rank.stages]
    parts = [_work_and_seconds(report, steady=steady) for report in reports]
    seconds = max((seconds for _, seconds in parts), default=0)
    if not seconds:
        return Throughput(None, None, None, None)
    # A rank that has not reported yet is taken to work like the others.
    scale = world_size / len(ranks) / seconds
    amounts = Work.total(work for work, _ in parts).amounts
    rates = {quantity: amount * scale for quantity, amount in amounts.items()}

    peaks = [rank.peak_flops or 0 for rank in ranks if stage in rank.stages]
    mfu = rates["flops"] / (fmean(peaks) * world_size) if "flops" in rates and all(peaks) else None
    return Throughput(rates.get("samples"), rates.get("tokens"), rates.get("flops"), mfu)


def _work_and_seconds(report: StageReport, *, steady: bool) -> tuple[Work, float]:
    work, left_out = (report.steady_work, report.unsteady) if steady else (report.work, Unsteady())
    if not report.iterations:
        return work, 0
    measured = report.iterations - left_out.warm_up_iterations
    mean = (report.device[WHOLE] - left_out.sums.get(WHOLE, 0)) / measured
    # A batch may still be on the device, and an iteration that was turned away has none.
    return work, mean * max(work.batches, measured + report.dropped) * SECONDS_PER_NANOSECOND
