"""What a run is called and where it is saved, which all ranks must agree on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_cudatime.failures import Fuse
from lightning_cudatime.storage.names import new_run_id
from lightning_cudatime.summary import Method


class Destination(NamedTuple):
    method: Method
    run_id: str
    dirpath: str | None


def agree_on_destination(
    method: Method,
    rank: int,
    dirpath: str | None,
    broadcast: Callable[[Any], Any],
    find_directory: Callable[[], str | None] | None = None,
) -> Destination:
    """It is one broadcast, so every rank must call it.

    Only rank 0's logger knows its directory. A `dirpath` is each rank's own, and may differ.
    """
    directory = None
    if rank == 0 and not dirpath and find_directory:
        directory = Fuse("finding the logger's directory", rank).run(find_directory)
    own = new_run_id(method), directory
    run_id, directory = Fuse("agreeing on the run folder", rank).run(broadcast, own) or own
    return Destination(method, run_id, dirpath or (directory and f"{directory}/cudatime/{run_id}"))
