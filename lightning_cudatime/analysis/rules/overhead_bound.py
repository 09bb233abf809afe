"""A callback, a hook or a logger keeps the device waiting, or gives it work, in each iteration."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_cudatime.analysis import advice, causes
from lightning_cudatime.analysis.causes import Cause, Segment
from lightning_cudatime.analysis.leads import LEAST_LEAD, lead_before
from lightning_cudatime.analysis.places import NOWHERE
from lightning_cudatime.analysis.rule import LARGE_SHARE, Explanation, Rule
from lightning_cudatime.model.phases import logged_name
from lightning_cudatime.words import duration, listed

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

# An iteration. Lightning's loop with a progress bar and a logger needs up to this much.
_LEAST_UNNAMED_GAIN = 2e-3
# Of an iteration, and in all. One hook that takes this much of a very short iteration is named too.
_LARGE_PART, _LEAST_LARGE_GAIN = 0.25, 5e-4
_MOST_NAMES = 4


class OverheadBound(Rule):
    def least_cost(self, job: Job, cause: Cause) -> float:
        if cause == causes.LOOP:
            return max(LARGE_SHARE * job.iter_time, _LEAST_UNNAMED_GAIN)
        return min(
            super().least_cost(job, cause), max(_LARGE_PART * job.iter_time, _LEAST_LARGE_GAIN)
        )

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        segments = sorted(job.replay.of(cause), key=lambda it: -(it.host + it.device))
        main, phase = segments[0], logged_name(segments[0].phase)
        host, device = sum(it.host for it in segments), sum(it.device for it in segments)
        name, cure = _name_and_cure(job, cause, segments)
        hook = main.hook.name if main.hook and cause != causes.LOOP else None
        place = job.place({segment.phase for segment in segments}, hook)
        if main.hook and main.hook.kind == "garbage_collection":
            place = NOWHERE  # Unless it was asked for, it strikes anywhere.
        if job.on_gpu and device > host:
            text = f"{duration(device)} of GPU work an iteration is queued in {phase}, "
            text += f"{'most likely ' * bool(main.hook)}by {name.rstrip(',')}. {cure}"
        else:
            text = f"{name} takes {duration(host)} an iteration, in {phase}. "
            text += f"{'The GPU' if job.on_gpu else 'The loop'} waits for it."
            text += f"{place.sentence('it')} {cure}"
            lead = lead_before(job.typical.phases[main.phase])
            has_sync = any(it.drains and it.phase == main.phase for it in job.replay.segments)
            if main.hook and LEAST_LEAD <= lead < main.host and not has_sync:
                text += f" If it calls .item() or the like, {duration(lead)} of that is its own "
                text += "wait for the GPU, and dropping the call may be enough."
                text += f" {advice.FOR_A_FULL_QUEUE}" * main.hook.is_users_code
        return Explanation(
            phase, text, {"name": cause.subject, "host_time": host, **place.evidence()}
        )


def _name_and_cure(job: Job, cause: Cause, segments: list[Segment]) -> tuple[str, str]:
    summary, hook = job.summary, segments[0].hook
    if cause == causes.AUGMENTATION:
        name = advice.by_framework(summary, trainer=str(cause.subject), loop="The augment block")
        return name, "Make it cheaper, or move it into the dataset, where workers hide it."
    if cause != causes.LOOP:
        seconds = sum(it.host for it in segments) * job.typical.window.iterations
        return str(cause.subject), advice.for_hook(
            summary, hook.kind if hook else None, job.typical.row, seconds
        )
    name = advice.by_framework(
        summary,
        trainer="Lightning's loop",
        transformers="The Trainer's loop",
        loop="The code outside the phase blocks",
    )
    if hooks := list(dict.fromkeys(it.hook.name for it in segments if it.hook))[:_MOST_NAMES]:
        name += f", with small hooks such as {listed(hooks)},"
    return name, advice.by_framework(
        summary,
        trainer="Drop the callbacks that you can do without, or use larger batches.",
        transformers="Use a larger per_device_train_batch_size, or fewer callbacks.",
        loop="Do that work less often. To see which part it is, put each in a region(...).",
    )
