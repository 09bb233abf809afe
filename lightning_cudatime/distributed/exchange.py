"""Carries snapshots and orders through torch.distributed's store: no collective, no file."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec

from lightning_cudatime.distributed.roll_call import RANKS_A_TICK
from lightning_cudatime.measure import torch_internals
from lightning_cudatime.model.schema import RankSnapshot
from lightning_cudatime.model.traces import Order

_DECODER = msgspec.json.Decoder(RankSnapshot | None)
_NOTICE_DECODER = msgspec.json.Decoder(tuple[list[int], Order | None])


def encode(snapshot: RankSnapshot | None) -> bytes:
    """A few kilobytes, whatever the run's length."""
    return msgspec.json.encode(snapshot and replace(snapshot, totals={}, stalls={}, outside=[]))


def decode(encoded: Iterable[bytes | memoryview]) -> list[RankSnapshot]:
    return list(filter(None, map(_DECODER.decode, encoded)))


class Exchange:
    """Its methods use the network, and so may block."""

    def __init__(self, run_id: str, world_size: int) -> None:
        self._keys = [f"lightning_cudatime/{run_id}/{rank}" for rank in range(world_size)]
        self._notice = f"lightning_cudatime/{run_id}/notice"
        self.ticks_between_looks = 1 + world_size // RANKS_A_TICK
        self.latest: list[RankSnapshot] = []  # Of each other rank that has sent one

    def send(self, snapshot: RankSnapshot) -> None:
        if self.store is not None:
            self.store.set(self._keys[snapshot.rank], encode(snapshot))

    def receive(self) -> None:
        if self.store is None:
            return
        keys = self._keys[1:]
        if not self.store.check(keys):  # To get a missing key is to wait for it.
            keys = [key for key in keys if self.store.check([key])]
        self.latest = decode(self.store.multi_get(keys)) if keys else []

    def post_notice(self, named_ranks: list[int], order: Order | None) -> None:
        """From rank 0 to all others: which ranks the findings name, and what is to be traced."""
        if self.store is not None:
            self.store.set(self._notice, msgspec.json.encode((named_ranks, order)))

    def read_notice(self) -> tuple[list[int], Order | None]:
        if self.store is None or not self.store.check([self._notice]):
            return [], None
        return _NOTICE_DECODER.decode(self.store.get(self._notice))

    @cached_property
    def store(self) -> Any:
        return torch_internals.own_store_connection()
