"""Copies all that a session has measured into plain data. Any thread may, at any moment."""

from __future__ import annotations

import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lightning_cudatime import __version__, _core
from lightning_cudatime.failures import FORECAST, STACKS
from lightning_cudatime.measure.cores import allowed_cores
from lightning_cudatime.measure.drift import drift_of
from lightning_cudatime.measure.readings import Readings
from lightning_cudatime.measure.session import DEVICE_WAIT, Callee, Session
from lightning_cudatime.measure.steady import MOST_GROUPS, find_unsteady, noise_of
from lightning_cudatime.model.phases import LOADER_START, OTHER, PHASES, SECONDS, STAGES
from lightning_cudatime.model.schema import (
    METRICS,
    HostCost,
    LoaderStart,
    RankSnapshot,
    StageSnapshot,
    Statistic,
    TimedStall,
    Totals,
    Window,
)
from lightning_cudatime.model.statistics import (
    add,
    add_totals,
    add_unsteady,
    add_work,
    iterations_in,
)
from lightning_cudatime.words import as_unicode

# Rank 0 reports all its host costs, as it has the loggers and the bar. The others keep it short.
_MOST_REPORTED_COSTS = 4


def take_snapshot(
    session: Session, status: str = "running", ended_by: str | None = None
) -> RankSnapshot:
    recorder, identity = session.recorder, session.identity
    session.gauges.read()
    all_series, outside = recorder.copy_series(), _outside_costs(session)
    column, since, wall = recorder.phase(), recorder.last_boundary(), recorder.age()
    startup = recorder.startup()
    stages = {
        name: _Stage(session, name, loaders, outside)
        for name in STAGES
        if (loaders := [series for series in all_series if series.key[0] == name])
    }
    counts_flops = any("flops" in stage.snapshot.work.amounts for stage in stages.values())
    return RankSnapshot(
        id=identity.id,
        method=identity.method,
        status=status,
        clock="cuda" if session.is_cuda else "host",
        world_size=identity.world_size,
        rank=identity.rank,
        host=as_unicode(socket.gethostname()),
        device=session.device_name,
        cores=allowed_cores(),
        wall=wall,
        startup=startup,
        since=since,
        phase=None if column is None else session.regions.column_names[column],
        peak_flops=session.peak_flops if counts_flops else None,
        hider_of_waits=session.hider_of_waits,
        missed_regions=recorder.missed_regions(),
        validation_schedule=session.validation_schedule,
        stages={name: stage.snapshot for name, stage in stages.items()},
        totals={name: stage.totals for name, stage in stages.items()},
        stalls={name: stage.stalls for name, stage in stages.items()},
        outside=outside,
        failures=dict(session.failures.causes),
        card=session.gpu.card,
        backend=identity.backend,
        step_settings=session.step_settings,
        version=__version__,
        ended_by=ended_by,
        profiles=session.failures.run(STACKS, session.stacks.profiles),
        memory=session.gauges.memory(next((it.steady_since for it in stages.values()), wall)),
        setup=session.gauges.setup(),
        startup_cores=session.gauges.cores.between(0, wall if startup is None else startup),
        tracing=session.tracer.result,
        hangs=session.hangs,
        standstill=session.standstill,
        progress=session.failures.run(
            FORECAST, session.forecast.renew, {name: it.snapshot for name, it in stages.items()}
        ),
    )


class _Stage:
    """Adds up a stage's loaders."""

    def __init__(
        self, session: Session, name: str, loaders: list[_core.Series], outside: list[HostCost]
    ) -> None:
        self._session, self._name, self._loaders = session, name, loaders
        names, work = session.regions.column_names, session.work.work
        totals = [session.named_totals(series.run) for series in loaders]
        parts = [
            find_unsteady(it, session.warm_up(it), its.device, names)
            for it, its in zip(loaders, totals, strict=True)
        ]
        self._warm_ups = {
            it.key: its.warm_up_iterations for it, its in zip(loaders, parts, strict=True)
        }
        self.totals, unsteady = add_totals(totals), add_unsteady(parts)
        self.stalls: list[TimedStall] = []

        # Exact for the main stage, which has the run's first iterations.
        began = session.recorder.startup() or 0
        self.steady_since = began + unsteady.warm_up_sum
        readings = session.gpu.steady(self._warm_ups)
        steady, recent = self._windows(readings)
        obstacle = session.gpu.obstacle(readings)
        groups = [it.steady_groups(self._warm_ups[it.key], MOST_GROUPS) for it in loaders]
        noise = noise_of(groups)
        self.snapshot = StageSnapshot(
            iterations=iterations_in(self.totals.device),
            dropped=iterations_in(self.totals.dropped),
            device=_sums(self.totals.device),
            host=_sums(self.totals.host),
            unsteady=unsteady,
            noise={names[column]: it for column, it in noise.items()},
            loader_start=self._loader_start(totals, unsteady.loader_start * SECONDS, outside),
            host_costs=self._host_costs(),
            work=add_work(work(key) for key in self._warm_ups),
            steady_work=add_work(work(*warm_up) for warm_up in self._warm_ups.items()),
            input=session.inputs[name].input(),
            steady=steady,
            recent=recent,
            gpu_busy=None if obstacle else readings.busy_share(),
            gpu_busy_reason=obstacle,
            drift=drift_of(groups[0], recent) if len(loaders) == 1 else None,
            workers=session.workers.batch(name),
            padding=session.work.padding(self._warm_ups),
            warm_up_cores=session.gauges.cores.between(began, self.steady_since),
        )

    def _windows(self, readings: Readings) -> tuple[Window | None, Window | None]:
        """The steady iterations, and the recent ones."""
        session = self._session
        shares = session.inputs[self._name].prefetch_shares()
        now = session.recorder.age()

        def with_gauges(window: Window, is_recent: bool, readings: Readings) -> Window:
            length = window.iterations * sum(it.device for it in window.legs.values()) / SECONDS
            since = now - round(length) if is_recent else self.steady_since
            cores = session.gauges.cores.between(since, now)
            return replace(
                window,
                stocked=shares[is_recent][0],
                awaits_pinning=shares[is_recent][1],
                core_wait=cores.wait if cores else None,
                core_use=cores.use if cores else None,
                gpu=readings.use(is_known=not session.gpu.obstacle(readings)),
            )

        steady, self.stalls = session.steady_window(self._name, self._loaders)
        steady = steady and with_gauges(steady, False, readings)
        # One loader's latest iterations are not like the whole of several.
        first, *others = self._loaders
        if not others and (recent := session.recent_window(first)):
            start = iterations_in(self.totals.device) - recent.iterations
            return steady, with_gauges(recent, True, session.gpu.since(first.key, start))
        return steady, None

    def _loader_start(
        self, loaders: Sequence[Totals], inside: float, outside: Sequence[HostCost]
    ) -> LoaderStart:
        calls = [it for it in outside if (it.kind, it.name) == ("loader_start", self._name)]
        fetches = [it.device[LOADER_START] for it in loaders if LOADER_START in it.device]
        longest_inside = max((fetch.max * SECONDS for fetch in fetches), default=0)
        return LoaderStart(
            rank=self._session.identity.rank,
            outside_iterations=sum(cost.sum for cost in calls),
            inside_iterations=inside,
            times=max((fetch.count for fetch in fetches), default=0),
            longest=max([min(longest_inside, inside), *(cost.max for cost in calls)]),
        )

    def _host_costs(self) -> list[HostCost]:
        # Most callbacks run on both sides of the step, and are one cost.
        during = [OTHER if phase.parent == OTHER else name for name, phase in PHASES.items()]
        callees, rank = list(self._session.callees), self._session.identity.rank
        calls = (item for series in self._loaders for item in series.calls.items())
        named = ((callees[callee], during[phase], Statistic(*it)) for (callee, phase), it in calls)
        return _host_costs(named, rank)[: _MOST_REPORTED_COSTS if rank else None]


def _outside_costs(session: Session) -> list[HostCost]:
    named = []
    for callee, is_early, times in sorted(session.outside_calls(), key=lambda call: not call[1]):
        later = "validation" if callee[0] == METRICS else "other"
        named.append((callee, "startup" if is_early else later, times))
    return _host_costs(named, session.identity.rank)


def _host_costs(calls: Iterable[tuple[Callee, str, Statistic]], rank: int) -> list[HostCost]:
    """The costliest comes first."""
    merged: dict[tuple[Callee, str], Statistic] = {}
    for callee, during, it in calls:
        merged[callee, during] = add(known, it) if (known := merged.get((callee, during))) else it
    costs = (
        HostCost(*callee, during, rank, it.count, it.sum * SECONDS, it.max * SECONDS)
        for (callee, during), it in merged.items()
        if callee != DEVICE_WAIT
    )
    return sorted(costs, key=lambda cost: -cost.sum)


def _sums(times: Mapping[str, Statistic]) -> dict[str, int]:
    return {name: times[name].sum for name in PHASES if name in times}
