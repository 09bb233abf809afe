"""Carries snapshots to rank 0 through torch.distributed's store: no collective, no file."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec

from lightning_cudatime.measure import torch_internals
from lightning_cudatime.model.schema import RankSnapshot

_DECODER = msgspec.json.Decoder(RankSnapshot | None)


def encode(snapshot: RankSnapshot | None) -> bytes:
    """A few kilobytes, whatever the run's length."""
    return msgspec.json.encode(snapshot and replace(snapshot, totals={}, stalls={}, outside=[]))


def decode(encoded: Iterable[bytes | memoryview]) -> list[RankSnapshot]:
    return list(filter(None, map(_DECODER.decode, encoded)))


class Exchange:
    """Its methods use the network, and so may block."""

    def __init__(self, run_id: str, world_size: int) -> None:
        self._keys = [f"lightning_cudatime/{run_id}/{rank}" for rank in range(world_size)]
        self.latest: list[RankSnapshot] = []  # Of each other rank that has sent one

    def send(self, snapshot: RankSnapshot) -> None:
        if self._store is not None:
            self._store.set(self._keys[snapshot.rank], encode(snapshot))

    def receive(self) -> None:
        if self._store is None:
            return
        keys = self._keys[1:]
        if not self._store.check(keys):  # To get a missing key is to wait for it.
            keys = [key for key in keys if self._store.check([key])]
        self.latest = decode(self._store.multi_get(keys)) if keys else []

    @cached_property
    def _store(self) -> Any:
        return torch_internals.own_store_connection()
