"""Keeps one rank's file up to date with its recorder, and within bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from time import time_ns
from typing import cast

from lightning_cudatime import _core
from lightning_cudatime.phases import Stage
from lightning_cudatime.storage import names
from lightning_cudatime.storage.framing import frame
from lightning_cudatime.storage.records import (
    Blocks,
    Header,
    MarkedIteration,
    Marks,
    Record,
    Totals,
)
from lightning_cudatime.storage.run_folder import RunFolder
from lightning_cudatime.summary import FORMAT, Payer

# Appended records outdate earlier ones. Past this size, and twice the size that it was written
# anew with, the file is written anew without those.
_LEAST_BYTES_TO_REWRITE = 1 << 19


class Journal:
    def __init__(
        self,
        folder: RunFolder,
        recorder: _core.Recorder,
        run_id: str,
        rank: int,
        column_names: Sequence[str],
        payers: Callable[[], Sequence[Payer]],
    ) -> None:
        self._folder = folder
        self._recorder = recorder
        self._column_names = column_names
        self._payers = payers
        self._name = names.rank_file(run_id, rank)
        self._header = Header(FORMAT, run_id, rank, time_ns() - recorder.age())
        self._saved: dict[str, int] = {}  # Iterations, by stage
        self._room = 0

    def save(self, totals: Totals) -> None:
        # No room is left after a failure, so nothing is appended to a torn record.
        room, self._room = self._room, 0
        if room > 0 and self._folder.can_append:
            data = b"".join(map(frame, self._records(totals)))
            self._folder.append(self._name, data)
            self._room = room - len(data)
        else:
            self._saved = {}
            data = b"".join(map(frame, [self._header, *self._records(totals)]))
            self._folder.replace(self._name, data)
            self._room = max(_LEAST_BYTES_TO_REWRITE - len(data), len(data))

    def _records(self, totals: Totals) -> Iterator[Record]:
        yield totals
        for stage in totals.own.stages:
            news = self._recorder.trail(stage, self._saved.get(stage, 0))
            self._saved[stage] = news.count
            if blocks := news.blocks:
                yield self._blocks(cast(Stage, stage), blocks)
                yield self._marks(cast(Stage, stage), news)

    def _blocks(self, stage: Stage, blocks: Sequence[_core.Block]) -> Blocks:
        sums = [block.sum for block in blocks]
        return Blocks(
            stage=stage,
            first=[block.first for block in blocks],
            step=[block.step for block in blocks],
            start=[block.start for block in blocks],
            count=[block.count for block in blocks],
            longest=[block.longest for block in blocks],
            sums={
                self._column_names[column]: [times.get(column) for times in sums]
                for column in sorted(set().union(*sums))
            },
        )

    def _marks(self, stage: Stage, news: _core.TrailPart) -> Marks:
        iterations = [
            MarkedIteration(it.index, it.step, it.start, it.lead, it.spans, it.calls)
            for it in news.iterations
        ]
        payers = [payer.name for payer in self._payers()]
        return Marks(stage, list(self._column_names), payers, news.kept, iterations)
