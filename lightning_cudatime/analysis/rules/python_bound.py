"""A function in the step does work that is not the model's, or does it in many tiny operations.

It is for the host's clock. On a GPU such work costs only what the card idles for: `launch_bound`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import inf
from typing import TYPE_CHECKING

from lightning_cudatime.analysis import roles
from lightning_cudatime.analysis.causes import Cause, Claim
from lightning_cudatime.analysis.places import Place, at, undistorted
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import LARGE_SHARE, Explanation, Rule
from lightning_cudatime.model.phases import BACKWARD, COMPUTE, FORWARD, logged_name
from lightning_cudatime.model.schema import Profile, Site
from lightning_cudatime.model.stacks import USUAL
from lightning_cudatime.words import duration

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

_SIDE_WORK, _LOOP = Cause("python_bound", "side work"), Cause("python_bound", "small operations")
_OF_SIDE_WORK = (roles.FOREIGN, roles.UNCLEAR)

# Backward takes from about as long as its forward to three times as long. So the user's own lines
# are no part of the model only if forward outlasts the first, and no more of them than the second.
_USUAL_FORWARD, _LEAST_FORWARD = 0.8, 0.33
_BACKWARD_PER_FORWARD = 1.5  # Of layers on a CPU
# A function with so many operations an iteration, each shorter than this, is a loop over tensors.
_LEAST_OPERATIONS, _SMALL_OPERATION = 400, 30e-6
_OPERATIONS_PER_TENSOR = 20  # One pass through a transformer has five for each of its parameters.
_RECURRENT = ("RNN.forward", "GRU.forward", "LSTM.forward")


def claim(job: Job, rank: Rank, left: Mapping[str, float]) -> Iterator[Claim]:
    if job.on_gpu or not (profile := rank.row.profile(job.stage, USUAL)):
        return
    if (loops := _loops(profile, rank)) and FORWARD in left and BACKWARD in left:
        seconds = undistorted(sum(it.seconds for it in loops), profile, FORWARD, left[FORWARD])
        in_all = sum(it.operations for it in profile.sites if it.phase == FORWARD)
        most = max(left[BACKWARD] - _BACKWARD_PER_FORWARD * (left[FORWARD] - seconds), 0.0)
        yield FORWARD, _LOOP, seconds
        yield BACKWARD, _LOOP, most * sum(it.operations for it in loops) / in_all
        return

    for phase in (FORWARD, BACKWARD, COMPUTE):
        if phase in left and phase in profile.phases:
            foreign = _seconds(profile, phase, (roles.FOREIGN,))
            both = _seconds(profile, phase, _OF_SIDE_WORK)
            sure, most = (undistorted(it, profile, phase, left[phase]) for it in (foreign, both))
            backward = left.get(BACKWARD)
            if phase == FORWARD and backward:
                unmatched = left[FORWARD] - _USUAL_FORWARD * backward
                if unmatched >= LARGE_SHARE * rank.total or sure >= most / 2:
                    sure = max(sure, min(most, left[FORWARD] - _LEAST_FORWARD * backward))
            elif sure >= most / 2:
                sure = most
            yield phase, _SIDE_WORK, sure


def _loops(profile: Profile, rank: Rank) -> list[Site]:
    """Among layers, only those that are called again and again, and do not loop by themselves."""
    parameters = rank.row.setup.parameters
    least_of_layers = _OPERATIONS_PER_TENSOR * parameters.tensors if parameters else inf

    def is_a_loop(site: Site) -> bool:
        if site.operations < max(_LEAST_OPERATIONS, site.seconds / _SMALL_OPERATION):
            return False
        repeats_layers = site.operations >= least_of_layers and site.callee not in _RECURRENT
        return site.role == roles.UNCLEAR or (site.role == roles.MODEL and repeats_layers)

    return [
        site
        for site in profile.sites
        if site.phase == FORWARD and site.is_users and is_a_loop(site)
    ]


def _seconds(profile: Profile, phase: str, wanted: tuple[str, ...]) -> float:
    """Without hooks and collections, which have findings of their own."""
    in_all = sum(profile.phases[phase].roles.get(role, 0.0) for role in wanted)
    sites = (it for it in profile.sites if it.phase == phase and it.role in wanted)
    return max(in_all - sum(it.seconds for it in sites if it.hook), 0.0)


class PythonBound(Rule):
    least_share = LARGE_SHARE

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        segments = job.replay.of(cause)
        seconds, main = sum(it.device for it in segments), max(segments, key=lambda it: it.device)
        profile = job.typical.row.profile(job.stage, USUAL)
        assert profile
        if cause == _LOOP:
            sites = _loops(profile, job.typical)
            place = Place(sites, sum(it.seconds for it in sites))
            text = (
                f"{at(sites[0].line)} runs about {sites[0].operations:,.0f} small operations "
                f"an iteration. With their backward they take {duration(seconds)}, most of which "
                "is the cost of a call. Replace the loop with operations on whole tensors."
            )
            evidence = {"name": cause.subject, "time": seconds, "operations": sites[0].operations}
            return Explanation(
                FORWARD, text, evidence | place.evidence(), outlook="Then expect at best"
            )

        phases = {it.phase for it in segments}
        sites = [
            it
            for it in profile.sites
            if it.phase in phases and it.role in _OF_SIDE_WORK and not it.hook
        ]
        place = Place(sites, sum(_seconds(profile, it, _OF_SIDE_WORK) for it in phases))
        text = (
            f"The step spends {duration(seconds)} an iteration on work outside torch's layers "
            f"that backward has no part in.{place.sentence('that')} Do it once or less often, "
            "make it cheaper, or move it to the loader's workers."
        )
        evidence = {"name": cause.subject, "time": seconds} | place.evidence()
        return Explanation(logged_name(main.phase), text, evidence)
