"""Findings on a stage's iterations: which causes matter, and how their time is shared out."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import (
    causes,
    clean_bill,
    explanations,
    gpu_explanations,
    legs,
    rank_explanations,
)
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.diagnosis.explanations import Explanation
from lightning_cudatime.diagnosis.job import MOST_REPLAYED, Job
from lightning_cudatime.diagnosis.leads import builds_no_lead
from lightning_cudatime.summary import Finding, FindingKind
from lightning_cudatime.words import duration

_TIE_DIGITS = 6  # Gains that agree to a microsecond are the same.


class IterationFindings:
    """Each finding costs what it would win after those before it, so no time counts twice."""

    def __init__(self, job: Job, weight: float, *, is_recent: bool) -> None:
        """`weight` is the share of the run that these iterations take."""
        self.job = job
        self._weight = weight
        self._is_recent = is_recent

    def all(self) -> list[Finding]:
        job = self.job
        fixed = {Cause("straggler", it.rank.row.rank) for it in job.stragglers}
        return [*self._stalls(), *self._stragglers(fixed), *self._shared(fixed)]

    def clean_bill(self) -> Finding:
        return self._finding(
            clean_bill.compute_bound(self.job, has_slowed=self._is_recent), 0.0, None
        )

    def _stalls(self) -> Iterator[Finding]:
        job = self.job
        unnamed = sum(it.seconds for it in job.stalls.values() if not it.worst.name)
        for culprit, stalls in job.stalls.items():
            if (
                stalls.seconds >= limits.LEAST_SHARE * job.iter_time
                and stalls.seconds * stalls.iterations >= limits.LEAST_TOTAL
                and (stalls.worst.name or unnamed >= limits.LARGE_SHARE * job.iter_time)
            ):
                predicted = job.period([Cause("stall", culprit)])
                explanation = explanations.stall(stalls)
                yield self._finding(explanation, stalls.seconds, predicted, stalls.iterations)

    def _stragglers(self, all_of_them: Collection[Cause]) -> Iterator[Finding]:
        """The others wait for the slowest alone, so it bears the whole cost."""
        job = self.job
        together = job.period(all_of_them)
        for place, straggler in enumerate(job.stragglers[:MOST_REPLAYED]):
            predicted = job.period([Cause("straggler", straggler.rank.row.rank)])
            yield self._finding(
                rank_explanations.straggler(job, straggler),
                0.0 if place else job.iter_time - together,
                predicted,
                counted_in="straggler" if place else None,
                jointly=("with every slow rank mended", together),
            )
            throttle = rank_explanations.throttle_behind(job, straggler)
            if throttle and throttle.has_peers and not place:
                explanation = gpu_explanations.throttled(job, straggler.rank)
                yield self._finding(explanation, 0.0, predicted, counted_in="straggler")

    def _shared(self, stragglers: set[Cause]) -> Iterator[Finding]:
        job, fixed = self.job, set(stragglers)
        # What costs nothing until something else is mended is hidden, and no finding.
        alone = {cause: job.worth(cause, stragglers) for cause in job.causes()}
        found: list[tuple[FindingKind, float]] = []
        while True:
            costs = {cause: min(most, job.worth(cause, fixed)) for cause, most in alone.items()}
            costs = {cause: cost for cause, cost in costs.items() if self._matters(cause, cost)}
            if not costs:
                break
            best = max(costs, key=lambda cause: round(costs[cause], _TIE_DIGITS))
            finding = self._of_cause(best, costs[best], fixed)
            yield finding
            found.append((finding.kind, costs[best]))
            del alone[best]

            for other in [cause for cause in costs if cause != best]:
                on_top = job.worth(other, {*fixed, best})
                is_same_time = costs[other] - on_top >= limits.MAJORITY * costs[best]
                if is_same_time and not self._matters(other, on_top):
                    yield self._of_cause(other, costs[other], fixed, counted_in=finding.kind)
                    del alone[other]
            fixed.add(best)
        yield from self._launches(stragglers, fixed, found)

    def _matters(self, cause: Cause, cost: float) -> bool:
        share, least = limits.LEAST_SHARE, limits.LEAST_GAIN
        if cause == causes.LOOP:
            share, least = limits.LARGE_SHARE, limits.LEAST_UNNAMED_GAIN
        elif cause.kind in ("imbalance", "communication_bound"):
            share, least = limits.WAIT_SHARE, limits.LEAST_WAIT
        elif cause == causes.LAUNCHES:
            least = 0.0
        elif cause == causes.INPUT and self.job.workers_keep_up():
            least = limits.LEAST_HANDOVER_GAIN
        return cost >= max(share * self.job.iter_time, least)

    def _of_cause(
        self, cause: Cause, cost: float, fixed: set[Cause], counted_in: FindingKind | None = None
    ) -> Finding:
        job = self.job
        after = job.period({*fixed, cause})
        if turns := job.turns_behind(cause, cost):
            explanation = rank_explanations.imbalance(turns)
        elif cause == causes.CROWDING:
            explanation = rank_explanations.crowding(job.slowest, cost)
        elif cause == causes.COMMUNICATION:
            explanation = rank_explanations.communication(job, cost)
        elif cause == causes.SYNCS:
            explanation = gpu_explanations.host_sync(job)
        elif cause == causes.THROTTLING:
            explanation = gpu_explanations.throttled(job, job.typical)
        elif cause.kind == "launch_bound":
            explanation = gpu_explanations.small_kernels(job, cause)
        else:
            explanation = explanations.explain(job, cause, after)
        # Pinning leaves a part of the copy.
        cure = (
            causes.PINNING if cause == causes.TRANSFER and job.overlap.of(causes.PINNING) else cause
        )
        after = job.period({*fixed, cure})
        jointly = ("with the other findings mended too", after)
        if (
            job.period(fixed) - job.period({*fixed, cause})
            < cost - limits.LEAST_SHARE * job.iter_time
        ):
            jointly = self._host_limit(cause, fixed) or jointly
        predicted = job.period([cure]) if self._is_predictable() else None
        if cause == causes.THROTTLING:  # A floor, since a host that waits for the card gains too
            predicted = min(job.period([cure]), job.iter_time - cost)
        return self._finding(
            explanation,
            0.0 if counted_in else cost,
            predicted,
            counted_in=counted_in,
            jointly=jointly,
        )

    def _is_predictable(self) -> bool:
        return self.job.summary.clock == "host" or self.job.overlap.is_predictable()

    def _host_limit(self, mended: Cause, fixed: set[Cause]) -> tuple[str, float] | None:
        """The host's longest work that a finding could remove, and the time without all such."""
        job = self.job
        removable = [*job.causes(), *[causes.LAUNCHES] * job.idles_in_step()]
        others = job.overlap.of(*(cause for cause in removable if cause != mended))
        if not others:
            return None
        limit = explanations.name_of(max(others, key=lambda stretch: stretch.host))
        return f"once {limit} is quicker too", job.period({*fixed, *removable})

    def _launches(
        self, stragglers: set[Cause], fixed: set[Cause], found: list[tuple[FindingKind, float]]
    ) -> Iterator[Finding]:
        """The idle time in the step that is left after the causes that have a simpler cure."""
        job, gpu = self.job, self.job.overlap.evidence.gpu
        if not (gpu and job.idles_in_step()):
            seconds = self._unmeasured_launches()
            if seconds and seconds >= limits.LARGE_SHARE * job.iter_time:
                explanation = gpu_explanations.unmeasured_launch_bound(job, seconds)
                yield self._finding(explanation, 0.0, None)
            return
        together = job.period(stragglers) - job.period({*fixed, causes.LAUNCHES})
        cost, counted_in = together - sum(cost for _, cost in found), None
        if not self._matters(causes.LAUNCHES, cost):
            if not found or any(kind == "launch_bound" for kind, _ in found):
                return
            cost, counted_in = 0.0, found[0][0]
        finding = self._finding(
            gpu_explanations.launch_bound(job), cost, None, counted_in=counted_in
        )
        outlook = f"The kernels' own {duration(gpu.work)} is the floor for an iteration"
        if (alone := job.period([causes.LAUNCHES])) - gpu.work >= limits.LEAST_SHARE * alone:
            outlook += f", and {duration(alone)} while its other costs remain"
        yield replace(
            finding, predicted_iter_time=gpu.work, message=f"{finding.message} {outlook}."
        )

    def _unmeasured_launches(self) -> float:
        """How long the host sets the pace in passes of which no reading tells the idle time."""
        job, backward = self.job, self.job.overlap.window.legs.get(legs.BACKWARD)
        if not job.overlap.evidence.gpu:
            return job.overlap.launch_time() if job.summary.clock == "cuda" else 0.0
        is_masked = backward and job.typical.waits_in_kernels and builds_no_lead(backward)
        return backward.exposed if backward and is_masked else 0.0

    def _finding(
        self,
        explanation: Explanation,
        seconds: float,
        predicted: float | None,
        iterations: int | None = None,
        *,
        counted_in: FindingKind | None = None,
        jointly: tuple[str, float] | None = None,
    ) -> Finding:
        """`seconds` is its cost in one iteration."""
        job = self.job
        sentences = [explanation.text]
        evidence = {"iter_time": job.iter_time, **explanation.evidence}
        if self._is_recent and iterations is None:
            evidence["recent_iterations"] = job.slowest.window.iterations
            sentences.insert(0, f"The run has slowed to {duration(job.iter_time)} an iteration.")
        if predicted is not None:
            sentences.append(f"{explanation.outlook} {self._outlook(predicted, jointly)}")
        return Finding(
            kind=explanation.kind,
            stage=job.stage,
            rank=explanation.rank,
            phase=explanation.phase,
            cost=seconds * (iterations or job.slowest.window.iterations),
            share=seconds / job.iter_time * self._weight if seconds else 0.0,
            counted_in=counted_in,
            predicted_iter_time=predicted,
            message=" ".join(sentences),
            evidence=evidence,
        )

    def _outlook(self, predicted: float, jointly: tuple[str, float] | None) -> str:
        outlook = f"{duration(predicted)} an iteration in place of {duration(self.job.iter_time)}"
        if jointly and predicted - jointly[1] >= limits.LEAST_SHARE * predicted:
            outlook += f", and {duration(jointly[1])} {jointly[0]}"
        return f"{outlook}."
