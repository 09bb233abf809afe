"""A summary as JSON, and back."""

import json
from os import SEEK_END
from typing import get_args

from lightning_cudatime.phases import WHOLE, Stage
from lightning_cudatime.storage import documents
from lightning_cudatime.storage.files import File
from lightning_cudatime.summary import Summary

MOST_SUMMARY_MIB = 256  # A rank takes about 5 kB.
_MOST_RANKS_TO_INDENT = 64  # Nobody reads more by eye, and indenting is many times slower.


def as_json(summary: Summary) -> str:
    indent = 1 if summary.world_size <= _MOST_RANKS_TO_INDENT else None
    return json.dumps(summary, default=vars, indent=indent)


def read_summary(file: File) -> Summary:
    with file.blamed(), file.open() as stream:
        if (size := stream.seek(0, SEEK_END)) > MOST_SUMMARY_MIB << 20:
            raise ValueError(f"it is past the limit of {MOST_SUMMARY_MIB} MiB")
        stream.seek(0)
        document = documents.parse(stream.read(size))
        documents.check_format(document)
        return checked(documents.convert(document, Summary))


def checked(summary: Summary) -> Summary:
    """Beyond its types, reports rely on this much. Raises ValueError."""
    if "wall" not in summary.run:
        raise ValueError("it is damaged: `run` has no `wall`")
    if summary.world_size < 1:
        raise ValueError(f"it is damaged: `world_size` is {summary.world_size}")
    for name, stage in summary.stages.items():
        if name not in get_args(Stage):
            raise ValueError(f"it is damaged: {name!r} is not a stage")
        if stage.iterations and WHOLE not in stage.phases:
            raise ValueError(f"it is damaged: the stage {name} has no {WHOLE}")
        rows = {row.rank: row.stages[name] for row in summary.ranks if name in row.stages}
        for cost in stage.host_costs:
            if not (row := rows.get(cost.rank)) or row.iterations + row.dropped < 1:
                raise ValueError(f"it is damaged: rank {cost.rank} has costs, but no iterations")
    return summary
