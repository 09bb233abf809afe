"""One run on one rank: how it starts on all ranks, what an epoch's end does, and how it ends."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lightning_cudatime.distributed.group import Group
from lightning_cudatime.distributed.reduction import Epoch, Reducer
from lightning_cudatime.failures import (
    COLLECTIVES,
    FINDING_THE_FOLDER,
    FORECAST,
    HANGS,
    NVML,
    SAVING,
    STACKS,
    SUMMARY,
    THE_REST,
    TIMING,
    TRACING,
    Domain,
    Failures,
)
from lightning_cudatime.measure import clocks
from lightning_cudatime.measure.session import Identity, Session
from lightning_cudatime.model.keys import TIME_REMAINING
from lightning_cudatime.model.phases import SECONDS, SeriesKey
from lightning_cudatime.model.schema import Statistic, Summary, Totals
from lightning_cudatime.options import Options
from lightning_cudatime.running.hang_watch import HangWatch
from lightning_cudatime.running.monitor import BlockingCall, Monitor
from lightning_cudatime.running.orders import Orders
from lightning_cudatime.running.reporter import Reporter
from lightning_cudatime.running.trace_reader import TraceReader
from lightning_cudatime.storage.names import new_run_id

A = TypeVar("A")

_TICKS_BETWEEN_SAVES = 3  # With two seconds for the write, a kill loses five at most.
_STARTING = Domain("starting")


@dataclass(frozen=True)
class Plan:
    """What an adapter says of the run that it wants."""

    method: str
    group: Group
    options: Options
    model: object
    log: logging.Logger
    broadcast: Callable[[Any], Any]  # Gives rank 0's value
    find_directory: Callable[[], str | None] = lambda: None  # Above the runs, without a dirpath
    steps: Counter[SeriesKey] = field(default_factory=Counter)


def start_run(plan: Plan, adapt: Callable[[Run], A], failures: Failures) -> A | None:
    """Starts on all ranks or on none, since a rank without a run would miss the collectives."""
    group, dirpath = plan.group, plan.options.dirpath
    # Only rank 0's logger knows its directory. A `dirpath` is each rank's own, and may differ.
    finds_directory = group.rank == 0 and not dirpath
    directory = failures.run(FINDING_THE_FOLDER, plan.find_directory) if finds_directory else None
    own = failures.run(_STARTING, new_run_id, plan.method), directory
    run_id, directory = failures.run(THE_REST, plan.broadcast, own) or own
    dirpath = dirpath or (directory and f"{directory}/{run_id}")

    run = failures.run(_STARTING, Run, plan, run_id, dirpath, failures) if run_id else None
    adapter = failures.run(_STARTING, adapt, run) if run else None
    if group.has_peers and failures.run(COLLECTIVES, group.holds_on_any, adapter is None):
        adapter = None  # The rank that failed has said why.
    if run and adapter:
        failures.run(TIMING, run.session.start)
        failures.run(THE_REST, run.monitor.start)
    elif run:
        run.session.close()
    return adapter


class Run:
    def __init__(self, plan: Plan, run_id: str, dirpath: str | None, failures: Failures) -> None:
        self.group, self.failures, self.options = plan.group, failures, plan.options
        self.process, group = os.getpid(), plan.group
        timebase = failures.run(TIMING, clocks.open_timebase, group.device)
        if timebase and not timebase.cuda_clock and group.rank == 0:
            clocks.announce_host_clock(group.device, plan.log)
        identity = Identity(
            run_id, plan.method, group.rank, group.size, group.device, group.backend()
        )
        timebase = timebase or clocks.open_host_timebase()
        self.session = session = Session(
            identity, timebase, plan.options, plan.model, failures, plan.steps
        )
        self.rank_wait = session.listener(callee=("wait", "meeting other ranks"))
        self._reducer = Reducer(group, failures, session.regions.warn_of_limit)
        reducer = self._reducer if group.size > 1 else None
        self.reporter = Reporter(session, reducer, dirpath, plan.options)
        self.orders = Orders(session, self.reporter, plan.options.profile)
        self._trace_reader = TraceReader(session, self.reporter.folder)
        session.tracer.hand_over = self._trace_reader.start

        self._gauges, self._watch = BlockingCall(failures), BlockingCall(failures, STACKS)
        self.monitor = Monitor(failures)
        self._hang_watch = None
        if (hang_after := plan.options.hang_after) is not None:
            self._hang_watch = HangWatch(session, self.reporter, hang_after)
            self.monitor.every(1, HANGS, self._hang_watch.tick)
        self.monitor.every(1, NVML, self.reporter.read_card)
        self.monitor.every(1, THE_REST, self._read_gauges)
        self.monitor.every(1, STACKS, self._watch_pauses)
        self.monitor.every(_TICKS_BETWEEN_SAVES, SAVING, self.reporter.save)
        self.monitor.every(1, SUMMARY, self.reporter.keep_current)
        self.monitor.every(1, FORECAST, self._renew_forecast)
        self.monitor.every(1, TRACING, self.orders.tick)

    def finish_epoch(self, stages: Sequence[str], *, reduces: bool) -> Epoch:
        """The figures of those stages since their last end. If one rank `reduces`, all must."""
        self.failures.run(TRACING, self.session.tracer.end_epoch)
        epoch = self.failures.run(THE_REST, self.session.take_epoch, stages) or {}
        if totals := epoch.get(("train", None)):
            self.failures.run(FORECAST, self._add_time_remaining, totals)
        if reduces:
            # This may be the last time that rank 0 hears from the others.
            self.failures.run(TRACING, self._trace_reader.wait)
            own = self.failures.run(SUMMARY, self.reporter.snapshot)
            with self.rank_wait:
                of_all = self.failures.run(COLLECTIVES, self._reducer.reduce, own, epoch)
            epoch = epoch if of_all is None else of_all
        return epoch

    def summary(self) -> Summary | None:
        self.session.recorder.read_finished_marks()
        return self.failures.run(SUMMARY, lambda: self.reporter.summary(self.reporter.snapshot()))

    def close(self, error: BaseException | None) -> Summary | None:
        """After an exception it waits for neither the device nor other ranks."""
        if error is None:
            self.failures.run(TRACING, self.session.tracer.finish)
            self.failures.run(TRACING, self._trace_reader.wait)
        self.failures.run(THE_REST, self.monitor.stop)
        if self._hang_watch:
            self.failures.run(THE_REST, self._hang_watch.close, has_finished=error is None)
        self.failures.run(THE_REST, self.session.close)
        return self.reporter.finish(error)

    def _add_time_remaining(self, totals: Totals) -> None:
        self._renew_forecast()
        if (seconds := self.session.forecast.seconds_left()) is not None:
            left = round(seconds / SECONDS)
            totals.gauges[TIME_REMAINING] = Statistic(1, left, left, left)

    def _renew_forecast(self) -> None:
        """Each save does that too, but there may be none."""
        forecast, age = self.session.forecast, self.session.recorder.age() * SECONDS
        is_due = age - forecast.renewed_at > min(age / 4, 2 * _TICKS_BETWEEN_SAVES)
        if is_due and self.session.recorder.startup() is not None and forecast.to_do():
            self.reporter.snapshot()

    def _read_gauges(self) -> None:
        if self.session.gauges.needs_extra_readings():
            self._gauges.start(read=self.session.gauges.read)

    def _watch_pauses(self) -> None:
        if self.session.reviews.pauses.is_worth_watching():
            self._watch.start(watch=self.session.reviews.pauses.watch)
