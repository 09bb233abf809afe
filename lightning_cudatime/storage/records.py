"""What a rank's file holds. Times are in nanoseconds. These fields, and those of the classes that
they name, are the stored format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from lightning_cudatime._core import BINS
from lightning_cudatime.phases import WHOLE, Stage
from lightning_cudatime.statistics.rank_report import RankReport
from lightning_cudatime.statistics.windows import TimedStall
from lightning_cudatime.summarizing.summarize import OwnRun


@dataclass(frozen=True)
class Header:
    KIND: ClassVar[str] = "header"

    format: int
    id: str
    rank: int
    began: int  # Since 1970. All other times count from here.


@dataclass(frozen=True)
class Totals:
    """The rank's whole run so far. It replaces the earlier ones."""

    KIND: ClassVar[str] = "totals"

    own: OwnRun
    report: RankReport
    stalls: dict[str, list[TimedStall]]
    phase: str | None  # That the host is in
    since: int  # When an iteration last began or ended

    def __post_init__(self) -> None:
        for series in self.own.stages.values():
            bins = series.device[WHOLE].bins if WHOLE in series.device else Counter()
            if not all(0 <= index < BINS for index in bins):
                raise ValueError("a histogram has a bin that does not exist")


@dataclass(frozen=True)
class Blocks:
    """A stage's iterations over time, by column. They replace earlier blocks from `first[0]` on."""

    KIND: ClassVar[str] = "blocks"

    stage: Stage
    first: list[int]
    step: list[int]
    start: list[int]
    count: list[int]
    longest: list[int]
    sums: dict[str, list[int | None]]

    def __post_init__(self) -> None:
        columns = (self.first, self.step, self.start, self.count, self.longest)
        if len({*map(len, columns), *map(len, self.sums.values())}) > 1:
            raise ValueError("the columns differ in length")
        if WHOLE not in self.sums or min(self.count, default=0) < 1:
            raise ValueError("a block has no iterations")


class Span(NamedTuple):
    """One pass through a phase or a region, from the iteration's start on either clock."""

    column: int
    host_start: int
    host_end: int
    device_start: int
    device_end: int


@dataclass(frozen=True)
class MarkedIteration:
    index: int
    step: int
    start: int  # On the host
    lead: int  # How much later the device started it
    spans: list[int]  # The fields of one after another
    calls: list[tuple[int, int, int]]  # A payer, a column and a length

    def each_span(self) -> Iterator[Span]:
        return map(Span, *[iter(self.spans)] * len(Span._fields))


@dataclass(frozen=True)
class Marks:
    KIND: ClassVar[str] = "marks"

    stage: Stage
    columns: list[str]
    payers: list[str]
    kept: list[int]  # The indexes that still count, of this record and of earlier ones
    iterations: list[MarkedIteration]


Record = Header | Totals | Blocks | Marks
