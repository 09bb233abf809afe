"""Asks each rule what traces show: by themselves, or beside a run's own findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lightning_cudatime.analysis.rule import LEAST_GAIN, LEAST_SHARE, Rule, as_part_of
from lightning_cudatime.analysis.rules import compute_bound
from lightning_cudatime.analysis.traces.traced import Traced
from lightning_cudatime.model.phases import ITERATION
from lightning_cudatime.model.schema import Finding, RankRow, Summary
from lightning_cudatime.model.traces import Trace
from lightning_cudatime.words import duration, rank_list

_LEAST_ITERATIONS = 20  # On each side of a trace, to say that it has left the job slower
_OWN_PART = 0.5  # A cause is a straggler's own if its peers lack this part of it.


def diagnose_traces(traces: Sequence[Trace], rules: Iterable[Rule]) -> list[Finding]:
    """The costliest comes first. The traces are of one job."""
    if any(it.has_missed_the_card for it in traces):
        return []  # The host's times alone would blame whatever waits for the GPU.
    traced, findings = Traced(traces), []
    for rule in rules:
        for finding in rule.in_traces(traced):
            if traced.has_straggler and _is_the_stragglers(finding, rule, traced):
                finding = as_part_of("straggler", replace(finding, rank=traced.trace.rank))
            findings.append(finding)
    return sorted(findings, key=lambda it: -it.share) or [compute_bound.of_traces(traced)]


def _is_the_stragglers(finding: Finding, rule: Rule, traced: Traced) -> bool:
    peers = (it.share for it in rule.in_traces(Traced(traced.others[:1])))
    return finding.rank is None and max(peers, default=0) < _OWN_PART * finding.share


def with_trace(finding: Finding, rule: Rule, summary: Summary) -> Finding:
    """Adds what the run's trace shows of it, or else how to get one if that would settle it."""
    orders = (row.tracing.order for row in summary.ranks if row.tracing)
    if (traced := Traced.of_run(summary)) and next(orders).stage == finding.stage:
        text, evidence = rule.add_trace(finding, traced)
    elif finding.stage == next(iter(summary.stages)) and (lack := rule.lacks(finding, summary)):
        text = (
            f" A trace would show {lack}: run `lightning-cudatime profile RUN` while the job runs."
        )
        evidence = {"needs_trace": True}
    else:
        return finding
    return replace(finding, message=finding.message + text, evidence=finding.evidence | evidence)


def notes_on_tracing(summary: Summary) -> Iterator[str]:
    rows = {row.rank: row.tracing for row in summary.ranks if row.tracing}
    for problem in dict.fromkeys(filter(None, (it.problem for it in rows.values()))):
        where = rank_list([rank for rank, it in rows.items() if it.problem == problem])
        yield f"The trace of {where}: {problem}"
    if slowed := next(filter(None, (_slowed(row, summary) for row in summary.ranks)), None):
        cure = " CUPTI can do that unless it is torn down, which TEARDOWN_CUPTI=1 asks for."
        yield (
            f"The job has been slower since it was traced: {duration(slowed[1])} an iteration, "
            f"after {duration(slowed[0])} before.{cure * (summary.clock == 'cuda')}"
        )


def _slowed(row: RankRow, summary: Summary) -> tuple[float, float] | None:
    """The usual iteration before the first trace and after it."""
    if not (row.tracing and row.tracing.trace and row.tracing.before):
        return None
    stage, (count, before) = row.stages.get(row.tracing.order.stage), row.tracing.before
    if not (window := stage and stage.steady):
        return None
    total = window.usual_iterations or 0
    if min(count, total - count) < _LEAST_ITERATIONS:
        return None
    usual = sum(times.device for times in window.legs.values())
    after = (total * usual - count * before) / (total - count)
    noise = summary.stages[row.tracing.order.stage].phases[ITERATION].steady_noise or 0.0
    least = max(LEAST_SHARE * before, LEAST_GAIN, 2 * noise)
    return (before, after) if after - before >= least else None
