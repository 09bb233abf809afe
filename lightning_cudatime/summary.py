"""What a run has measured, as plain data. Times are in seconds. docs/summary.md has each field."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Final, Literal, NamedTuple

FORMAT: Final = 1

PayerKind = Literal[
    "callback",
    "progress_bar",
    "checkpoint",
    "module",
    "logger",
    "garbage_collection",
    "loader_start",
    "sanity_check",
    "wait",
]


class Payer(NamedTuple):
    """Something that the host spends time on."""

    kind: PayerKind
    name: str


@dataclass(frozen=True)
class HostCost:
    """One rank's host time in one payer's calls, without other payers' calls inside them."""

    kind: PayerKind
    name: str
    during: str  # A phase; outside the iterations, "startup" or "other"
    rank: int
    calls: int
    sum: float
    max: float


@dataclass(frozen=True)
class Distribution:
    """A phase or a region, over the measured iterations of all ranks."""

    mean: float
    sum: float
    min: float
    max: float
    p50: float
    p95: float
    p99: float
    steady_mean: float  # Without the warm-up and the start of loaders
    host_mean: float  # On the host's clock


@dataclass(frozen=True)
class WarmUp:
    iterations: int  # On all ranks together
    sum: float
    excess: float  # How much longer they took than steady ones, on the rank that lost most


@dataclass(frozen=True)
class LoaderStart:
    """On the rank on which it took longest."""

    rank: int
    outside_iterations: float
    inside_iterations: float


@dataclass(frozen=True)
class Throughput:
    """Over all ranks. None where the amount of work is not known."""

    samples_per_second: float | None
    tokens_per_second: float | None
    flops_per_second: float | None
    mfu: float | None


@dataclass(frozen=True)
class StageSummary:
    iterations: int
    dropped: int
    phases: dict[str, Distribution]
    regions: dict[str, Distribution]
    host_costs: list[HostCost]
    warm_up: WarmUp
    loader_start: LoaderStart
    throughput: Throughput
    steady_throughput: Throughput


@dataclass(frozen=True)
class RankStage:
    """One rank's mean iteration, by phase."""

    iterations: int
    dropped: int
    device_clock: dict[str, float]
    host_clock: dict[str, float]


@dataclass(frozen=True)
class RankRow:
    rank: int
    host: str
    device: str
    stages: dict[str, RankStage]


@dataclass(frozen=True)
class Summary:
    """One call of `fit`, `validate`, `test` or `predict`."""

    format: int
    clock: Literal["cuda", "host"]
    world_size: int
    sees_all_waits: bool
    run: dict[str, float]
    outside_iterations: list[HostCost]
    stages: dict[str, StageSummary]
    ranks: list[RankRow]
    notes: list[str]
    findings: list[dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        """The document that `summary.json` holds."""
        return asdict(self)
