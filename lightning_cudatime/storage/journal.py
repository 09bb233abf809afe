"""Keeps one rank's file up to date with its recorder, and within bounds."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from time import time_ns
from typing import TYPE_CHECKING, Any

import msgspec

from lightning_cudatime.model.schema import (
    FORMAT,
    Blocks,
    Header,
    MarkedIteration,
    Marks,
    RankSnapshot,
    Tracks,
)
from lightning_cudatime.storage import names, records
from lightning_cudatime.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from lightning_cudatime._core import Recorder

# Appended records outdate earlier ones. Past this size, and twice the size that it was written
# anew with, the file is written anew without those.
_LEAST_BYTES_TO_REWRITE = 1 << 19

_raw: Any = msgspec.Raw  # For a list that the core has already written as JSON


class Journal:
    def __init__(
        self,
        folder: RunFolder,
        recorder: Recorder,
        column_names: Sequence[str],
        callees: Collection[tuple[str, str]],
    ) -> None:
        """The last two grow as the run goes on."""
        self._folder, self._recorder = folder, recorder
        self._column_names, self._callees = column_names, callees
        self._began = time_ns() - recorder.age()
        self._saved: dict[str, int] = {}  # Iterations, by stage
        self._tracked: dict[str, int] = {}  # The time of each gauge's last saved reading
        self._room = 0

    def save(self, snapshot: RankSnapshot, tracks: Tracks) -> None:
        # No room is left after a failure, so nothing is appended to a torn record.
        room, self._room = self._room, 0
        appends = room > 0 and self._folder.is_a_disk
        if not appends:
            self._saved, self._tracked = {}, {}
        name = names.rank_file(snapshot.id, snapshot.rank)
        news = [snapshot, *self._news(snapshot.stages), *self._new_readings(tracks)]
        data = b"".join(map(records.encode, news))
        if appends:
            self._folder.append(name, data)
            self._room = room - len(data)
        else:
            header = Header(FORMAT, snapshot.id, snapshot.rank, self._began)
            self._folder.replace(name, records.encode(header) + data)
            self._room = max(_LEAST_BYTES_TO_REWRITE - len(data), len(data))

    def _new_readings(self, tracks: Tracks) -> Iterator[Tracks]:
        new = {
            name: points
            for name, its in tracks.points.items()
            if (points := [it for it in its if it[0] > self._tracked.get(name, -1)])
        }
        self._tracked |= {name: points[-1][0] for name, points in new.items()}
        if new:
            yield Tracks(new)

    def _news(self, stages: Collection[str]) -> Iterator[Blocks | Marks]:
        for stage in stages:
            known = self._saved.get(stage, 0)
            self._saved[stage], (lists, sums), marked, kept = self._recorder.log_since(stage, known)
            if self._saved[stage] > known:
                columns, callees = list(self._column_names), [it for _, it in list(self._callees)]
                first, step, start, count, longest = map(_raw, lists)
                by_name = {columns[column]: _raw(it) for column, it in sums.items()}
                yield Blocks(stage, first, step, start, count, longest, by_name)
                iterations = [MarkedIteration(*it[:4], _raw(it[4]), _raw(it[5])) for it in marked]
                yield Marks(stage, columns, callees, kept, iterations)
