"""A summary as JSON, and back."""

import json
from io import BytesIO

import msgspec

from lightning_cudatime.model.phases import ITERATION
from lightning_cudatime.model.schema import Summary
from lightning_cudatime.storage import documents
from lightning_cudatime.storage.files import File, ForeignFileError, refuse_archive

MOST_SUMMARY_MIB = 256  # A rank takes about 5 kB.
_MOST_RANKS_TO_INDENT = 64  # Nobody reads more by eye.
_MOST_BYTES_TO_PARSE_UNSEEN = 1 << 20  # Parsed JSON can take fifty times its size.


def is_ours(data: bytes) -> bool:
    """By one field's name, without parsing."""
    return '"sees_all_waits"' in data.decode(json.detect_encoding(data), "replace")


def as_json(summary: Summary) -> str:
    text = json.dumps(summary, default=vars)
    # json's own indenting is written in Python, and is many times slower.
    return (
        msgspec.json.format(text, indent=1) if summary.world_size <= _MOST_RANKS_TO_INDENT else text
    )


def read_summary(file: File) -> Summary:
    with file.blamed():
        data = file.read(MOST_SUMMARY_MIB)
        if not data.startswith(b"{"):
            refuse_archive(BytesIO(data))
        if len(data) > _MOST_BYTES_TO_PARSE_UNSEEN and not is_ours(data):
            raise ForeignFileError(file, "it was not written by lightning-cudatime")
        documents.check_format(document := documents.parse(data))
        return checked(documents.convert(document, Summary))


def checked(summary: Summary) -> Summary:
    """Beyond its types, reports rely on this much. Raises ValueError."""
    for part in ("wall", "startup", "other"):
        if part not in summary.run:
            raise ValueError(f"it is damaged: `run` has no `{part}`")
    if summary.world_size < 1:
        raise ValueError(f"it is damaged: `world_size` is {summary.world_size}")
    for name, stage in summary.stages.items():
        if stage.iterations and ITERATION not in stage.phases:
            raise ValueError(f"it is damaged: the stage {name} has no {ITERATION}")
        rows = {row.rank: row.stages[name] for row in summary.ranks if name in row.stages}
        for cost in stage.host_costs:
            if not (row := rows.get(cost.rank)) or row.iterations + row.dropped < 1:
                raise ValueError(f"it is damaged: rank {cost.rank} has costs, but no iterations")
    return summary
