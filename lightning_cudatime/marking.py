"""Turns what the loop does into marks. Lightning's hooks do not come in pairs; the phases do."""

import sys

from lightning_cudatime._core import Recorder
from lightning_cudatime.phases import Loader, Phase, Stage

# Constants of the module, because on Python 3.11 each look at an Enum's member costs a call.
_DATA, _TRANSFER, _AUGMENT = Phase.DATA, Phase.TRANSFER, Phase.AUGMENT
_COMPUTE, _OTHER = Phase.COMPUTE, Phase.OTHER

# Where the loop is.
_NO_LOOP = 0
_NO_ITERATION = 1
_AWAITING_BATCH = 2
_IN_TRANSFER = 3
_BEFORE_STEP = 4
_IN_STEP = 5
_AFTER_STEP = 6


class UnheardBatchError(RuntimeError):
    def __init__(self, stage: Stage) -> None:
        super().__init__(f"a {stage} batch ended that the profiler found at setup was not told of")


class Marker:
    """Follows one loop at a time. Outside a loop, it ignores all that it is told."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._at = _NO_LOOP
        self._augments = False
        # Whether a fetch from inside this iteration's step gave a batch. None if there was none.
        self._step_got_batch: bool | None = None
        self._stage: Stage | None = None

    def enter_loop(self, stage: Stage, *, augments: bool) -> None:
        self._recorder.end()
        self._stage, self._augments, self._at = stage, augments, _NO_ITERATION

    def leave_loop(self) -> None:
        self._recorder.end()
        self._stage, self._at = None, _NO_LOOP

    def end_iteration(self) -> None:
        if self._at != _NO_LOOP:
            self._recorder.end()
            self._at = _NO_ITERATION

    def start_broadcast(self) -> None:
        self._await_batch(_OTHER)

    def start_fetch(self) -> None:
        if self._at == _IN_STEP:  # The step takes `dataloader_iter`.
            self._recorder.mark(_DATA)
        else:
            self._await_batch(_DATA)

    def stop_fetch(self) -> None:
        if self._at == _IN_STEP:
            self._recorder.mark(_COMPUTE)
            # Lightning stops the action in a `finally`, so the loader's end is still in flight.
            self._step_got_batch = self._step_got_batch or sys.exc_info()[0] is not StopIteration

    def start_transfer(self) -> None:
        if self._at == _AWAITING_BATCH:
            self._recorder.mark(_TRANSFER)
            self._at = _IN_TRANSFER
            if self._stage == "train":  # No batch end follows if on_train_batch_start returns -1.
                self._recorder.count(("train", None))

    def start_augment(self) -> None:
        if self._augments and self._at == _IN_TRANSFER:
            self._recorder.mark(_AUGMENT)

    def stop_transfer(self) -> None:
        if self._at == _IN_TRANSFER:
            self._recorder.mark(_OTHER)
            self._at = _BEFORE_STEP

    def start_batch_hook(self) -> None:
        # With `dataloader_iter`, this is the first that is seen of an iteration.
        if self._at not in (_BEFORE_STEP, _NO_LOOP):
            self._await_batch(_OTHER)
            self._at = _BEFORE_STEP

    def start_step(self) -> None:
        if self._at == _BEFORE_STEP:
            self._recorder.mark(_COMPUTE)
            self._at = _IN_STEP

    def stop_step(self) -> None:
        if self._at == _IN_STEP:
            self._recorder.mark(_OTHER)
            self._at = _AFTER_STEP

    def finish_batch(self, loader: Loader = None) -> bool:
        """Counts the open iteration, and says whether it is one. It stays open until the next."""
        if self._stage is None:
            return False
        if self._at not in (_BEFORE_STEP, _AFTER_STEP):
            raise UnheardBatchError(self._stage)
        self._at = _AFTER_STEP
        if self._step_got_batch is False:
            return False
        self._recorder.count((self._stage, loader))
        return True

    def _await_batch(self, phase: Phase) -> None:
        # A loader without a length fetches twice before its first batch.
        if self._at == _AWAITING_BATCH:
            self._recorder.mark(phase)
        elif self._at != _NO_LOOP:
            self._recorder.begin(phase)
            self._at, self._step_got_batch = _AWAITING_BATCH, None
