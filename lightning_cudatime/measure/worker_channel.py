"""How a rank and its loaders' workers talk: a pair of sockets without a name, and so no file.

Neither side ever waits. A message that finds no room is dropped.
"""

from __future__ import annotations

import socket
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from lightning_cudatime.measure.memory import WorkerMemory
from lightning_cudatime.model.stacks import NO_SAMPLES, Frame, Samples

_ROOM_BYTES = 1 << 20  # Linux grants about 400 kB of that.


class Report(msgspec.Struct, tag=True):
    """What one worker has done since its last. Sampled batches are only in `samples`."""

    stage: str
    batches: int = 0
    wall: float = 0.0
    cpu: float = 0.0
    core_wait: float = 0.0
    regions: dict[str, float] = {}
    process_cpu: float = 0.0  # With the time between batches, in which they are sent
    samples: Samples = NO_SAMPLES


class State(msgspec.Struct, tag=True):
    """How one worker is at present."""

    process: int
    memory: WorkerMemory | None
    stuck_for: float | None = None  # Seconds, if it has been at one batch for long
    frames: tuple[Frame, ...] = ()  # Where it then is


class Failure(msgspec.Struct, tag=True):
    cause: str


Message = Report | State | Failure

_DECODER = msgspec.msgpack.Decoder(Message)


class Channel:
    def __init__(self) -> None:
        self._ranks_end, self._workers_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._workers_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ROOM_BYTES)
        self._ranks_end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _ROOM_BYTES)
        self._stop_blocking()

    def send(self, message: Message) -> None:
        with suppress(BlockingIOError, ConnectionError):  # A worker may outlive its run or rank.
            self._workers_end.send(zlib.compress(msgspec.msgpack.encode(message), 1))

    def receive(self) -> Iterator[Message]:
        with suppress(BlockingIOError):
            while True:
                yield _DECODER.decode(zlib.decompress(self._ranks_end.recv(_ROOM_BYTES)))

    def ask_for_samples(self, *, is_on: bool) -> None:
        """The request is one byte, which all workers see and none takes."""
        if is_on and not self.asks_for_samples():
            self._ranks_end.send(b"?")
        elif not is_on and self.asks_for_samples():
            self._workers_end.recv(1)

    def asks_for_samples(self) -> bool:
        with suppress(BlockingIOError, ConnectionError):
            return bool(self._workers_end.recv(1, socket.MSG_PEEK))
        return False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a worker that is not forked, where Python takes the sockets for blocking ones."""
        vars(self).update(state)
        self._stop_blocking()

    def __del__(self) -> None:
        for end in vars(self).values():  # Or the job would exit with a ResourceWarning.
            end.close()

    def _stop_blocking(self) -> None:
        self._ranks_end.setblocking(False)
        self._workers_end.setblocking(False)
