"""Says why a run is slow, from its summary alone. docs/findings.md has each finding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis.gpu_explanations import describe
from lightning_cudatime.diagnosis.iteration_findings import IterationFindings
from lightning_cudatime.diagnosis.job import Job
from lightning_cudatime.diagnosis.ranks import Rank
from lightning_cudatime.diagnosis.run_findings import find_in_run, loop_time
from lightning_cudatime.diagnosis.stalls import pool_stalls
from lightning_cudatime.summary import Finding, Summary
from lightning_cudatime.words import counted, duration


class Diagnosis(NamedTuple):
    findings: list[Finding]  # The costliest comes first.
    notes: list[str]


def diagnose(summary: Summary) -> Diagnosis:
    if not summary.stages:
        return Diagnosis([], [])
    main = next(iter(summary.stages))
    rows = [row.stages[main] for row in summary.ranks if main in row.stages]
    has_enough = any(row.iterations >= limits.LEAST_ITERATIONS for row in rows)
    findings = list(find_in_run(summary, main)) if has_enough else []

    judged = _judge_iterations(summary, main)
    if not judged:
        return Diagnosis(_ordered(findings), [_too_few(summary, main)])
    findings += _merged(judged)
    if any(finding.kind == "evaluation_bound" for finding in findings):
        findings += _parts_of_validation(summary)
    if not findings and judged[-1].job.is_complete:
        findings = [judged[-1].clean_bill()]
    return Diagnosis(_ordered(findings), list(_notes(summary, judged[-1].job, findings)))


def _ranks(summary: Summary, stage: str, window: Literal["steady", "recent"]) -> list[Rank]:
    windows = ((row, getattr(row.stages.get(stage), window, None)) for row in summary.ranks)
    on_nccl = summary.clock == "cuda" and "cuda:nccl" in (summary.backend or "")
    return [
        Rank(row, it, waits_in_kernels=on_nccl)
        for row, it in windows
        if it and it.iterations >= limits.LEAST_ITERATIONS
    ]


def _judge_iterations(summary: Summary, stage: str) -> list[IterationFindings]:
    """All of them, and then the recent ones if they are slower, which days of others would hide."""
    if not (steady := _ranks(summary, stage, "steady")):
        return []
    stalls = pool_stalls(steady)  # Too rare to be judged by a short window.
    job = Job(summary, stage, steady, stalls)
    weight = min(job.iter_time * job.slowest.window.iterations / (loop_time(summary) or 1), 1)
    judged = [IterationFindings(job, weight, is_recent=False)]
    if recent := _ranks(summary, stage, "recent"):
        lately = Job(summary, stage, recent, stalls)
        least = max(limits.LEAST_SHARE * job.iter_time, lately.usual.noise())
        if lately.iter_time - job.iter_time > least:
            judged.append(IterationFindings(lately, weight, is_recent=True))
    return judged


def _merged(judged: list[IterationFindings]) -> list[Finding]:
    """A cause that is found in both is told where it weighs more."""
    findings = [finding for each in judged for finding in each.all()]
    heaviest: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        known = heaviest.setdefault(finding.subject, finding)
        if finding.share > known.share:
            heaviest[finding.subject] = replace(finding, cost=max(finding.cost, known.cost))
    return list(heaviest.values())


def _parts_of_validation(summary: Summary) -> list[Finding]:
    parts = _merged(_judge_iterations(summary, "validation"))
    return [replace(it, cost=0.0, share=0.0, counted_in="evaluation_bound") for it in parts]


def _ordered(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.share)


def _too_few(summary: Summary, stage: str) -> str:
    windows = (row.stages[stage].steady for row in summary.ranks if stage in row.stages)
    most = max((window.iterations for window in windows if window), default=0)
    return (
        f"Too few iterations for a diagnosis: {most} are steady, and it takes "
        f"{limits.LEAST_ITERATIONS}. The warm-up and each epoch's first do not count."
    )


def _notes(summary: Summary, job: Job, findings: list[Finding]) -> Iterator[str]:
    if job.throttles and not any(finding.kind == "throttled" for finding in findings):
        rank, throttle = max(job.throttles.items(), key=lambda item: item[1].loss)
        yield f"The card of rank {rank.row.rank} {describe(throttle)} For now that costs little."
    if missing := summary.world_size - len(job.ranks):
        yield f"The findings lack {counted(missing, 'rank')}, so why ranks wait cannot be told."
    elif not job.is_complete:
        yield "The ranks' figures are of different times, so why they wait cannot be told."
    if recent := _ranks(summary, job.stage, "recent"):
        seconds = max(rank.total for rank in recent)
        if seconds < (1 - limits.LARGE_SHARE) * job.slowest.total:
            yield (
                f"The latest iterations are faster, at {duration(seconds)}. The findings are of "
                "the whole run, and may no longer hold."
            )
