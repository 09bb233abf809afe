"""All of a run's writing, on a thread of its own, so that no disk holds up the training loop."""

from __future__ import annotations

from collections.abc import Callable
from threading import Condition, Thread
from time import monotonic
from weakref import WeakMethod

from lightning_cudatime.failures import FuseBox, warn
from lightning_cudatime.storage.run_folder import RunFolder
from lightning_cudatime.summary import Summary

THREAD_NAME = "lightning-cudatime saver"

# With two seconds for the write, a kill loses five at most.
_INTERVAL_SECONDS = 3.0
# Enough for a sound disk, so that what runs after an epoch finds its summary there.
_MOST_SECONDS_AT_AN_EPOCHS_END = 0.1
_MOST_SECONDS_AT_THE_END = 20.0
_MOST_SECONDS_AFTER_AN_EXCEPTION = 2.0


class Saver:
    """It keeps its own time, so a run that hangs still has its last iterations saved.

    `save_own_file` is a method, whose object it does not keep alive: a run may be dropped without
    any hook, as when the Tuner raises, and its model must then be freed.
    """

    def __init__(
        self, folder: RunFolder, save_own_file: Callable[[], None], fuses: FuseBox
    ) -> None:
        self._folder = folder
        self._save_own_file: Callable[[], Callable[[], None] | None] = WeakMethod(save_own_file)
        self._fuses = fuses
        self._retry = fuses.retry("saving the run")
        self._changed = Condition()
        self._asked = self._answered = 0
        self._newest: Summary | None = None
        self._written: Summary | None = None
        self._is_closed = False
        self._is_quick = True
        self._thread = Thread(target=self._serve, name=THREAD_NAME, daemon=True)
        self._thread.start()

    @property
    def summary_path(self) -> str | None:
        return self._folder.summary_path if self._written else None

    def save_at_epochs_end(self, summary: Summary | None) -> None:
        """A disk that has once been slow is not waited for again."""
        in_time = self._ask(summary, _MOST_SECONDS_AT_AN_EPOCHS_END * self._is_quick)
        self._is_quick = self._is_quick and in_time

    def save_from_errand(self, summary: Summary | None) -> None:
        self._ask(summary, _INTERVAL_SECONDS)

    def close(self, summary: Summary | None, *, in_haste: bool) -> None:
        kept = self._save_own_file()  # The last save may outlast the run.
        self._save_own_file = lambda: kept
        patience = _MOST_SECONDS_AFTER_AN_EXCEPTION if in_haste else _MOST_SECONDS_AT_THE_END
        if not self._ask(summary, patience, is_last=True):
            warn(
                f"rank {self._fuses.rank} has waited {patience:g} s for the run folder's disk. If "
                "the process ends before the disk answers, the run's last figures are not saved."
            )

    def _ask(self, summary: Summary | None, patience: float, *, is_last: bool = False) -> bool:
        """Says whether the thread has tried to write it within that many seconds."""
        with self._changed:
            if self._is_closed:
                return True
            if summary and not (self._newest and self._newest.run["wall"] > summary.run["wall"]):
                self._newest = summary
            self._is_closed = is_last
            asked = self._asked = self._asked + 1
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._answered >= asked, patience)

    def _serve(self) -> None:
        self._fuses.fuse("the thread that saves the run").run(self._work)
        with self._changed:  # So that nobody waits for it
            self._is_closed, self._answered = True, self._asked
            self._changed.notify_all()

    def _work(self) -> None:
        due, is_last = monotonic(), False
        while not is_last and self._save_own_file():
            with self._changed:
                self._changed.wait_for(lambda: self._asked > self._answered, due - monotonic())
                asked, summary, is_last = self._asked, self._newest, self._is_closed
            if is_last or monotonic() >= due:
                due = monotonic() + _INTERVAL_SECONDS
                self._retry.run(self._save_if_alive)
            if summary and summary is not self._written:
                self._retry.run(self._write, summary)
            with self._changed:
                self._answered = asked
                self._changed.notify_all()

    def _save_if_alive(self) -> None:
        if save := self._save_own_file():
            save()

    def _write(self, summary: Summary) -> None:
        self._folder.write_summary(summary)
        self._written = summary
