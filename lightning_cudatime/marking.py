"""Turns what the loop does into marks. Lightning's hooks do not come in pairs; the phases do."""

import sys
from enum import Enum, auto

from lightning_cudatime._core import Recorder
from lightning_cudatime.phases import Loader, Phase, Stage


class _At(Enum):
    NO_LOOP = auto()
    NO_ITERATION = auto()
    AWAITING_BATCH = auto()
    TRANSFER = auto()
    BEFORE_STEP = auto()
    STEP = auto()
    AFTER_STEP = auto()


class Marker:
    """Follows one loop at a time. Outside a loop, it ignores all that it is told."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._at = _At.NO_LOOP
        self._augments = False
        # Whether a fetch from inside this iteration's step gave a batch. None if there was none.
        self._step_got_batch: bool | None = None
        self.stage: Stage | None = None

    def enter_loop(self, stage: Stage, *, augments: bool) -> None:
        self._recorder.end()
        self.stage, self._augments, self._at = stage, augments, _At.NO_ITERATION

    def leave_loop(self) -> None:
        self._recorder.end()
        self.stage, self._at = None, _At.NO_LOOP

    def end_iteration(self) -> None:
        if self._at is not _At.NO_LOOP:
            self._recorder.end()
            self._at = _At.NO_ITERATION

    def start_broadcast(self) -> None:
        self._await_batch(Phase.OTHER)

    def start_fetch(self) -> None:
        if self._at is _At.STEP:  # The step takes `dataloader_iter`.
            self._recorder.mark(Phase.DATA)
        else:
            self._await_batch(Phase.DATA)

    def stop_fetch(self) -> None:
        if self._at is _At.STEP:
            self._recorder.mark(Phase.COMPUTE)
            # Lightning stops the action in a `finally`, so the loader's end is still in flight.
            self._step_got_batch = self._step_got_batch or sys.exc_info()[0] is not StopIteration

    def start_transfer(self) -> None:
        if self._at is _At.AWAITING_BATCH:
            self._recorder.mark(Phase.TRANSFER)
            self._at = _At.TRANSFER
            if self.stage == "train":  # No batch end follows if on_train_batch_start returns -1.
                self._recorder.count(("train", None))

    def start_augment(self) -> None:
        if self._augments and self._at is _At.TRANSFER:
            self._recorder.mark(Phase.AUGMENT)

    def stop_transfer(self) -> None:
        if self._at is _At.TRANSFER:
            self._recorder.mark(Phase.OTHER)
            self._at = _At.BEFORE_STEP

    def start_batch_hook(self) -> None:
        # With `dataloader_iter`, this is the first that is seen of an iteration.
        if self._at is not _At.BEFORE_STEP and self._at is not _At.NO_LOOP:
            self._await_batch(Phase.OTHER)
            self._at = _At.BEFORE_STEP

    def start_step(self) -> None:
        if self._at is _At.BEFORE_STEP:
            self._recorder.mark(Phase.COMPUTE)
            self._at = _At.STEP

    def stop_step(self) -> None:
        if self._at is _At.STEP:
            self._recorder.mark(Phase.OTHER)
            self._at = _At.AFTER_STEP

    def finish_batch(self, loader: Loader = None) -> bool:
        """Counts the open iteration, and says whether it is one. It stays open until the next."""
        if self.stage is None:
            return False
        if self._at is not _At.AFTER_STEP and self._at is not _At.BEFORE_STEP:
            raise RuntimeError(f"a {self.stage} batch ended that trainer.profiler was not told of")
        self._at = _At.AFTER_STEP
        if self._step_got_batch is False:
            return False
        self._recorder.count((self.stage, loader))
        return True

    def _await_batch(self, phase: Phase) -> None:
        # A loader without a length fetches twice before its first batch.
        if self._at is _At.AWAITING_BATCH:
            self._recorder.mark(phase)
        elif self._at is not _At.NO_LOOP:
            self._recorder.begin(phase)
            self._at, self._step_got_batch = _At.AWAITING_BATCH, None
