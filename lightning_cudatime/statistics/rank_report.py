"""What a rank tells the others about itself. It is short, whatever the run's length."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final, get_args

import msgspec

from lightning_cudatime.marks.cores import Cores
from lightning_cudatime.phases import Quantity
from lightning_cudatime.statistics.unsteady import Unsteady
from lightning_cudatime.summary import NOT_RECORDED, Card, HostCost, Input, LoaderStart, Window

QUANTITIES: Final[tuple[Quantity, ...]] = get_args(Quantity)


@dataclass(frozen=True)
class Work:
    batches: int
    amounts: dict[Quantity, float]  # Those that are known for every batch

    @classmethod
    def total(cls, parts: Iterable[Work]) -> Work:
        parts = [part for part in parts if part.batches]
        known = [name for name in QUANTITIES if parts and all(name in p.amounts for p in parts)]
        amounts = {name: sum(part.amounts[name] for part in parts) for name in known}
        return cls(sum(part.batches for part in parts), amounts)


@dataclass(frozen=True)
class StageReport:
    """Sums since the run began, in nanoseconds by phase."""

    iterations: int
    dropped: int
    device: dict[str, int]
    host: dict[str, int]
    unsteady: Unsteady
    noise: dict[str, float]  # Of the steady means
    loader_start: LoaderStart
    host_costs: list[HostCost]
    work: Work
    steady_work: Work
    input: Input
    steady: Window | None
    recent: Window | None
    gpu_busy: float | None = None
    gpu_busy_reason: str | None = NOT_RECORDED


@dataclass(frozen=True)
class RankReport:
    rank: int
    host: str
    device: str
    cores: Cores
    age: int  # Of the run, when this was made
    peak_flops: int | None
    hider_of_waits: str | None
    missed_regions: int
    stages: dict[str, StageReport]
    failures: dict[str, str] = field(default_factory=dict)  # Causes, by the part of the timer
    card: Card | None = None


PackedReport = bytes | memoryview
NO_REPORT: Final = b"null"

_DECODER = msgspec.json.Decoder(RankReport | None)


def pack_report(report: RankReport) -> bytes:
    return msgspec.json.encode(report)


def unpack_reports(packed: Iterable[PackedReport]) -> Iterator[RankReport]:
    """One by one, so that whoever reads them does the work."""
    return filter(None, map(_DECODER.decode, packed))
