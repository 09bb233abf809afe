"""Notices that the loop makes no progress, and looks at where it stands. The loop does nothing."""

from __future__ import annotations

import os
import socket
import threading
from dataclasses import replace

from lightning_cudatime import _core
from lightning_cudatime.analysis import hangs
from lightning_cudatime.failures import WORKERS
from lightning_cudatime.measure import flight_recorder
from lightning_cudatime.measure.frames import frames_of, frames_of_loop
from lightning_cudatime.measure.garbage import COLLECTION
from lightning_cudatime.measure.session import DEVICE_WAIT, Session
from lightning_cudatime.model.hangs import Collective, Hang, HangFile, Position, Standstill
from lightning_cudatime.model.phases import COLUMNS, DATA, ITERATION, LOADER_START, SECONDS
from lightning_cudatime.model.schema import TRAINING_METHODS
from lightning_cudatime.model.stacks import described
from lightning_cudatime.words import as_unicode

_LEAST_SECONDS = 0.9  # A shorter pause is not looked at.
# A longer gap between two looks is not counted: the whole process may have been suspended.
_LONGEST_GAP_SECONDS = 3.0
_FIRST_STEPS = 2
_NO_PROGRESS = (DEVICE_WAIT, COLLECTION)


class Standstills:
    """Create it on the loop's thread. The monitor's does all else."""

    def __init__(self, session: Session, hang_after: hangs.HangAfter) -> None:
        self._session, self._recorder, self._hang_after = session, session.recorder, hang_after
        self._thread, self._host = threading.get_ident(), as_unicode(socket.gethostname())
        self._longest: dict[str, float] = {}
        self._kind = hangs.START
        self.current = Standstill(Position(None, None), 0.0, is_overdue=False)
        self._progress: object = None
        self._looked_at, self._is_past_the_start = 0.0, set[str]()
        self._collectives: list[Collective] = []

    @property
    def patience(self) -> float:
        return hangs.patience(self._hang_after, self._kind, self._longest)

    def look(self) -> Standstill:
        now, progress = self._recorder.age() * SECONDS, self._signs_of_progress()
        seconds = self.current.seconds + min(now - self._looked_at, _LONGEST_GAP_SECONDS)
        if progress != self._progress:
            self._longest[self._kind] = max(
                self._longest.get(self._kind, 0.0), self.current.seconds
            )
            seconds, self._collectives = 0.0, []
        self._progress, self._looked_at = progress, now
        position = self._position()
        self._kind = self._plain_kind(position)
        if seconds >= min(_LEAST_SECONDS, self.patience):
            position = self._in_code(position)
        self.current = Standstill(position, seconds, seconds >= self.patience)
        return self.current

    def iterations(self) -> int:
        """Those whose marks have been read. It does not call the driver, which may be held."""
        parts = (
            it for its in self._recorder.copy_series() for it in (its.run.device, its.run.dropped)
        )
        return sum(it[COLUMNS[ITERATION]][0] for it in parts if it)

    def read_collectives(self) -> None:
        """It may block. torch queries the driver with the GIL held, so that must answer first."""
        self._recorder.wait_for_driver()
        progress, collectives = self._progress, flight_recorder.last_collectives()
        self._collectives = collectives if progress == self._progress else []

    def details(self, hang: Hang | None) -> HangFile:
        main, threads = threading.main_thread().ident, {}
        for ident, stack in _core.thread_stacks().items():
            if not any(str(module).endswith("cudatime.running.monitor") for _, _, module in stack):
                name = "MainThread" if ident == main else f"thread {ident}"  # Its own may be data.
                threads[name] = described(frames_of(stack))
        age, workers = self._recorder.age() * SECONDS, self._session.workers.states()
        return HangFile(age, hang, self.current, threads, workers, self._collectives)

    def _signs_of_progress(self) -> object:
        """Outside the iterations, as in the sanity check, each hook that ends is one."""
        outside = self._session.outside_calls() if self._recorder.phase() is None else ()
        hooks = sum(calls.count for callee, _, calls in outside if callee not in _NO_PROGRESS)
        return self._recorder.last_boundary(), self._recorder.phase(), hooks

    def _position(self) -> Position:
        session = self._session
        phase, _, _ = session.whereabouts()
        stage = session.marker.stage if phase else None
        counted = stage if stage and session.identity.method not in TRAINING_METHODS else "train"
        step = session.tracer.next_step(counted) if self._recorder.last_boundary() else None
        is_working = bool(self._recorder.pending()) if session.is_cuda else None
        return Position(
            stage, step, phase, gpu_is_working=is_working, host=self._host, process=os.getpid()
        )

    def _plain_kind(self, position: Position) -> str:
        if not (stage := position.stage):
            return hangs.START if position.step is None else hangs.BETWEEN_LOOPS
        if stage not in self._is_past_the_start:
            own = (
                it.run.host.get(COLUMNS[ITERATION])
                for it in self._recorder.copy_series()
                if it.key[0] == stage
            )
            if sum(it[0] for it in own if it) < _FIRST_STEPS and self._session.failures.is_timing:
                return hangs.START
            self._is_past_the_start.add(stage)
        return stage

    def _in_code(self, position: Position) -> Position:
        session, frames = self._session, frames_of_loop(self._thread)
        self._kind = hangs.kind_of(frames, self._kind)
        is_loading = position.phase in (DATA, LOADER_START, None) and any(
            frame.module == "torch.utils.data.dataloader" for frame in frames
        )
        session.failures.run(WORKERS, session.workers.read)
        if is_loading and (of_worker := session.workers.longest_stack()):
            frames, position = of_worker, replace(position, is_in_a_worker=True)
        position = hangs.in_code(position, frames, session.stacks.model_module)
        if session.identity.world_size == 1 or is_loading:
            return position
        # Under NCCL a rank waits wherever it next reads from its GPU.
        pending = next((entry for entry in self._collectives if not entry.is_done), None)
        if pending and session.is_cuda:
            return replace(position, waits_in=pending.name, collective=pending)
        unseen = pending.name if pending else "its GPU" if position.gpu_is_working else None
        return replace(position, waits_in=position.waits_in or unseen)
