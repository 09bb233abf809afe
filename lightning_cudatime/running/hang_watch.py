"""Watches one rank for a hang, and tells of it on stderr and in the run folder."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from math import inf

from lightning_cudatime.analysis.hangs import HangAfter, judge
from lightning_cudatime.distributed.roll_call import RollCall
from lightning_cudatime.failures import PRINTING, SAVING, Domain
from lightning_cudatime.measure.session import Session
from lightning_cudatime.measure.standstill import Standstills
from lightning_cudatime.model.hangs import Hang, Standstill
from lightning_cudatime.model.phases import SECONDS
from lightning_cudatime.reports.alarm import sound_alarm
from lightning_cudatime.running import monitor
from lightning_cudatime.running.monitor import BlockingCall
from lightning_cudatime.running.reporter import Reporter
from lightning_cudatime.storage.hang_file import write_hang_file

_COLLECTIVES = Domain("reading the Flight Recorder")
_MOST_HANGS = 4
_LEAST_SECONDS_TO_NOTE = 5.0
_SECONDS_BETWEEN_READINGS = 10.0  # Of the Flight Recorder
# An exception ends the iteration that hangs, so only a second one shows that the job goes on.
_ITERATIONS_TO_MOVE = 2


class HangWatch:
    def __init__(self, session: Session, reporter: Reporter, hang_after: HangAfter) -> None:
        self._session, self._reporter, identity = session, reporter, session.identity
        self._standstills = Standstills(session, hang_after)
        self._interval = reporter.exchange.ticks_between_looks if reporter.exchange else 1
        seconds = self._interval * monitor.TICK_SECONDS
        self._roll = RollCall(identity.id, identity.rank, identity.world_size, seconds)
        self._recorder = BlockingCall(session.failures, _COLLECTIVES)
        self._disk = BlockingCall(session.failures, SAVING)
        self._terminal = BlockingCall(session.failures, PRINTING)
        self._ticks, self._iterations = 0, 0  # The second is of when the hang was found.
        self._known: dict[int, Hang] = {}
        self._open: Hang | None = None  # The hang that goes on
        self._is_own = False  # This rank has found that one without the others.
        self._ticked_at = self._store_answered_at = 0.0
        self._read_at = -inf

    def tick(self) -> None:
        if self._standstills.current.seconds or self._open:
            self._reporter.catch_up()  # To know whether the GPU has gone on
        session, own, now = self._session, self._standstills.look(), self._age()
        exchange, self._ticks = self._reporter.exchange, self._ticks + 1
        session.standstill = own if own.seconds >= _LEAST_SECONDS_TO_NOTE else None
        is_long = own.seconds >= min(self._standstills.patience / 2, _SECONDS_BETWEEN_READINGS)
        if exchange and is_long and now - self._read_at >= _SECONDS_BETWEEN_READINGS:
            self._read_at = now
            self._recorder.start(read=self._standstills.read_collectives)
        elif not own.seconds:
            self._read_at = -inf

        has_moved = self._has_moved()
        if hang := self._open:
            seconds = hang.seconds + (now - self._ticked_at) * bool(own.seconds)
            is_over = has_moved and self._is_own
            self._learn(replace(hang, seconds=seconds, is_over=is_over), is_news=is_over)
        self._ticked_at = now
        is_unreachable = now - self._store_answered_at > self._roll.seconds_to_answer
        if own.is_overdue and not self._open and (not exchange or is_unreachable):
            self._judge_alone(own)
        if exchange and self._ticks % self._interval == 0:
            self._reporter.store.start(roll=partial(self._call_the_roll, has_moved))

    def close(self, *, has_finished: bool) -> None:
        if has_finished:
            self._session.standstill = None
        if (hang := self._open) and (has_finished or self._has_moved()):
            self._learn(replace(hang, is_over=True), is_news=False)

    def _age(self) -> float:
        return self._session.recorder.age() * SECONDS

    def _has_moved(self) -> bool:
        least = self._iterations + _ITERATIONS_TO_MOVE
        return bool(self._open) and self._standstills.iterations() >= least

    def _call_the_roll(self, has_moved: bool) -> None:
        if not (store := self._reporter.exchange and self._reporter.exchange.store):
            return
        hang, is_news = self._roll.tick(store, self._standstills.current, self._age(), has_moved)
        self._store_answered_at = self._age()
        known = self._known.get(hang.number) if hang else None
        if hang and not self._is_own and (not known or hang.is_over > known.is_over):
            self._learn(replace(hang, seconds=known.seconds) if known else hang, is_news=is_news)

    def _judge_alone(self, own: Standstill) -> None:
        rank, size = self._session.identity.rank, self._session.identity.world_size
        # Unless torchrun's agent has the store, it lives in rank 0's process.
        is_of_rank_0 = (
            self._reporter.exchange and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        )
        silent = {0: None} if rank and is_of_rank_0 and own.position.waits_in else {}
        if hang := judge(-self._ticks, {rank: own}, silent, size):
            self._learn(hang, is_news=rank <= 1 or not own.position.waits_in)
            self._is_own = True

    def _learn(self, hang: Hang, *, is_news: bool) -> None:
        """`is_news` on the one rank that is to print it."""
        is_new, folder = hang.number not in self._known, self._reporter.folder
        self._known = dict([*(self._known | {hang.number: hang}).items()][-_MOST_HANGS:])
        self._open, self._is_own = (None, False) if hang.is_over else (hang, self._is_own)
        self._session.hangs = list(self._known.values())
        if is_new or hang.is_over:
            self._reporter.hurry()
        if is_new and not hang.is_over:
            self._iterations = self._standstills.iterations()
            if folder:
                details, identity = self._standstills.details(hang), self._session.identity
                self._disk.start(
                    hang=partial(write_hang_file, folder, identity.id, identity.rank, details)
                )
        if is_news:
            alarm = partial(sound_alarm, hang, self._age(), folder.location if folder else None)
            self._terminal.start(**{"end" if hang.is_over else "start": alarm})
