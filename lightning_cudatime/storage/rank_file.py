"""Reads one rank's file. Every record's checksum is checked, but only those needed are parsed."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple, TypeVar

from lightning_cudatime.errors import BadFileError
from lightning_cudatime.model.phases import ITERATION, REGION_PREFIX
from lightning_cudatime.model.schema import (
    BINS,
    RECORD_KINDS,
    Blocks,
    Header,
    MarkedIteration,
    Marks,
    RankSnapshot,
    Tracks,
)
from lightning_cudatime.storage import documents, names, records
from lightning_cudatime.storage.files import File

R = TypeVar("R")


class Span(NamedTuple):
    """One pass through a phase or a region, from the iteration's start on either clock."""

    column: int
    host_start: int
    host_end: int
    device_start: int
    device_end: int


def spans_of(iteration: MarkedIteration) -> list[Span]:
    return list(map(Span, *[iter(iteration.spans)] * len(Span._fields)))


class Block(NamedTuple):
    """Consecutive iterations. `step` and `start` are those of the first."""

    first: int
    step: int
    start: int
    iterations: int
    longest: int
    sums: dict[str, int]


@dataclass(frozen=True)
class RankFile:
    file: File
    header: Header
    snapshot: RankSnapshot
    is_torn: bool

    @classmethod
    def read(cls, file: File) -> RankFile | None:
        """None if it was cut short before its first snapshot."""
        with file.blamed():
            header, lines, is_torn = _scan(file, RankSnapshot)
            if not (header and lines):
                return None
            snapshot = records.decode(lines[-1], RankSnapshot)
            if file.name != names.rank_file(header.id, header.rank):
                raise ValueError(f"it holds rank {header.rank} of the run {header.id}")
            if not 0 <= header.rank == snapshot.rank < snapshot.world_size:
                raise ValueError("it is damaged: its records disagree on their rank")
            if not 0 <= header.began + snapshot.wall < 1 << 63:
                raise ValueError("it is damaged: the time of its last save is no date")
            wholes = (totals.device.get(ITERATION) for totals in snapshot.totals.values())
            bins = (it for whole in wholes if whole for it in whole.bins.items())
            if not all(0 <= index < BINS and count > 0 for index, count in bins):
                raise ValueError("it is damaged: a histogram has a bin that does not exist")
            return cls(file, header, snapshot, is_torn)

    @property
    def rank(self) -> int:
        return self.header.rank

    @property
    def saved_at(self) -> datetime:
        return datetime.fromtimestamp((self.header.began + self.snapshot.wall) / 1e9, timezone.utc)

    def blocks(self) -> dict[str, list[Block]]:
        stages: dict[str, list[Block]] = defaultdict(list)
        for record in self._records(Blocks):
            columns = record.first, record.step, record.start, record.count, record.longest
            if len({*map(len, columns), *map(len, record.sums.values())}) > 1:
                raise BadFileError(self.file, "it is damaged: the blocks' columns differ in length")
            if ITERATION not in record.sums or min(record.count, default=0) < 1:
                raise BadFileError(self.file, "it is damaged: a block has no iterations")
            blocks = stages[record.stage]
            del blocks[bisect_left(blocks, record.first[0], key=lambda block: block.first) :]
            sums = [
                {name: it for name, it in zip(record.sums, row, strict=True) if it is not None}
                for row in zip(*record.sums.values(), strict=True)
            ]
            blocks += map(Block, *columns, sums)
        return dict(stages)

    def marks(self) -> dict[str, Marks]:
        """One record for each stage, with all the iterations that are kept."""
        stages: dict[str, Marks] = {}
        for record in self._records(Marks):
            if earlier := stages.get(record.stage):
                kept = set(record.kept)
                record.iterations[:0] = [it for it in earlier.iterations if it.index in kept]
            stages[record.stage] = record
        for record in stages.values():
            _check_marks(self.file, record)
        return stages

    def tracks(self) -> dict[str, list[tuple[int, float]]]:
        points: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for record in self._records(Tracks):
            for name, its in record.points.items():
                points[name] += its
        return dict(points)

    def _records(self, kind: type[R]) -> list[R]:
        with self.file.blamed():
            return [records.decode(line, kind) for line in _scan(self.file, kind)[1]]


def _scan(file: File, wanted: type) -> tuple[Header | None, list[bytes], bool]:
    """The header, the lines of one kind, and whether the last record is torn."""
    header, lines = None, []
    try:
        for kind, line in records.lines(file.read(records.MOST_FILE_MIB)):
            if header is None:
                documents.check_format(document := documents.parse(line))
                header = documents.convert(document, Header)
            elif kind == RECORD_KINDS[wanted]:
                lines.append(line)
    except EOFError:
        return header, lines, True
    return header, lines, False


def _check_marks(file: File, marks: Marks) -> None:
    columns, callees = set(range(len(marks.columns))), set(range(len(marks.payers)))
    phases = {it for it in columns if not marks.columns[it].startswith(REGION_PREFIX)}
    for iteration in marks.iterations:
        its_columns = set(iteration.spans[:: len(Span._fields)])
        if (
            len(iteration.spans) % len(Span._fields)
            or not (its_columns <= columns and its_columns & phases)
            or not {callee for callee, _, _ in iteration.calls} <= callees
        ):
            raise BadFileError(
                file, f"it is damaged: iteration {iteration.index} has unknown marks"
            )
