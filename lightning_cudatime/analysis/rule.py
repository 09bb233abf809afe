"""What a rule is, and what any finding must cost. Times are in seconds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from lightning_cudatime.analysis.roles import IMPORT
from lightning_cudatime.model.phases import STAGES
from lightning_cudatime.model.schema import Finding, Summary
from lightning_cudatime.model.stacks import STARTUP

if TYPE_CHECKING:
    from lightning_cudatime.analysis.causes import Cause
    from lightning_cudatime.analysis.job import Job
    from lightning_cudatime.analysis.traces.traced import Traced

# Of an iteration. Fetching from memory and Lightning's own loop take up to about this much of a
# short healthy one, and a smaller gain is lost in the difference between two runs.
LEAST_SHARE: Final = 0.07
# An iteration. Even a fetch from memory can cost nearly as much, so less cannot be won.
LEAST_GAIN: Final = 1e-3
# For what every run has some of: start-up, validation, and time that no name can be put to.
LARGE_SHARE: Final = 0.15
# In all, for what is not paid in each iteration. One full garbage collection, or a first step's
# allocations, would otherwise be a large share of any trial run.
LEAST_TOTAL: Final = 0.5
# Of an iteration, and in all, for any wait for other ranks. Cards of one model differ by a few
# percent, rank 0 alone draws the progress bar, and the last gradients are never hidden.
WAIT_SHARE: Final = 0.1
LEAST_WAIT: Final = 2e-3
# In all, and of the run. Building a model and moving it to its device is part of any trial run.
_LEAST_SETUP, _SETUP_SHARE = 1.0, 0.25


class Explanation(NamedTuple):
    """A finding on the iterations, before its cost and its prediction are added."""

    phase: str | None
    text: str  # The evidence, then one change
    evidence: dict[str, Any]
    rank: int | None = None
    outlook: str = "With that cost gone, expect"  # The prediction follows.
    cure: Cause | None = None  # The part of the cause that the change removes, if not all


class Rule:
    """One kind of finding. A subclass in `rules/` is found by itself, and its file names the kind.

    It overrides one or more of `in_run`, `in_iterations`, `explain` and `in_traces`.
    """

    least_share, least_gain = LEAST_SHARE, LEAST_GAIN  # See `least_cost`.

    @property
    def kind(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    def in_run(self, summary: Summary, main_stage: str) -> Iterable[Finding]:
        """Findings on the run as a whole. `run_finding` makes one."""
        return ()

    def in_iterations(self, job: Job) -> Iterable[Finding]:
        """Findings on the steady iterations whose cost the rule works out. See `Job.finding`."""
        return ()

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        """For a cause of this kind that `segments.py` has cut out. The replay gives its cost."""
        raise NotImplementedError

    def in_traces(self, traced: Traced) -> Iterable[Finding]:
        """Findings on kernel traces alone. See `Traced.finding`."""
        return ()

    def lacks(self, finding: Finding, summary: Summary) -> str | None:
        """What a trace would add to this finding of a run."""
        return None

    def add_trace(self, finding: Finding, traced: Traced) -> tuple[str, dict[str, Any]]:
        """What the run's trace does add: sentences with a space before them, and evidence."""
        return "", {}

    def least_cost(self, job: Job, cause: Cause) -> float:
        """What such a cause must cost an iteration to be a finding."""
        return max(self.least_share * job.iter_time, self.least_gain)

    def predict(self, job: Job, cure: Cause, cost: float) -> float | None:
        """The steady `iter_time` once such a cause is gone."""
        return None if job.phase_in_doubt() else job.period([cure])

    def settle(self, own: Finding, findings: list[Finding]) -> list[Finding]:
        """All findings, once they no longer count the time of this rule's own a second time."""
        return findings

    def run_finding(
        self, summary: Summary, stage: str, cost: float, message: str, evidence: dict[str, Any]
    ) -> Finding:
        """`cost` is in seconds of the whole run. Set a rank, phase or prediction with `replace`."""
        share = share_of_run(summary, cost)
        return Finding(self.kind, stage, None, None, cost, share, None, None, message, evidence)


def as_part_of(kind: str, finding: Finding) -> Finding:
    """The finding without a cost, as one of that kind has the same time in its own."""
    return replace(finding, cost=0.0, share=0.0, counted_in=kind)


def loop_time(summary: Summary) -> float:
    """What shares are of: the run without the part of its start-up on which there is no finding."""
    loader_starts = sum(
        cost.sum
        for cost in summary.outside_iterations
        if (cost.kind, cost.during) == ("loader_start", "startup")
    )
    return summary.run["wall"] - summary.run["startup"] + loader_starts + slow_setup(summary)


def slow_setup(summary: Summary) -> float:
    """The start-up without imports and loaders, as far as its stacks were seen, if that is long."""
    if not (profile := summary.ranks and summary.ranks[0].profile(None, STARTUP)):
        return 0.0
    seen = sum(it.wall - it.roles.get(IMPORT, 0.0) for it in profile.phases.values())
    sites = (it for it in profile.sites if it.role != IMPORT)
    seconds = seen - sum(it.seconds for it in sites if it.hook in (*STAGES, "other ranks"))
    is_long = seconds >= max(_LEAST_SETUP, _SETUP_SHARE * summary.run["wall"])
    return min(seconds, summary.run["startup"]) if is_long else 0.0


def share_of_run(summary: Summary, seconds: float) -> float:
    return min(seconds / loop_time(summary), 1.0) if loop_time(summary) > 0 else 0.0


def is_large(summary: Summary, seconds: float) -> bool:
    return seconds >= LEAST_TOTAL and share_of_run(summary, seconds) >= LARGE_SHARE
