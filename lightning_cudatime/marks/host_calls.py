"""Times callbacks, hooks, loggers and garbage collections on the host, with no CUDA event."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_cudatime._core import Recorder
from lightning_cudatime.probes.taps import Listener, Watch
from lightning_cudatime.summary import Payer

# At an epoch's end. It is no cost of its own: the device is still at work on the iterations.
DEVICE_WAIT = Payer("wait", "the device")


class HostCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._numbers: dict[Payer, int] = {}

    @property
    def payers(self) -> list[Payer]:
        """By the number that the core knows them under."""
        return list(self._numbers)

    def listeners(self, payer: Payer) -> tuple[Listener, Listener]:
        """For the start and the stop of a call. They are native, and cannot raise."""
        return self._recorder.call_listeners(self._numbers.setdefault(payer, len(self._numbers)))

    def watch(self, payer: Payer) -> Watch:
        enter, leave = self.listeners(payer)
        return Watch([enter], [leave])

    @contextmanager
    def hearing_collections(self) -> Iterator[None]:
        """On any thread, since a collection holds the GIL and so stops the training thread too."""
        start, stop = self.listeners(Payer("garbage_collection", "garbage collection"))
        process = os.getpid()

        def hear_collector(event: str, _details: dict[str, int]) -> None:
            if os.getpid() == process:  # In a forked worker they would pile up unread.
                (start if event == "start" else stop)()

        gc.callbacks.append(hear_collector)
        try:
            yield
        finally:
            gc.callbacks[:] = [it for it in gc.callbacks if it is not hear_collector]
