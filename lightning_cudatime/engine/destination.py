"""What a run is called and where it is saved, which all ranks must agree on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_cudatime.marks.instruments import Place
from lightning_cudatime.storage.names import new_run_id
from lightning_cudatime.summary import Method


class Destination(NamedTuple):
    method: Method
    run_id: str
    dirpath: str | None


def agree_on_destination(
    method: Method,
    place: Place,
    dirpath: str | None,
    broadcast: Callable[[Any], Any],
    find_directory: Callable[[], str | None] | None = None,
) -> Destination:
    """It is one broadcast, so every rank must call it.

    Only rank 0's logger knows its directory. A `dirpath` is each rank's own, and may differ.
    """
    directory = None
    if place.rank == 0 and not dirpath and find_directory:
        directory = place.fuses.fuse("finding the logger's directory").run(find_directory)
    own = new_run_id(method), directory
    run_id, directory = place.fuses.fuse("agreeing on the run folder").run(broadcast, own) or own
    return Destination(method, run_id, dirpath or (directory and f"{directory}/cudatime/{run_id}"))
