"""The device waits for its batches."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil
from typing import TYPE_CHECKING

from lightning_cudatime.analysis import advice
from lightning_cudatime.analysis.causes import Cause, Segment
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import LEAST_GAIN, LEAST_SHARE, Explanation, Rule
from lightning_cudatime.model.phases import DATA
from lightning_cudatime.model.schema import Input, PhaseTimes
from lightning_cudatime.words import counted, duration

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job

# Workers keep up if they are ahead after this share of the fetches, which allows for hiccups.
_AHEAD_SHARE = 0.85
# The pinning thread is the limit if batches queue for it after this share of the fetches.
_PINNING_SHARE = 0.5
# An iteration, if the workers keep up. Taking a batch over costs this much on a busy machine.
_LEAST_HANDOVER_GAIN = 6e-3
# A fetch had its batch ready if it is quicker than this, and than this part of the mean wait.
_MOST_HANDOVER, _HANDOVER_PART = 2e-3, 0.5
# So many more workers are advised than would just do, or each slow sample would be waited for.
_WORKER_MARGIN = 1.2

_FOR_PINNING = (
    "The workers keep up, but their batches queue for the one thread that pins them, so more "
    "would not help. Give it less to do: fewer bytes, such as images as uint8, in a few large "
    "tensors. Or try pin_memory=False."
)


def is_held_up_by_workers(rank: Rank) -> bool:
    waited = rank.phases[DATA].exposed if DATA in rank.phases else 0.0
    return not _workers_keep_up(rank) and waited >= max(LEAST_SHARE * rank.total, LEAST_GAIN)


def _workers_keep_up(*ranks: Rank) -> bool:
    windows = (rank.window for rank in ranks)
    return all((it.stocked or 0) >= _AHEAD_SHARE and not it.has_bursts for it in windows)


def cut_fetch(fetch: Segment, times: PhaseTimes) -> Iterator[Segment]:
    """If the quickest fetch had its batch ready, it shows what will be left of each."""
    if times.min < min(_MOST_HANDOVER, _HANDOVER_PART * fetch.idle):
        yield fetch._replace(host=fetch.host - times.min, idle=fetch.idle - times.min)
        yield Segment(DATA, None, host=times.min, idle=times.min)
    else:
        yield fetch


class InputBound(Rule):
    def least_cost(self, job: Job, cause: Cause) -> float:
        least = _LEAST_HANDOVER_GAIN if _workers_keep_up(*job.ranks) else LEAST_GAIN
        return max(LEAST_SHARE * job.iter_time, least)

    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        window, fetch, workers = job.typical.window, job.typical.phases[DATA], job.input.workers
        waiter = "The GPU" if job.on_gpu else "The loop"
        text = f"{waiter} waits {duration(fetch.device)} an iteration for its batch"
        if window.has_bursts:
            text += f", in bursts of up to {duration(fetch.max)}"
        if fetch.host - fetch.device >= LEAST_GAIN:
            text += f", of the {duration(fetch.host)} that a fetch takes"
        text += f". {advice.describe_loaders(job.input)}"

        cores = min(rank.row.cores for rank in job.ranks)
        evidence = {"wait": fetch.device, "num_workers": workers, "cores": cores}
        if (window.awaits_pinning or 0) >= _PINNING_SHARE:
            return Explanation(DATA, f"{text} {_FOR_PINNING}", {**evidence, "name": "pinning"})
        if _workers_keep_up(*job.ranks):
            return Explanation(DATA, f"{text} {_for_handover(job.input)}", evidence)

        # Workers that are waited for never rest, so together they make one batch an iteration.
        batch_time = workers * job.typical.total if workers else fetch.host
        needed = ceil(batch_time * _WORKER_MARGIN / max(iter_time_after, LEAST_GAIN))
        needed = max(needed, workers + 1)
        text += f" {_for_workers(job.input, batch_time, needed, cores)}"
        evidence |= {"batch_time": batch_time, "workers_needed": needed}
        return Explanation(DATA, text, evidence)


def _for_workers(input: Input, batch_time: float, needed: int, cores: float) -> str:
    has_setting = any(loader.num_workers is not None for loader in input.loaders)
    change = f"{'set' if has_setting else 'use a DataLoader with'} num_workers={needed}"
    has = f"the job has {cores:g} core{'s' * (cores != 1)} for each device"
    text = f"A batch takes {duration(batch_time)}, so {counted(needed, 'worker')} would keep up"
    if needed <= max(cores - 1, 1):
        text += f", and {has}: {change}."
    else:
        text += (
            f", but {has}, training included. If loading mostly waits for storage, {change} "
            "all the same. If it computes, ask for more cores or make each sample cheaper."
        )
    if (work := advice.work_after_the_fetch(input)) and not input.workers:
        text += f" Workers hide {work} only if that moves into the collate_fn."
    return text


def _for_handover(input: Input) -> str:
    text = "The workers keep up, so more would not help."
    if work := advice.work_after_the_fetch(input):
        return f"{text} Move {work} into the collate_fn."
    return (
        f"{text} The time goes into taking their batch over: collate it into a few large tensors, "
        "not many small ones or Python objects."
    )
