"""Starts a run on all ranks or on none, since a rank without one would miss the meetings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

from lightning_cudatime.failures import FuseBox
from lightning_cudatime.ranks.collectives import Collectives, has_process_group
from lightning_cudatime.summary import Status


class _Closable(Protocol):
    def close(self, status: Status, *, prints: bool) -> object: ...


R = TypeVar("R", bound=_Closable)


def start_on_all_ranks(
    start: Callable[[], R], device: torch.device, *, has_peers: bool = True
) -> R | None:
    fuses = FuseBox(rank=None)
    fuse = fuses.fuse("starting")
    run = fuse.run(start)
    if has_peers and has_process_group():
        agree = fuses.fuse("agreeing to start").protect(Collectives(device).holds_on_any)
        if agree(run is None) and run:  # The rank that failed has said why.
            fuse.run(run.close, "interrupted", prints=False)
            return None
    return run
