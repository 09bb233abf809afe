"""The one thread that does a run's background work, whatever the training thread is at."""

from __future__ import annotations

from collections.abc import Callable
from threading import Event, Lock, Thread
from weakref import WeakMethod

from lightning_cudatime.failures import THE_REST, Domain, Failures

THREAD_NAME = "lightning-cudatime monitor"
BLOCKING_THREAD_NAME = "lightning-cudatime blocking call"

TICK_SECONDS = 1.0
_MOST_SECONDS_TO_STOP = 1.0

Task = Callable[[], object]


class Monitor:
    """No task may block. One that waits for a disk, a peer or the driver uses a `BlockingCall`."""

    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._tasks: list[tuple[int, Domain, Task]] = []
        self._ticks = 0
        self.stop: Task = lambda: None

    def every(self, ticks: int, domain: Domain, task: Task) -> None:
        self._tasks.append((ticks, domain, task))

    def start(self) -> None:
        self.stop = repeat(self._tick)

    def _tick(self) -> None:
        for ticks, domain, task in self._tasks:
            if self._ticks % ticks == 0:
                self._failures.run(domain, task)
        self._ticks += 1


def repeat(method: Task) -> Task:
    """Calls it on a thread, at once and then at each tick. Returns what stops that.

    The method's object is not kept alive. A run may be dropped without any hook, as when the Tuner
    raises, and its model must then be freed.
    """
    stopped, weak_method = Event(), WeakMethod(method)

    def serve() -> None:
        while call := weak_method():
            call()
            del call
            if stopped.wait(TICK_SECONDS):
                return

    def stop() -> None:
        stopped.set()
        thread.join(_MOST_SECONDS_TO_STOP)

    thread = Thread(target=serve, name=THREAD_NAME, daemon=True)
    thread.start()
    return stop


class BlockingCall:
    """Makes calls that may never return, one at a time, on a thread that lives only that long."""

    def __init__(self, failures: Failures, domain: Domain = THE_REST) -> None:
        self._failures, self._domain = failures, domain
        self._lock, self._idle = Lock(), Event()
        self._idle.set()
        self._waiting: dict[str, Task] = {}

    def start(self, **tasks: Task) -> None:
        """A task replaces one of the same name that is still waiting for its turn."""
        with self._lock:
            self._waiting |= tasks
            if not self._idle.is_set():
                return
            self._idle.clear()
        try:
            Thread(target=self._serve, name=BLOCKING_THREAD_NAME, daemon=True).start()
        except RuntimeError:  # Python starts none while it exits.
            self._serve()

    def wait(self, seconds: float) -> bool:
        """Says whether all have returned."""
        return self._idle.wait(seconds)

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    return self._idle.set()
                task = self._waiting.pop(next(iter(self._waiting)))
            self._failures.run(self._domain, task)
