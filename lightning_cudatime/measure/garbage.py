"""Times garbage collections, and notes the lines that ask for one."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_cudatime._core import Recorder
from lightning_cudatime.measure.frames import frames_of
from lightning_cudatime.measure.stack_store import StackStore
from lightning_cudatime.model.phases import SECONDS
from lightning_cudatime.model.stacks import COLLECTIONS, Frame, Stack, Usage

_COLLECT = Frame("gc.collect", "gc", "", 0)

COLLECTION = "garbage_collection", "garbage collection"  # As a callee


class Collections:
    def __init__(self, recorder: Recorder, stacks: StackStore) -> None:
        self._recorder, self._stacks = recorder, stacks
        self._full: list[tuple[int, Any]] = []  # The core adds each one's length and stack.

    @contextmanager
    def timing(self, callee: int) -> Iterator[None]:
        callback = self._recorder.bind_collections(callee, self._full)
        gc.callbacks.append(callback)
        try:
            yield
        finally:
            gc.callbacks[:] = [other for other in gc.callbacks if other is not callback]

    def read(self) -> None:
        """Python does not say who asked. Its own full collections are rare, and strike anywhere."""
        full, self._full[:] = self._full[:], []
        asked_for = [
            (Stack((*frames_of(stack), _COLLECT)), Usage(length * SECONDS))
            for length, stack in full
            if stack and "collect" in stack[0][0].co_names
        ]
        if asked_for:
            self._stacks.add((None, COLLECTIONS), len(asked_for), asked_for)
