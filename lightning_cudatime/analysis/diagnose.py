"""Says why a run is slow: it asks each rule, and shares the time out so that none counts twice."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules
from typing import Literal

from lightning_cudatime.analysis import rules
from lightning_cudatime.analysis.causes import Cause
from lightning_cudatime.analysis.job import Job
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import LARGE_SHARE, LEAST_SHARE, Rule, as_part_of
from lightning_cudatime.analysis.rules import (
    compute_bound,
    contention,
    hang,
    imbalance,
    launch_bound,
    padding,
    slow_setting,
)
from lightning_cudatime.analysis.savings import with_saving
from lightning_cudatime.analysis.traces.verdict import notes_on_tracing, with_trace
from lightning_cudatime.model.schema import Finding, Summary
from lightning_cudatime.words import counted, duration

# Fewer steady iterations cannot tell a habit from an accident.
LEAST_ITERATIONS = 8
# Two causes are two cures for the same time if mending one takes this part of it off the other.
_SAME_TIME_PART = 0.5
_TIE_DIGITS = 6  # Gains that agree to a microsecond are the same.

for _module in iter_modules(rules.__path__):
    import_module(f"{rules.__name__}.{_module.name}")
RULES = {
    rule.kind: rule
    for rule in sorted((it() for it in Rule.__subclasses__()), key=lambda it: it.kind)
}


def diagnose(summary: Summary) -> tuple[list[Finding], list[str]]:
    """The findings, of which the costliest comes first, and notes on them."""
    findings, notes = _of_iterations(summary) if summary.stages else ([], [])
    findings = [with_saving(it, summary) for it in hang.add_hangs(findings, summary)]
    return sorted(findings, key=lambda it: (it.kind != "hang", not is_urgent(it), -it.share)), notes


def _of_iterations(summary: Summary) -> tuple[list[Finding], list[str]]:
    main = next(iter(summary.stages))
    rows = [row.stages[main] for row in summary.ranks if main in row.stages]
    findings: list[Finding] = []
    if any(row.iterations >= LEAST_ITERATIONS for row in rows):
        findings += (it for rule in RULES.values() for it in rule.in_run(summary, main))

    jobs = _jobs(summary, main)
    findings += _in_iterations(jobs)
    if jobs and any(finding.kind == "evaluation_bound" for finding in findings):
        parts = _in_iterations(_jobs(summary, "validation"))
        findings += (as_part_of("evaluation_bound", part) for part in parts)
    for own in findings:
        if own in findings:  # An earlier one may have dropped or changed it.
            findings = RULES[own.kind].settle(own, findings)

    if jobs:
        if not findings and jobs[-1].is_complete:
            findings = [compute_bound.finding(jobs[-1])]
        notes = list(_notes(jobs[-1], findings))
    else:
        most = max((row.steady.iterations for row in rows if row.steady), default=0)
        notes = [
            f"Too few iterations for a diagnosis: {most} {'is' if most == 1 else 'are'} steady, "
            f"and it takes {LEAST_ITERATIONS}. The warm-up and each epoch's first do not count."
        ]
    findings = [with_trace(finding, RULES[finding.kind], summary) for finding in findings]
    return findings, [*notes, *notes_on_tracing(summary)]


def is_urgent(finding: Finding) -> bool:
    """It will end the run, or spoils the other figures. So it comes first, whatever it has cost."""
    is_distorting = finding.evidence.get("name") in slow_setting.DISTORTING
    return finding.kind == "memory_growth" or (finding.kind == "slow_setting" and is_distorting)


def _ranks(summary: Summary, stage: str, window: Literal["steady", "recent"]) -> list[Rank]:
    windows = ((row, getattr(row.stages.get(stage), window, None)) for row in summary.ranks)
    on_nccl = summary.clock == "cuda" and "cuda:nccl" in (summary.backend or "")
    return [
        Rank(row, it, waits_in_kernels=on_nccl)
        for row, it in windows
        if it and it.iterations >= LEAST_ITERATIONS
    ]


def _jobs(summary: Summary, stage: str) -> list[Job]:
    """All steady iterations, and the recent ones if they are slower, which the rest would hide."""
    if not (steady := _ranks(summary, stage, "steady")):
        return []
    whole = Job(summary, stage, steady)
    if ranks := _ranks(summary, stage, "recent"):
        recent = Job(summary, stage, ranks, whole)
        least = max(LEAST_SHARE * whole.iter_time, recent.usual.noise())
        if recent.iter_time - whole.iter_time > least:
            return [whole, recent]
    return [whole]


def _in_iterations(jobs: list[Job]) -> list[Finding]:
    """A cause that is found in both jobs is told where it weighs more."""
    heaviest: dict[tuple[object, ...], Finding] = {}
    for job in jobs:
        own = (finding for rule in RULES.values() for finding in rule.in_iterations(job))
        for finding in [*own, *_replayed(job)]:
            known = heaviest.setdefault(finding.subject, finding)
            if finding.share > known.share:
                heaviest[finding.subject] = replace(finding, cost=max(finding.cost, known.cost))
    return list(heaviest.values())


def _replayed(job: Job) -> Iterator[Finding]:
    """Mends the costliest cause, then the next. Each costs what it wins after those before it."""

    def matters(cause: Cause, cost: float) -> bool:
        return cost >= RULES[cause.kind].least_cost(job, cause)

    fixed, found = set(job.straggling), []
    # What costs nothing until something else is mended is hidden, and no finding.
    alone = {cause: job.worth(cause, fixed) for cause in job.causes()}
    while True:
        costs = {cause: min(most, job.worth(cause, fixed)) for cause, most in alone.items()}
        costs = {cause: cost for cause, cost in costs.items() if matters(cause, cost)}
        if not costs:
            break
        best = max(costs, key=lambda cause: round(costs[cause], _TIE_DIGITS))
        yield (finding := _of_cause(job, best, costs[best], fixed))
        found.append((finding.kind, costs[best]))
        del alone[best]

        for other in [cause for cause in costs if cause != best]:
            on_top = job.worth(other, {*fixed, best})
            is_the_same_time = costs[other] - on_top >= _SAME_TIME_PART * costs[best]
            if is_the_same_time and not matters(other, on_top):
                yield as_part_of(finding.kind, _of_cause(job, other, costs[other], fixed))
                del alone[other]
        fixed.add(best)
    yield from launch_bound.in_what_is_left(job, fixed, found)


def _of_cause(job: Job, cause: Cause, cost: float, fixed: set[Cause]) -> Finding:
    rule = RULES["imbalance" if imbalance.is_behind(job, cause, cost) else cause.kind]
    explanation = rule.explain(job, cause, cost, job.period({*fixed, cause}))
    predicted = rule.predict(job, explanation.cure or cause, cost)
    return job.finding(rule.kind, explanation, cost, predicted)


def _notes(job: Job, findings: list[Finding]) -> Iterator[str]:
    has_a_cause = any(finding.kind != "compute_bound" for finding in findings)
    if has_a_cause and (phase := job.phase_in_doubt()):
        yield compute_bound.doubt_about(phase)
    if hint := padding.hint(job):
        yield hint
    neighbours = contention.by_neighbours(job.typical.row, job.typical.core_use)
    if neighbours and not any(neighbours in finding.message for finding in findings):
        yield neighbours
    if missing := job.summary.world_size - len(job.ranks):
        yield f"The findings lack {counted(missing, 'rank')}, so why ranks wait cannot be told."
    elif not job.is_complete:
        yield "The ranks' figures are of different times, so why they wait cannot be told."
    if recent := _ranks(job.summary, job.stage, "recent"):
        seconds = max(rank.total for rank in recent)
        if seconds < (1 - LARGE_SHARE) * job.slowest.total:
            yield (
                f"The latest iterations are faster, at {duration(seconds)}. The findings are of "
                "the whole run, and may no longer hold."
            )
