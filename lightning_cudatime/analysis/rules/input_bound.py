"""The device waits for its batches."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_cudatime.analysis import advice
from lightning_cudatime.analysis.causes import Cause, Segment
from lightning_cudatime.analysis.places import Place, place_in, workers_regions
from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.analysis.rule import LARGE_SHARE, LEAST_GAIN, LEAST_SHARE, Explanation, Rule
from lightning_cudatime.analysis.rules import contention
from lightning_cudatime.model.phases import DATA
from lightning_cudatime.model.schema import Finding, Input, PhaseTimes
from lightning_cudatime.model.stacks import STALLS, USUAL, WORKERS
from lightning_cudatime.words import counted, duration

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job
    from lightning_cudatime.analysis.traces.traced import Traced

# Workers keep up if they are ahead after this share of the fetches, which allows for hiccups.
_AHEAD_SHARE = 0.85
# The pinning thread is the limit if batches queue for it after this share of the fetches.
_DEFAULT_PREFETCH = 2  # Batches for each worker
_PINNING_SHARE = 0.5
# An iteration, if the workers keep up. Taking a batch over costs this much on a busy machine.
_LEAST_HANDOVER_GAIN = 6e-3
# A fetch had its batch ready if it is quicker than this, and than this part of the mean wait.
_MOST_HANDOVER, _HANDOVER_PART = 2e-3, 0.5
# So many more workers are advised than would just do, or each slow sample would be waited for.
_WORKER_MARGIN = 1.2
_WAITING_PART = 0.5  # From this part of a batch's time on, loading waits rather than computes.

_FOR_PINNING = (
    "The workers keep up, but their batches queue for the one thread that pins them, so more "
    "would not help. Give it less to do: fewer bytes, such as images as uint8, in a few large "
    "tensors."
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
        window, fetch = job.typical.window, job.typical.phases[DATA]
        workers, cores = job.input.workers, job.cores
        waiter = "The GPU" if job.on_gpu else "The loop"
        text = f"{waiter} waits {duration(fetch.device)} an iteration for its batch"
        if window.has_bursts:
            text += f", in bursts of up to {duration(fetch.max)}"
        if fetch.host - fetch.device >= LEAST_GAIN:
            text += f", of the {duration(fetch.host)} that a fetch takes"
        text += f". {advice.describe_loaders(job.input)}"

        evidence: dict[str, Any] = {"wait": fetch.device, "num_workers": workers, "cores": cores}
        if (window.awaits_pinning or 0) >= _PINNING_SHARE:
            text += f" {_FOR_PINNING} Or try {advice.of_loader(job.summary, 'pin_memory')}=False."
            return Explanation(DATA, text, {**evidence, "name": "pinning"})
        if _workers_keep_up(*job.ranks) and not _prefetches_too_little(job):
            place = job.place([DATA])
            text += f"{place.sentence('the wait', 1)} {_for_handover(job.input)}"
            return Explanation(DATA, text, evidence | place.evidence())

        batch, row = _batch(job), job.typical.row
        text += batch.place.sentence("loading")
        if measured := row.stages[job.stage].workers:
            text += workers_regions(measured.regions, measured.wall)
        evidence |= {"batch_time": batch.seconds, "cpu_time": batch.cpu, **batch.place.evidence()}
        if _prefetches_too_little(job):
            text += (
                f" Each iteration fetches {job.input.window} batches at once, more than the "
                f"workers keep ready: set {_prefetching(job, workers)}."
            )
            return Explanation(
                DATA, text, evidence | {"name": "prefetching"}, outlook="Then expect at best"
            )
        neighbours = contention.by_neighbours(row, job.typical.core_use)
        if neighbours and batch.waiting < _WAITING_PART:
            text += f" {_a_batch(job)} is {duration(batch.cpu or 0)} of CPU work." * batch.computes
            text += f" {neighbours} {contention.FOR_NEIGHBOURS}"
            return Explanation(DATA, text, evidence, outlook="With that wait gone, expect at best")

        pace = max(iter_time_after, batch.floor(cores), LEAST_GAIN)
        needed = max(ceil(batch.seconds * _WORKER_MARGIN / pace), workers + 1)
        if batch.computes:
            needed = min(needed, max(ceil(cores), workers + 1))
        if _is_short_of_cores(job, batch):
            text += (
                f" {_a_batch(job)} is {duration(batch.cpu or 0)} of CPU work, not of waiting, and "
                f"{_has(cores)}. So more workers would not help: make that work "
                "cheaper, do it once ahead of training, or ask for more cores."
            )
            return Explanation(DATA, text, evidence, outlook="Without that function's time, expect")
        cheaper = _without_function(job, batch, iter_time_after)
        if cheaper and cheaper < (1 - LARGE_SHARE) * pace:
            text += f" Without that function's time, an iteration would take {duration(cheaper)}."
        evidence["without_function"] = cheaper
        text += f" {_for_workers(job, batch, needed)}"
        outlook = (
            "On these cores, expect" if pace > iter_time_after else "With that cost gone, expect"
        )
        return Explanation(DATA, text, evidence | {"workers_needed": needed}, outlook=outlook)

    def in_traces(self, traced: Traced) -> Iterator[Finding]:
        trace = traced.trace
        if not traced.matters(wait := trace.idle.loader):
            return
        text = (
            f"{'The GPU' if trace.card else 'The loop'} waits {duration(wait)}{traced.per_step} "
            "for the loader. Make loading cheaper, or give the DataLoader more workers if there "
            "are cores for them. An IterableDataset must first split its samples among those."
        )
        blocked = sum(it.seconds - it.idle for it in trace.blocking_calls)
        if traced.matters(hidden := min(blocked, wait)):
            text += f" Without its blocking calls, the host would hide up to {duration(hidden)}."
        yield traced.finding(self.kind, Explanation(DATA, text, {"wait": wait}), wait, gain=wait)

    def predict(self, job: Job, cure: Cause, cost: float) -> float | None:
        """Workers hide no more CPU work than the cores have room for."""
        predicted, batch = super().predict(job, cure, cost), _batch(job)
        if predicted is None or _workers_keep_up(*job.ranks):
            return predicted
        if _prefetches_too_little(job):
            return max(predicted, batch.floor(job.cores), batch.seconds / job.input.workers)
        if not _is_short_of_cores(job, batch):
            return max(predicted, batch.floor(job.cores))
        return _without_function(job, batch, predicted)


class _Batch(NamedTuple):
    """All that an iteration fetches."""

    seconds: float  # That one worker takes for it
    cpu: float | None  # Of those, on a core
    waiting: float  # The part in which it waits for something else than a core
    others_cpu: float  # What the rest of an iteration takes of the cores
    place: Place

    @property
    def computes(self) -> bool:
        return self.cpu is not None and self.waiting < _WAITING_PART

    def floor(self, cores: float) -> float:
        return (self.cpu + self.others_cpu) / cores if self.cpu else 0.0


def _batch(job: Job) -> _Batch:
    rank, workers = job.typical, job.input.workers
    profile, measured = rank.row.profile(job.stage, USUAL), rank.row.stages[job.stage].workers
    loads = profile.phases if profile else {}
    on_a_core = max(1 - (rank.window.core_wait or 0), LEAST_SHARE)
    others = sum(
        rank.phases[name].host * it.process_cpu / it.wall
        for name, it in loads.items()
        if name != DATA and name in rank.phases
    )
    if workers:
        # Workers that are waited for never rest, so together they make one batch an iteration.
        seconds, place = workers * rank.total, place_in(rank.row.profile(job.stage, WORKERS))
        if not measured:
            return _Batch(seconds, None, 0.0, others, place)
        waiting = max(1 - (measured.cpu + measured.core_wait) / measured.wall, 0.0)
        if job.input.window > 1:  # Then they may rest while the window is worked off.
            seconds = min(seconds, measured.wall * job.input.window)
        return _Batch(seconds, measured.cpu * job.input.window, waiting, others, place)
    slow = rank.row.profile(job.stage, STALLS)
    if rank.window.has_bursts and slow and DATA in slow.phases:
        profile, loads = slow, slow.phases
    seconds, place = rank.phases[DATA].host, place_in(profile, [DATA])
    if not (load := loads.get(DATA)):
        return _Batch(seconds, None, 0.0, others, place)
    share = min(load.cpu / load.wall, 1.0)
    return _Batch(seconds, seconds * share, max(1 - share / on_a_core, 0.0), others, place)


def _without_function(job: Job, batch: _Batch, without_wait: float) -> float | None:
    """The iteration with the same workers, once the function that is named takes no time."""
    if not batch.place:
        return None
    left, workers = 1 - batch.place.share, job.input.workers
    if not workers:
        return without_wait + (job.iter_time - without_wait) * left
    floor = batch._replace(cpu=(batch.cpu or 0) * left).floor(job.cores)
    # With the cores free again, the step no longer waits for one.
    step = without_wait * (1 - (job.typical.window.core_wait or 0) * (not job.on_gpu))
    return max(step, batch.seconds * left / workers, floor)


def _is_short_of_cores(job: Job, batch: _Batch) -> bool:
    is_full = batch.floor(job.cores) >= (1 - LARGE_SHARE) * job.iter_time
    return batch.computes and (job.input.workers >= job.cores or is_full)


def _has(cores: float) -> str:
    return f"the job has {cores:g} core{'s' * (cores != 1)} for each device"


def _a_batch(job: Job) -> str:
    return f"A window of {job.input.window} batches" if job.input.window > 1 else "A batch"


def _prefetches_too_little(job: Job) -> bool:
    ready = ((it.num_workers or 0) * (it.prefetch_factor or 0) for it in job.input.loaders)
    return 0 < min(ready, default=0) < job.input.window


def _prefetching(job: Job, workers: int) -> str:
    return f"{advice.of_loader(job.summary, 'prefetch_factor')}={ceil(job.input.window / workers)}"


def _for_workers(job: Job, batch: _Batch, needed: int) -> str:
    input, cores = job.input, job.cores
    if input.is_iterable:
        return (
            f"{_a_batch(job)} takes {duration(batch.seconds)}, so {counted(needed, 'worker')} "
            f"would keep up, and {_has(cores)}.{advice.splitting_first(input)}"
        )
    has_setting = any(loader.num_workers is not None for loader in input.loaders)
    change = "set" if has_setting else "load samples by their index, in a DataLoader with"
    change += f" {advice.of_loader(job.summary, 'num_workers')}={needed}"
    if input.window > _DEFAULT_PREFETCH * needed:
        change += f" and {_prefetching(job, needed)}"
    text, has_room = f"{_a_batch(job)} takes {duration(batch.seconds)}", needed <= max(cores - 1, 1)
    if batch.computes:
        text += f", which is CPU work and not waiting. As {_has(cores)}, {change}"
        text += "." if has_room else ", and make that work cheaper to gain more."
    elif batch.cpu is not None:
        text += (
            f", and for {batch.waiting:.0%} of that it waits, as for storage or the network. That "
            f"needs no core, so {counted(needed, 'worker')} would keep up: {change}."
        )
    elif has_room:
        text += f", so {counted(needed, 'worker')} would keep up, and {_has(cores)}: {change}."
    else:
        text += (
            f", so {counted(needed, 'worker')} would keep up, but {_has(cores)}, training "
            "included. Whether loading computes or waits was not seen. If it waits for storage, "
            f"{change} all the same."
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
