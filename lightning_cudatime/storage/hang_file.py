"""The file in which a rank that hangs leaves its stacks, its workers and its last collectives."""

from __future__ import annotations

from dataclasses import replace

import msgspec

from lightning_cudatime.model.hangs import HangFile
from lightning_cudatime.model.phases import SECONDS
from lightning_cudatime.model.schema import RankSnapshot
from lightning_cudatime.storage import documents, names
from lightning_cudatime.storage.files import File
from lightning_cudatime.storage.run_folder import RunFolder

_MOST_MIB = 16
_SECONDS_TO_SAVE = 2.0


def write_hang_file(folder: RunFolder, run_id: str, rank: int, details: HangFile) -> None:
    text = msgspec.json.format(msgspec.json.encode(details), indent=1)
    folder.replace(names.hang_file(run_id, rank), text)


def with_later_hang(snapshot: RankSnapshot, file: File) -> RankSnapshot:
    """A rank that was killed before its next save has its hang only in that file."""
    with file.blamed():
        details = documents.convert(documents.parse(file.read(_MOST_MIB)), HangFile)
    known = snapshot.hangs or []
    numbers = {hang.number for hang in known}
    if not details.hang or details.hang.number in numbers or snapshot.status == "finished":
        return snapshot
    # If the rank has gone on since, it has saved again.
    is_over = (
        snapshot.status == "running" and snapshot.wall * SECONDS > details.age + _SECONDS_TO_SAVE
    )
    wall = max(snapshot.wall, round(details.age / SECONDS))
    return replace(snapshot, wall=wall, hangs=[*known, replace(details.hang, is_over=is_over)])
