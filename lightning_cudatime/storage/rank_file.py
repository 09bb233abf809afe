"""Reads one rank's file. Every record's checksum is checked, but only those needed are parsed."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple, TypeVar

from lightning_cudatime.phases import NAMES
from lightning_cudatime.storage import documents, names
from lightning_cudatime.storage.files import File
from lightning_cudatime.storage.framing import unframe
from lightning_cudatime.storage.records import Blocks, Header, Marks, Record, Span, Totals

R = TypeVar("R", bound=Record)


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
    totals: Totals
    is_torn: bool

    @classmethod
    def read(cls, file: File) -> RankFile | None:
        """None if it was cut short before its first totals."""
        with file.blamed():
            header, lines, is_torn = _scan(file, Totals.KIND)
            if not (header and lines):
                return None
            totals = _decode(lines[-1], Totals)
            own = totals.own
            if file.name != names.rank_file(header.id, header.rank):
                raise ValueError(f"it holds rank {header.rank} of the run {header.id}")
            if not 0 <= header.rank == own.rank == totals.report.rank < own.world_size:
                raise ValueError("it is damaged: its records disagree on their rank")
            if not 0 <= header.began + own.wall < 1 << 63:
                raise ValueError("it is damaged: the time of its last save is no date")
            return cls(file, header, totals, is_torn)

    @property
    def rank(self) -> int:
        return self.header.rank

    @property
    def saved_at(self) -> datetime:
        return datetime.fromtimestamp(
            (self.header.began + self.totals.own.wall) / 1e9, timezone.utc
        )

    def blocks(self) -> dict[str, list[Block]]:
        stages: dict[str, list[Block]] = defaultdict(list)
        for record in self._records(Blocks):
            blocks = stages[record.stage]
            del blocks[bisect_left(blocks, record.first[0], key=lambda block: block.first) :]
            sums = [
                {name: it for name, it in zip(record.sums, row, strict=True) if it is not None}
                for row in zip(*record.sums.values(), strict=True)
            ]
            columns = record.first, record.step, record.start, record.count, record.longest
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
        with self.file.blamed():
            for record in stages.values():
                _check_marks(record)
        return stages

    def _records(self, kind: type[R]) -> list[R]:
        with self.file.blamed():
            return [_decode(line, kind) for line in _scan(self.file, kind.KIND)[1]]


def _scan(file: File, wanted: str) -> tuple[Header | None, list[bytes], bool]:
    """The header, the lines of one kind, and whether the last record is torn."""
    header, lines = None, []
    with file.open() as stream:
        try:
            for kind, line in unframe(stream):
                if header is None:
                    documents.check_format(document := documents.parse(line))
                    header = documents.convert(document, Header)
                elif kind == wanted:
                    lines.append(line)
        except EOFError:
            return header, lines, True
    return header, lines, False


def _decode(line: bytes, kind: type[R]) -> R:
    return documents.convert(documents.parse(line), kind)


def _check_marks(marks: Marks) -> None:
    columns, payers = set(range(len(marks.columns))), set(range(len(marks.payers)))
    phases = {column for column in columns if marks.columns[column] in NAMES}
    for iteration in marks.iterations:
        its_columns = set(iteration.spans[:: len(Span._fields)])
        if (
            len(iteration.spans) % len(Span._fields)
            or not (its_columns <= columns and its_columns & phases)
            or not {payer for payer, _, _ in iteration.calls} <= payers
        ):
            raise ValueError(f"it is damaged: iteration {iteration.index} has unknown marks")
