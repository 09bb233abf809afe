"""Hands a run's figures to its folder, so that no disk holds up the loop or the monitor."""

from __future__ import annotations

from functools import partial
from math import inf
from threading import Lock

from lightning_cudatime.failures import SAVING, warn
from lightning_cudatime.measure.session import Session
from lightning_cudatime.model.phases import SECONDS
from lightning_cudatime.model.schema import RankSnapshot, Summary
from lightning_cudatime.model.stacks import Samples, Topic
from lightning_cudatime.running.monitor import BlockingCall, Task
from lightning_cudatime.storage import names, speedscope
from lightning_cudatime.storage.journal import Journal
from lightning_cudatime.storage.run_folder import RunFolder, seconds_between_uploads

# Enough for a sound disk, so that what comes next finds the summary there.
_MOST_SECONDS_IN_THE_RUN = 0.1
_MOST_SECONDS_AT_THE_END = 20.0
_MOST_SECONDS_AFTER_AN_EXCEPTION = 2.0


class Saver:
    def __init__(self, session: Session, dirpath: str) -> None:
        self.folder = RunFolder(dirpath)
        self._journal = Journal(
            self.folder, session.recorder, session.regions.column_names, session.callees
        )
        self._disk = BlockingCall(session.failures, SAVING)
        self._lock = Lock()
        self._newest: dict[str, tuple[bool, int]] = {}  # By file
        self._is_quick = True
        self._gauges, self._recorder, self._next_upload = session.gauges, session.recorder, -inf
        self._stacks, self._saved_samples = session.stacks, dict[Topic, Samples]()

    def is_due(self) -> bool:
        """For the monitor's regular save. Where each is a whole upload, they thin out."""
        age = self._recorder.age() * SECONDS
        if not self.folder.is_a_disk and age < self._next_upload:
            return False
        self._next_upload = age + seconds_between_uploads(age)
        return True

    def save(
        self, snapshot: RankSnapshot, summary: Summary | None = None, *, whole: bool = True
    ) -> None:
        """The summary is of that snapshot. Unless `whole`, the rank's file is left for later."""
        tasks: dict[str, Task] = {"rank": partial(self._save_rank, snapshot)} if whole else {}
        if whole and (samples := self._stacks.samples) and samples is not self._saved_samples:
            tasks["stacks"] = partial(self._save_stacks, snapshot, samples)
        if summary:
            tasks["summary"] = partial(self.folder.write_summary, summary)
        with self._lock:  # The loop and the monitor both save, and one may overtake the other.
            order = snapshot.status != "running", snapshot.wall
            tasks = {file: it for file, it in tasks.items() if order >= self._newest.get(file, ())}
            self._newest |= dict.fromkeys(tasks, order)
            self._disk.start(**tasks)

    def wait_briefly(self) -> None:
        """A disk that has once been slow is not waited for again."""
        self._is_quick = self._is_quick and self._disk.wait(_MOST_SECONDS_IN_THE_RUN)

    def wait_at_the_end(self, snapshot: RankSnapshot) -> None:
        is_finished = snapshot.status == "finished"
        patience = _MOST_SECONDS_AT_THE_END if is_finished else _MOST_SECONDS_AFTER_AN_EXCEPTION
        if not self._disk.wait(patience):
            warn(
                f"rank {snapshot.rank} has waited {patience:g} s for the run folder's disk. If the "
                "process ends before the disk answers, the run's last figures are not saved."
            )

    def _save_rank(self, snapshot: RankSnapshot) -> None:
        self._journal.save(snapshot, self._gauges.tracks())

    def _save_stacks(self, snapshot: RankSnapshot, samples: dict[Topic, Samples]) -> None:
        name = names.stacks_file(snapshot.id, snapshot.rank)
        self.folder.replace(name, speedscope.encode(f"Rank {snapshot.rank}", samples))
        self._saved_samples = samples
