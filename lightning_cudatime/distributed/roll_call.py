"""Asks all ranks where they stand, through torch.distributed's store and without their loops.

Any rank that is overdue may call the roll, so that no one rank is needed. Each rank leaves its
position there at every tick, which is all that is known of it once it has fallen silent.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf
from typing import Any

import msgspec

from lightning_cudatime.analysis.hangs import RUNNING, judge
from lightning_cudatime.model.hangs import Hang, Standstill

RANKS_A_TICK = 256  # So many look into the store. With more, each looks less often.
_TICKS_TO_ANSWER, _SECONDS_TO_SPARE = 2, 2.5  # A tick may wait for the driver and for NVML.


@dataclass(frozen=True)
class _Call:
    number: int
    caller: int
    is_open: bool = True
    hang: Hang | None = None


_ANSWER = msgspec.json.Decoder(tuple[int, Standstill])  # With the number of the last call heard


class RollCall:
    def __init__(self, run_id: str, rank: int, world_size: int, tick_seconds: float) -> None:
        self._key, self._rank, self._size = f"lightning_cudatime/{run_id}/roll", rank, world_size
        self.seconds_to_answer = _TICKS_TO_ANSWER * tick_seconds + _SECONDS_TO_SPARE
        self._number, self._heard_at = 0, -inf

    def tick(
        self, store: Any, own: Standstill, now: float, has_moved: bool
    ) -> tuple[Hang | None, bool]:
        """The last hang, and whether this rank has just found it or its end. It may block.

        `has_moved` says whether this rank has gone on since it has known of that hang.
        """
        stored = store.get(self._key) if store.check([self._key]) else b""
        call = msgspec.json.decode(stored, type=_Call) if stored else _Call(0, -1, is_open=False)
        if call.number != self._number:
            self._number, self._heard_at = call.number, now
        self._answer(store, own)
        is_caller, waited = call.caller == self._rank, now - self._heard_at

        if call.hang and not call.hang.is_over:
            new = (
                replace(call, hang=replace(call.hang, is_over=True))
                if is_caller and has_moved
                else None
            )
        elif call.is_open and waited < 2 * self.seconds_to_answer:  # Or else its caller is gone.
            new = self._close(store, call, own, waited) if is_caller else None
        else:
            new = _Call(call.number + 1, self._rank) if own.is_overdue else None
        if new and store.compare_set(self._key, stored, data := msgspec.json.encode(new)) == data:
            if new.is_open:
                self._number, self._heard_at = new.number, now
                self._answer(store, own)
            return new.hang, bool(new.hang)
        return call.hang, False

    def _answer(self, store: Any, own: Standstill) -> None:
        store.set(f"{self._key}/{self._rank}", msgspec.json.encode((self._number, own)))

    def _close(self, store: Any, call: _Call, own: Standstill, waited: float) -> _Call | None:
        keys = {rank: f"{self._key}/{rank}" for rank in range(self._size)}
        if not store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if store.check([key])}
        last = dict(zip(keys, map(_ANSWER.decode, store.multi_get([*keys.values()])), strict=True))
        answers = {rank: state for rank, (number, state) in last.items() if number == call.number}
        silent = {
            rank: last[rank][1].position if rank in last else None
            for rank in range(self._size)
            if rank not in answers
        }
        if silent and waited < self.seconds_to_answer:
            return None
        hang = judge(call.number, answers, silent, self._size) if own.is_overdue else None
        is_settled = hang and all(group.state != RUNNING for group in hang.groups)
        if not is_settled and own.is_overdue and waited < self.seconds_to_answer / 2:
            return None  # Others may have come to stand only just now.
        return replace(call, is_open=False, hang=hang)
