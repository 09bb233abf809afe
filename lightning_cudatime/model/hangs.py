"""Where the ranks of a job that hangs stand. It is stored, so the rules of schema.py hold."""

from __future__ import annotations

from dataclasses import dataclass

from lightning_cudatime.model.stacks import Line


@dataclass(frozen=True)
class Collective:
    name: str
    group: str
    number: int  # In that group
    sizes: list[list[int]]
    is_done: bool


@dataclass(frozen=True)
class Position:
    stage: str | None  # None between loops
    step: int | None  # None before the first
    phase: str | None = None
    line: Line | None = None  # The user's innermost, or else the library's that says most
    is_users: bool = False
    callee: str | None = None
    waits_in: str | None = None  # A collective, if it only waits for other ranks
    is_in_a_worker: bool = False  # Whose line it then is
    holds_the_gil: bool = False  # Only stored runs of earlier releases know it.
    gpu_is_working: bool | None = None
    collective: Collective | None = None  # The oldest that its GPU has not finished
    host: str | None = None
    process: int | None = None


@dataclass(frozen=True)
class Standstill:
    """How long one rank has made no progress, which may be no time at all."""

    position: Position
    seconds: float
    is_overdue: bool


@dataclass(frozen=True)
class Group:
    """Ranks that stand in one place."""

    state: str  # "stopped", "waiting", "running" or "silent"
    count: int
    ranks: list[tuple[int, int]]  # The first and last of each of their first few ranges
    position: Position | None  # Of the first of them. If that is silent, the last that it sent.


@dataclass(frozen=True)
class Hang:
    number: int
    seconds: float
    groups: list[Group]  # The smallest few and the largest, with any culprit first
    has_culprit: bool
    unheard: int = 0  # How many ranks could not be asked, or are in no group
    is_over: bool = False


@dataclass(frozen=True)
class Worker:
    process: int
    status: str  # As the system has it, such as "sleeping" or "disk-sleep"
    seconds: float | None  # That it has been at one batch, if that is long
    stack: list[str]


@dataclass(frozen=True)
class HangFile:
    """All that one rank has found. In each stack, the innermost frame comes last."""

    age: float  # Of the rank's run
    hang: Hang | None
    standstill: Standstill
    threads: dict[str, list[str]]
    workers: list[Worker]
    collectives: list[Collective]  # Its last, from torch's Flight Recorder
