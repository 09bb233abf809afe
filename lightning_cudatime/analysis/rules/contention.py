"""The loop could run, but other processes or the job's own workers have the cores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from lightning_cudatime.analysis.causes import Cause, Claim
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import LARGE_SHARE, Explanation, Rule
from lightning_cudatime.model.phases import COMPUTE
from lightning_cudatime.model.schema import CoreUse, RankRow
from lightning_cudatime.words import counted

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

_CAUSE = Cause("contention")
# Of the time. A loop beside its workers and the system's own threads waits for up to half as much.
_LEAST_WAIT = 0.2
# The cores have gone to other processes if the job has kept less than this part of them busy.
_OWN_PART = 0.7

FOR_NEIGHBOURS = "Stop those, or ask for cores of the job's own."


def by_neighbours(row: RankRow, cores: CoreUse | None) -> str | None:
    """A sentence, if other processes have kept the loop from its cores."""
    if not cores or cores.wait < _LEAST_WAIT or cores.use >= _OWN_PART * row.cores:
        return None
    return (
        f"For {cores.wait:.0%} of the time the loop waited for a free core, while the job kept "
        f"{cores.use:.1f} of its {row.cores:g} busy. So other processes on {row.host} are "
        "contending for them."
    )


def claim(job: Job, rank: Rank, left: Mapping[str, float]) -> Iterator[Claim]:
    """Ranks that keep one another from the cores are an imbalance."""
    if job.on_gpu or not (cores := rank.core_use):
        return
    threads = rank.row.setup.threads or 1
    is_crowded = threads > 1 and threads + job.input.workers > rank.row.cores
    if by_neighbours(rank.row, cores) or (cores.wait >= _LEAST_WAIT and is_crowded):
        yield from ((phase, _CAUSE, seconds * cores.wait) for phase, seconds in left.items())


class Contention(Rule):
    least_share = LARGE_SHARE

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        row, window, workers = job.typical.row, job.typical.window, job.input.workers
        if text := by_neighbours(row, job.typical.core_use):
            text += f" {FOR_NEIGHBOURS}"
        else:
            text = (
                f"For {window.core_wait:.0%} of the time the loop waited for a free core. Its "
                f"{row.setup.threads} threads and {counted(workers, 'worker')} are contending for "
                f"{row.cores:g} cores. Call torch.set_num_threads"
                f"({max(int(row.cores) - workers, 1)}), or use fewer workers."
            )
        evidence = {"core_wait": window.core_wait, "core_use": window.core_use, "cores": row.cores}
        # An operation on several threads waits for the last of them, which is not seen.
        return Explanation(COMPUTE, text, evidence, outlook="Then expect at most")
