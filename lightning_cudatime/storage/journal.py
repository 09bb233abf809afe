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
        appends = room > 0 and self._folder.is_local
        if not appends:
            self._saved = {}
        data = b"".join(map(frame, self._records(totals)))
        if appends:
            self._folder.append(self._name, data)
            self._room = room - len(data)
        else:
            self._folder.replace(self._name, frame(self._header) + data)
            self._room = max(_LEAST_BYTES_TO_REWRITE - len(data), len(data))

    def _records(self, totals: Totals) -> Iterator[Record]:
        yield totals
        for stage in totals.own.stages:
            known = self._saved.get(stage, 0)
            news = self._recorder.trail(stage, known)
            self._saved[stage] = news.count
            if news.count > known:
                yield self._blocks(cast(Stage, stage), news)
                yield self._marks(cast(Stage, stage), news)

    def _blocks(self, stage: Stage, news: _core.TrailPart) -> Blocks:
        blocks = news.blocks
        return Blocks(
            stage=stage,
            first=[block.first for block in blocks],
            step=[block.step for block in blocks],
            start=[block.start for block in blocks],
            count=[block.count for block in blocks],
            longest=[block.longest for block in blocks],
            sums={self._column_names[column]: sums for column, sums in news.sums.items()},
        )

    def _marks(self, stage: Stage, news: _core.TrailPart) -> Marks:
        iterations = [
            MarkedIteration(it.index, it.step, it.start, it.lead, it.spans, it.calls)
            for it in news.iterations
        ]
        payers = [payer.name for payer in self._payers()]
        return Marks(stage, list(self._column_names), payers, news.kept, iterations)
