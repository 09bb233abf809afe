"""Times callbacks, hooks, loggers and garbage collections on the host, with no CUDA event."""

import gc
import os
from contextlib import suppress
from functools import partial

from lightning_cudatime._core import Recorder
from lightning_cudatime.summary import Payer
from lightning_cudatime.taps import Listener, Watch

# At an epoch's end. It is no cost of its own: the device is still at work on the iterations.
DEVICE_WAIT = Payer("wait", "the device")


class HostCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._process = os.getpid()
        self._numbers: dict[Payer, int] = {}
        self._start_collection, self._stop_collection = self.listeners(
            Payer("garbage_collection", "garbage collection")
        )

    @property
    def payers(self) -> list[Payer]:
        """By the number under which the recorder knows each."""
        return list(self._numbers)

    def listeners(self, payer: Payer) -> tuple[Listener, Listener]:
        """For the start and the stop of a call. They are native, and cannot raise."""
        number = self._numbers.setdefault(payer, len(self._numbers))
        recorder = self._recorder
        return partial(recorder.enter_call, number), partial(recorder.leave_call, number)

    def watch(self, payer: Payer) -> Watch:
        enter, leave = self.listeners(payer)
        return Watch([enter], [leave])

    def attach(self) -> None:
        gc.callbacks.append(self._hear_collector)

    def remove(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self._hear_collector)

    def _hear_collector(self, event: str, _details: dict[str, int]) -> None:
        # On any thread, since a collection holds the GIL and so stops the training thread too.
        if os.getpid() == self._process:  # In a forked worker they would pile up unread.
            (self._start_collection if event == "start" else self._stop_collection)()
