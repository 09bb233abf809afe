"""Tells a hang from a long pause, and the rank that causes it from those that wait."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import inf
from typing import Final, Literal

from lightning_cudatime.analysis import roles
from lightning_cudatime.model.hangs import Group, Hang, Position, Standstill
from lightning_cudatime.model.phases import BACKWARD, BUFFER_SYNC, GRADIENT_SYNC, STEP_SYNC, WAITS
from lightning_cudatime.model.stacks import Frame, Line, Stack

HangAfter = float | Literal["auto"]

# Kinds of pause, besides each stage's iterations. The first has the start-up and the first steps.
START: Final = "start"
COMPILE: Final = "compile"
CHECKPOINT: Final = "checkpoint"
BETWEEN_LOOPS: Final = "between loops"
DEBUGGER: Final = "debugger"

STOPPED, WAITING, RUNNING, SILENT = "stopped", "waiting", "running", "silent"

_USUAL_PATIENCE, _FACTOR = 120.0, 10
# The first two stay under the ten minutes after which NCCL ends a job.
_PATIENCE = {START: 480.0, CHECKPOINT: 480.0, COMPILE: 1800.0, DEBUGGER: inf}
_GRACE = 4.0  # On top of a number that the user has given
MOST_GROUPS, _MOST_RANGES = 4, 6
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy")
_COLLECTIVE_IN = {GRADIENT_SYNC: "all_reduce", BUFFER_SYNC: "broadcast", STEP_SYNC: "broadcast"}


def kind_of(frames: Sequence[Frame], otherwise: str) -> str:
    def runs(*prefixes: str) -> bool:
        return any(frame.module.startswith(prefixes) for frame in frames)

    if any(frame.module.partition(".")[0] in _DEBUGGERS for frame in frames):
        return DEBUGGER
    if runs("torch._dynamo.convert_frame", "torch._inductor.comp"):
        return COMPILE
    saves = runs("torch.serialization", "torch.distributed.checkpoint")
    saves = saves or any(frame.function.endswith("save_checkpoint") for frame in frames)
    return CHECKPOINT if saves else otherwise


def patience(hang_after: HangAfter, kind: str, longest: Mapping[str, float]) -> float:
    """`longest` has the longest pause of each kind so far."""
    if hang_after == "auto":
        return max(_PATIENCE.get(kind, _USUAL_PATIENCE), _FACTOR * longest.get(kind, 0.0))
    if kind in (COMPILE, DEBUGGER):
        return max(hang_after, _PATIENCE[kind])
    return hang_after + _GRACE * (kind in _PATIENCE)


def in_code(position: Position, frames: Sequence[Frame], model_module: str) -> Position:
    """With what that stack shows."""
    names = (it.function for it in frames if it.module == "torch.distributed.distributed_c10d")
    waits_in = next(names, None) or _COLLECTIVE_IN.get(position.phase or "")
    if not (reading := roles.read(Stack(tuple(frames), position.phase), model_module)):
        return replace(position, waits_in=waits_in)
    frame = reading.frame
    return replace(
        position,
        line=Line(frame.function, frame.file, frame.line),
        is_users=reading.is_users,
        callee=reading.callees[1],
        waits_in=waits_in,
    )


def judge(
    number: int,
    answers: Mapping[int, Standstill],
    silent: Mapping[int, Position | None],
    world_size: int,
) -> Hang | None:
    """`silent` has the ranks that were asked in vain, and where each last stood."""
    states = {rank: _state(answers.get(rank)) for rank in sorted({*answers, *silent})}
    overdue = [it.seconds for it in answers.values() if it.is_overdue]
    has_a_cause = not {STOPPED, SILENT}.isdisjoint(states.values())
    if not overdue or (RUNNING in states.values() and not has_a_cause):
        return None  # They wait for a rank that may yet go on, as one that saves a checkpoint.

    positions = {**silent, **{rank: answer.position for rank, answer in answers.items()}}
    ranks_at: dict[object, list[int]] = defaultdict(list)
    for rank, state in states.items():
        place = _place(answers[rank].position) if state in (STOPPED, WAITING) else None
        ranks_at[state, place].append(rank)
    groups = [_group(states[ranks[0]], ranks, positions[ranks[0]]) for ranks in ranks_at.values()]
    innocence = partial(_innocence, in_routine=sum(it.count for it in groups if _is_routine(it)))
    groups.sort(key=innocence)
    has_culprit = len(groups) > 1 and innocence(groups[0]) < innocence(groups[1])
    if len(groups) > 1 and groups[0].state == STOPPED and groups[-1].state != STOPPED:
        has_culprit = True  # One of several
    largest = max(groups[MOST_GROUPS - 1 :], key=lambda it: it.count, default=None)
    groups = [*groups[: MOST_GROUPS - 1], *filter(None, [largest])]
    unheard = world_size - sum(group.count for group in groups)
    return Hang(number, max(overdue), groups, has_culprit, unheard)


def _state(answer: Standstill | None) -> str:
    if not answer:
        return SILENT
    return WAITING if answer.position.waits_in else STOPPED if answer.is_overdue else RUNNING


def _place(position: Position) -> object:
    """Under NCCL all hosts run on to the same line, so only their GPUs' collectives differ."""
    if collective := position.collective:
        return collective.name, collective.group, collective.number, str(collective.sizes)
    return position.stage, position.line, position.waits_in


def _group(state: str, ranks: list[int], position: Position | None) -> Group:
    runs = ([it for _, it in run] for _, run in groupby(enumerate(ranks), lambda it: it[1] - it[0]))
    ranges = [(run[0], run[-1]) for run in runs][:_MOST_RANGES]
    return Group(state, len(ranks), ranges, position)


def _is_routine(group: Group) -> bool:
    """DDP's own waits count as one place, since a broadcast lets some ranks through to the next."""
    if group.state != WAITING or not group.position or group.position.collective:
        return False
    return group.position.phase in (BACKWARD, *WAITS)


def _innocence(group: Group, in_routine: int) -> tuple[int, ...]:
    """Where all ranks wait, the odd ones out are the fewest, or else those that are ahead."""
    state, is_routine = (SILENT, STOPPED, WAITING, RUNNING).index(group.state), _is_routine(group)
    step = (group.position and group.position.step) or 0
    return (
        state,
        in_routine if is_routine else group.count,
        is_routine,
        group.count,
        -step * is_routine,
    )
