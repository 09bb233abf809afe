"""The job makes no progress. Once it has moved again, that was a stall."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace

from lightning_cudatime.analysis.hangs import MOST_GROUPS, RUNNING, SILENT, STOPPED, WAITING
from lightning_cudatime.analysis.places import at
from lightning_cudatime.analysis.rule import as_part_of, loop_time
from lightning_cudatime.model.hangs import Group, Hang, Position
from lightning_cudatime.model.phases import DATA, LOADER_START, logged_name
from lightning_cudatime.model.schema import Finding, Summary
from lightning_cudatime.words import counted, duration, rank_ranges

# A finding has a hang's time in its cost if it is of one of these kinds, and costs this part of it.
_MAY_HOLD_IT, _HOLDING_PART = ("stall", "startup_bound", "evaluation_bound"), 0.7


def add_hangs(findings: list[Finding], summary: Summary) -> list[Finding]:
    """The diagnosis calls this itself, as a hang needs no iteration."""
    for hang in summary.hangs or ():
        own = finding(hang, loop_time(summary) if hang.is_over else summary.run["wall"])
        findings = [it for it in findings if it.kind != "compute_bound"]
        holders = (it for it in findings if it.kind in _MAY_HOLD_IT and hang.is_over)
        holder = max(holders, key=lambda it: it.cost, default=None)
        if not holder or holder.cost < _HOLDING_PART * hang.seconds:
            findings.append(own)
        elif holder.kind == own.kind:
            message, evidence = f"{own.message} {holder.message}", holder.evidence | own.evidence
            merged = replace(holder, rank=own.rank, message=message, evidence=evidence)
            findings[findings.index(holder)] = merged
        else:
            findings.append(as_part_of(holder.kind, own))
    return findings


def finding(hang: Hang, wall: float) -> Finding:
    first = hang.groups[0]
    position = first.position or next((it.position for it in hang.groups if it.position), None)
    lead = "stood still for at least" if hang.is_over else "has made no progress for"
    lead = f"The job {lead} {duration(hang.seconds)}{', and then went on' * hang.is_over}."
    sentences = [lead, *_places(hang), *([] if hang.is_over else _advice(hang))]
    own = first.position
    evidence = {"seconds": hang.seconds, "step": own and own.step, "times": 1}
    evidence |= vars(own.line) if own and own.line else {}
    # As they are after a round through JSON
    groups = [asdict(group) | {"ranks": list(map(list, group.ranks))} for group in hang.groups]
    return Finding(
        kind="stall" if hang.is_over else "hang",
        stage=(position and position.stage) or "train",
        rank=first.ranks[0][0] if hang.has_culprit else None,
        phase=logged_name(own.phase) if own and own.phase else None,
        cost=hang.seconds,
        share=min(hang.seconds / wall, 1.0) if wall > 0 else 1.0,
        counted_in=None,
        predicted_iter_time=None,
        message=" ".join(sentences),
        evidence=evidence | {"groups": groups},
    )


def _places(hang: Hang) -> Iterator[str]:
    first, *others = hang.groups
    is_all = not (others or hang.unheard)
    subject = "It" if first.count == 1 else f"All {first.count:,} ranks"
    yield f"{subject if is_all else _ranks(first)} {_state(first, hang)}."
    for group in others:
        is_the_rest = len(others) == 1 and not hang.unheard and group.count > 1
        subject = f"The other {group.count:,}" if is_the_rest else _ranks(group)
        for_whom = f" for {'it' if first.count == 1 else 'them'}"
        yield f"{subject} {_state(group, hang, for_whom * (hang.has_culprit))}."
    if hang.unheard:
        fate = "stood elsewhere" if len(hang.groups) == MOST_GROUPS else "could not be asked"
        yield f"{counted(hang.unheard, 'more rank')} {fate}."


def _ranks(group: Group) -> str:
    ranges = [range(first, last + 1) for first, last in group.ranks]
    more = group.count - sum(map(len, ranges))
    text = rank_ranges(ranges).capitalize()
    return f"{text.replace(' and ', ', ')} and {more:,} more" if more else text


def _state(group: Group, hang: Hang, for_whom: str = "") -> str:
    is_one, it = group.count == 1, group.position
    if not it or group.state == SILENT:
        verb = "fell" if hang.is_over else f"{'has' if is_one else 'have'} fallen"
        return f"{verb} silent{_last_heard(it)}"
    if group.state == RUNNING:
        return "went on" if hang.is_over else f"{'is' if is_one else 'are'} not overdue yet"
    if group.state == STOPPED:
        return f"stopped {_whereabouts(it)}"
    verb = "waited" if hang.is_over else "waits" if is_one else "wait"
    if collective := it.collective:
        sizes = f", of sizes {collective.sizes}" if collective.sizes else ""
        return f"{verb} in {collective.name}, the group's collective {collective.number:,}{sizes}"
    caller = f", called from {at(it.line)}" if it.line and it.is_users else ""
    if for_whom and hang.groups[0].state != WAITING:
        return f"{verb}{for_whom} in {it.waits_in}{caller}"
    return f"{verb} {_when(it)} in {it.waits_in}{caller}"


def _last_heard(position: Position | None) -> str:
    if not position:
        return ""
    phase = f" in {logged_name(position.phase)}" if position.phase else ""
    return f", last heard {_when(position)}{phase}"


def _whereabouts(it: Position) -> str:
    """As in "at step 40 in `read_shard` (data.py:31)"."""
    text = _when(it) + (f" in {at(it.line)}" if it.line else "")
    remarks = [f"inside `{it.callee}`"] * bool(it.callee)
    remarks += ["in a worker of its loader"] * it.is_in_a_worker
    remarks += ["while native code holds the GIL"] * it.holds_the_gil
    return ", ".join([text, *remarks])


def _when(it: Position) -> str:
    if it.step is None:
        return "before its first step"
    where = {"train": "", None: "between loops "}.get(it.stage, f"in {it.stage} ")
    return f"{where}at step {it.step:,}"


def _advice(hang: Hang) -> Iterator[str]:
    first, it = hang.groups[0], hang.groups[0].position
    peers = [group.position for group in hang.groups[1:] if group.position]
    if not it or first.state == SILENT:
        yield "Such a process holds the GIL in native code, or has died or been stopped."
        node, process = (it.host, it.process) if it else ("its node", "PID")
        yield f"Its line was not seen. On {node}, `py-spy dump --pid {process}` shows it."
    elif first.state == STOPPED:
        if it.gpu_is_working:
            yield "Its GPU is still working, so a kernel may never end."
        is_loading = it.phase in (DATA, LOADER_START)
        causes = "a lock, storage or the network" if is_loading else "a lock or a queue"
        yield f"See what it waits for, such as {causes}."
        yield "If it is only slow, raise hang_after."
    elif _differ_in_collectives(hang):
        yield "Every rank must make the same collectives, in the same order and of the same sizes."
    elif not hang.has_culprit:
        yield "No rank stands out, so look at the network, and at the collectives' sizes."
    elif it.is_users and it.stage is not None:
        yield "Every rank must make the same collectives, so make that call on all or on none."
    elif any((it.step or 0) > (peer.step or 0) or it.stage != peer.stage for peer in peers):
        yield (
            "It has gone on without their collective, as after fewer batches or a skipped backward."
        )
    else:
        yield "Every rank must make the same collectives."


def _differ_in_collectives(hang: Hang) -> bool:
    """As their GPUs show or, where no rank stands out, their stacks."""
    waiting = [group.position for group in hang.groups if group.state == WAITING and group.position]
    if sum(bool(position.collective) for position in waiting) > 1:
        return True
    return not hang.has_culprit and len({position.waits_in for position in waiting}) > 1
