"""A switch for debugging is still on, or torch has more threads than the job has cores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from lightning_cudatime.analysis import advice, roles
from lightning_cudatime.analysis.causes import Cause, Claim
from lightning_cudatime.analysis.places import undistorted
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import Explanation, Rule
from lightning_cudatime.model.phases import BACKWARD, COMPUTE, FORWARD
from lightning_cudatime.model.schema import Finding
from lightning_cudatime.model.stacks import USUAL

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

_ANOMALY, _THREADS = "detect_anomaly", "threads"
_SWITCHES = {
    _ANOMALY: "Anomaly detection is on. It keeps a Python traceback for each operation, and checks "
    "each gradient for NaN.",
    "CUDA_LAUNCH_BLOCKING": "CUDA_LAUNCH_BLOCKING is set, so the host waits for each kernel and "
    "never gets ahead of the GPU. Unset it.",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "PYTORCH_NO_CUDA_MEMORY_CACHING is set, so each tensor is "
    "allocated and freed by the driver, which waits for the GPU. Unset it.",
    "TORCH_DISTRIBUTED_DEBUG": "TORCH_DISTRIBUTED_DEBUG is DETAIL, so the ranks check each "
    "collective with another. Unset it.",
    "tracemalloc": "tracemalloc is tracing, which slows each of Python's allocations. Drop the "
    "call of tracemalloc.start(), or unset PYTHONTRACEMALLOC.",
    "float64": "Most of the model's parameters are float64, which takes a CPU about twice as long "
    "as float32, and most GPUs far longer. Use float32, unless you need the precision.",
    "profiler": "A profiler is on, which slows each call or operation, and no stacks are sampled "
    "beside it. Take it out once you have its results.",
}
# With one of these, the step's times say little of the job. So it is told before all else.
DISTORTING = (_ANOMALY, "CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING")
# Spare threads do harm only if they run. Then the loop waits for a core for this share of the time.
_LEAST_CORE_WAIT = 0.08


def distorts_the_step(job: Job, rank: Rank) -> bool:
    return any(it in DISTORTING for it in rank.row.setup.switches) or _has_spare_threads(job, rank)


def _has_spare_threads(job: Job, rank: Rank) -> bool:
    threads, wait = rank.row.setup.threads or 0, rank.window.core_wait
    has_effect = not job.on_gpu if wait is None else wait >= _LEAST_CORE_WAIT
    return threads > max(rank.row.cores, 1) and has_effect and rank.window.core_use is not None


def claim(job: Job, rank: Rank, left: Mapping[str, float]) -> Iterator[Claim]:
    if job.on_gpu:
        return
    profile = rank.row.profile(job.stage, USUAL)
    if _ANOMALY in rank.row.setup.switches and profile and (load := profile.phases.get(FORWARD)):
        # Backward's checks are native code. They take about the same share as forward's tracebacks.
        sampled, forward = load.roles.get(roles.ANOMALY, 0.0), left.get(FORWARD, 0.0)
        share = undistorted(sampled, profile, FORWARD, forward) / (forward or 1)
        for phase in (FORWARD, BACKWARD):
            yield phase, Cause("slow_setting", _ANOMALY), share * left.get(phase, 0.0)
    if _has_spare_threads(job, rank):
        for phase, seconds in left.items():
            yield phase, Cause("slow_setting", _THREADS), seconds * (rank.window.core_wait or 0)


class SlowSetting(Rule):
    least_share = least_gain = 0.0

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        return _explain(job, job.typical, str(cause.subject))

    def in_iterations(self, job: Job) -> Iterator[Finding]:
        """Those whose cost is not known."""
        told = {it.subject for it in job.causes() if it.kind == self.kind}
        for rank in job.ranks:
            for name in [*rank.row.setup.switches, *[_THREADS] * _has_spare_threads(job, rank)]:
                if name not in told and name in (*_SWITCHES, _THREADS):
                    told.add(name)
                    yield job.finding(self.kind, _explain(job, rank, name), 0.0)


def _explain(job: Job, rank: Rank, name: str) -> Explanation:
    if name == _THREADS:
        threads, cores = rank.row.setup.threads, rank.row.cores
        text = (
            f"torch runs {threads} threads on the {cores:g} core{'s' * (cores != 1)} that the job "
            f"has for each device, so they wait for one another. Call torch.set_num_threads"
            f"({max(int(cores), 1)}), or set OMP_NUM_THREADS to that."
        )
        evidence = {"name": name, "threads": threads, "cores": cores}
        return Explanation(COMPUTE, text, evidence, outlook="Then expect at most")
    text = _SWITCHES[name]
    if name == _ANOMALY:
        where = advice.by_framework(
            job.summary, trainer="Trainer(detect_anomaly=True) or ", loop=""
        )
        text += f" Take out {where}torch.autograd.set_detect_anomaly(True)."
    return Explanation(None, text, {"name": name}, outlook="Then expect about")
