"""The host waits for the GPU and so loses its lead, which exposes the host's other work.

Work of the same length uses up the lead too, so most of this file tells the two apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_cudatime.analysis import advice, causes, leads
from lightning_cudatime.analysis.causes import Cause, Segment
from lightning_cudatime.analysis.gpu_time import Evidence
from lightning_cudatime.analysis.leads import COLLAPSED_PART, lead_before
from lightning_cudatime.analysis.rule import Explanation, Rule
from lightning_cudatime.analysis.rules.launch_bound import updates_one_by_one
from lightning_cudatime.analysis.rules.transfer_bound import moves_a_batch
from lightning_cudatime.analysis.traces import phrases
from lightning_cudatime.model import phases
from lightning_cudatime.model.phases import FORWARD, OPTIMIZER, logged_name
from lightning_cudatime.model.schema import Finding, Hook, PhaseTimes, Summary
from lightning_cudatime.words import duration, listed

if TYPE_CHECKING:
    from lightning_cudatime.analysis.job import Job
    from lightning_cudatime.analysis.traces.traced import Traced

# A sync outlasts each iteration's own lead. A per-parameter optimizer on a V100 came to 0.977.
_ALWAYS_OUTLASTED_PART = 0.995
# A hook that is the sync takes this part of the lead. With a short lead, any is within tolerance.
_LEAST_PART_OF_LEAD = 0.5
_MOST_KEYS = 4

_FOR_READS = (
    "Keep such values on the GPU, and read them only every so many steps. Make constants there "
    "once, and use torch.where in place of a mask or an `if`."
)
_FOR_ALLOCATIONS = (
    "The allocator asks the driver for memory or gives it back: take out torch.cuda.empty_cache(), "
    "or, if memory is short, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
)
_SELF_LOG = Hook("logger", "self.log", 0.0)


class _Drain(NamedTuple):
    """Where the host is held until the GPU has caught up. The lists have places among the parts."""

    cause: Cause
    hook: Hook | None
    waiting: Sequence[int]  # The longest first
    earlier: Sequence[int] = ()  # Those that are known to come before the wait


def split(
    name: str, times: PhaseTimes, parts: list[Segment], evidence: Evidence
) -> tuple[list[Segment], list[Segment]]:
    """A phase's parts up to the host's wait, if it has one, and the others without that wait.

    The parts are its hooks, and last its own work.
    """
    if not (drain := _find_drain(name, times, evidence)):
        return [], parts
    earlier = [parts[place] for place in drain.earlier]
    later = {place: part for place, part in enumerate(parts) if place not in drain.earlier}
    wait = lead_before(times) - sum(part.host for part in earlier)
    earlier.append(Segment(name, drain.cause, drains=True, hook=drain.hook))
    if wait <= 0:  # They have outlasted the lead themselves, so nothing hides them.
        return [], [*earlier, *later.values()]
    for place in drain.waiting:
        part = later[place]
        cause = part.cause if drain.cause == causes.SYNCS else drain.cause
        later[place] = part._replace(cause=cause, host=max(part.host - wait, 0.0))
        wait = max(wait - part.host, 0.0)
    return earlier, list(later.values())


def _find_drain(name: str, times: PhaseTimes, evidence: Evidence) -> _Drain | None:
    own, hooks, lead = len(times.hooks), list(enumerate(times.hooks)), lead_before(times)
    has_stayed = name != phases.DATA and times.host >= leads.OUTLASTED_PART * lead
    if has_stayed and name == phases.AFTER_STEP and evidence.step.bar_keys:
        readers = [place for place, hook in hooks if _reads_bar_values(hook)]
        callbacks = [place for place, hook in hooks if hook.kind == "callback"]
        hook = times.hooks[readers[0]] if readers else _SELF_LOG
        return _Drain(causes.SYNCS, hook, readers, callbacks)

    # Work whose mean length is that of the lead often ends sooner, and a sync never does.
    always_stays = times.host - times.exposed >= _ALWAYS_OUTLASTED_PART * lead
    place = _place_by_timing(name, times) if has_stayed and always_stays else None
    if place is not None and place != own:
        return _Drain(causes.SYNCS, times.hooks[place], [place])
    if name == OPTIMIZER and updates_one_by_one(times, evidence):
        return _Drain(causes.UPDATE, None, [own])
    if name == OPTIMIZER and has_stayed and evidence.step.scaler_syncs:
        return _Drain(causes.SYNCS, None, [own])
    # Else the host went on for long after the device had caught up, which is no wait.
    is_wait = place == own and evidence.starved(name) <= leads.tolerance(times)
    return _Drain(causes.SYNCS, None, [own]) if is_wait else None


def _reads_bar_values(hook: Hook) -> bool:
    """The bar does when it refreshes, and Lightning itself in each step, with a bar or without."""
    return hook.kind == "progress_bar" or hook.name == _SELF_LOG.name


def _place_by_timing(name: str, times: PhaseTimes) -> int | None:
    """Work would hardly end just as the lead runs out."""
    lead, slack = lead_before(times), leads.tolerance(times)
    if lead < leads.LEAST_LEAD:
        return None
    hosts = [*(hook.mean for hook in times.hooks), leads.own_time(times)]
    for place, host in enumerate(hosts[:-1]):
        if abs(host - lead) <= slack and host >= _LEAST_PART_OF_LEAD * lead:
            return place
    has_collapsed = times.lead <= COLLAPSED_PART * lead
    if name in phases.HOST_ONLY:
        drains = times.host <= lead + slack
    elif name == FORWARD:
        drains = times.host <= lead + slack and has_collapsed
    else:  # The host also waits for the phase's own kernels, so only a long lead is proof.
        drains = has_collapsed and lead >= times.device and sum(hosts[:-1]) <= lead + slack
    return max(range(len(hosts)), key=hosts.__getitem__) if drains else None


class HostSync(Rule):
    def explain(self, job: Job, cause: Cause, cost: float, iter_time_after: float) -> Explanation:
        replay, known = job.replay, job.typical.phases
        drains = sorted(
            replay.of(causes.SYNCS),
            key=lambda it: (it.cause != causes.SYNCS, -lead_before(known[it.phase])),
        )
        main, times = drains[0], known[drains[0].phase]
        # In forward, the lead that it should have built is lost too.
        lost = lead_before(times) + (times.device if main.phase == FORWARD else 0.0)
        most = max(replay.segments, key=lambda segment: segment.idle)
        launching = "launching the kernels of " * (most.phase in phases.STEP and not most.hook)
        name = main.hook.name if main.hook else None
        place = job.place([main.phase], name)
        places = list(dict.fromkeys(map(_place, drains)))
        sentences = [
            f"The host waits for the GPU in {listed(places)}, and so loses a head start of up to "
            f"{duration(lost)}.",
            f"The GPU then stands idle for {duration(replay.idle)} of host work that it could "
            f"hide, mostly {launching}{most.name}.",
            *filter(None, [place.sentence("the host's time there", 1).lstrip()]),
            *["Each of these syncs must go."] * (len(places) > 1),
            *dict.fromkeys(_cure(job, drain) for drain in drains),
        ]
        evidence = {"name": name, "lead_lost": lost, "idle": replay.idle, "exposes": most.name}
        return Explanation(
            logged_name(main.phase), " ".join(sentences), evidence | place.evidence()
        )

    def in_traces(self, traced: Traced) -> Iterator[Finding]:
        calls = [it for it in traced.trace.blocking_calls if not moves_a_batch(it)]
        if not traced.matters(idle := sum(it.idle for it in calls)):
            return
        allocates = "alloc" in calls[0].call.lower() or "Free" in calls[0].call
        text = (
            f"The host waits for the GPU, and so loses its head start. That leaves the GPU idle "
            f"for {duration(idle)}{traced.per_step}. It waits in "
            f"{phrases.blocking_calls(calls, traced.per_step)}. "
            f"{_FOR_ALLOCATIONS if allocates else _FOR_READS}"
        )
        evidence = {"idle": idle, **phrases.evidence_of(calls[0])}
        phase = calls[0].phase and logged_name(calls[0].phase)
        yield traced.finding(self.kind, Explanation(phase, text, evidence), idle, gain=idle)

    def lacks(self, finding: Finding, summary: Summary) -> str:
        return "each blocking call with its line"

    def add_trace(self, finding: Finding, traced: Traced) -> tuple[str, dict[str, Any]]:
        if not (calls := traced.trace.blocking_calls):
            return (
                " The trace has no blocking call, so the cause is a slow host or a full queue.",
                {},
            )
        text = f" In the trace, the host waits in {phrases.blocking_calls(calls, ' a step')}."
        return text, phrases.evidence_of(calls[0])


def _place(drain: Segment) -> str:
    return f"{drain.name} ({logged_name(drain.phase)})" if drain.hook else drain.name


def _cure(job: Job, drain: Segment) -> str:
    step, hook = job.replay.evidence.step, drain.hook
    if drain.cause == causes.PAGEABLE_SYNC:
        return f"Pin the batches, with {advice.pinning(job.summary)}."
    if hook and (keys := step.bar_keys) and _reads_bar_values(hook):
        names = listed([*map(repr, keys[:_MOST_KEYS]), *["the others"] * (len(keys) > _MOST_KEYS)])
        return (
            f"Log {names} with prog_bar=False. Lightning reads such a value from the GPU in every "
            "step, whatever the bar's refresh_rate, and also without a bar."
        )
    if not hook and drain.phase == OPTIMIZER and step.scaler_syncs:
        return (
            "The gradient scaler of precision='16-mixed' reads from the GPU before each update. "
            "Use 'bf16-mixed', or an optimizer with fused=True, which checks on the GPU."
        )

    usual = advice.usual_syncs(job.summary, hook.kind if hook else drain.phase)
    text = f"Drop the sync in {drain.name}. The usual causes there are {usual}. "
    text += f"{advice.SYNC_FINDER} shows the line"
    if (hook and hook.is_users_code) or drain.phase == OPTIMIZER:
        return f"{text}. {advice.FOR_A_FULL_QUEUE}"
    return f"{text}; if it shows none, the host is slow there by itself."
