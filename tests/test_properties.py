"""What holds for any order of hooks, and for any split of the samples over ranks."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_cudatime import _core
from lightning_cudatime.distributed.reduction import flatten, pack, unpack
from lightning_cudatime.failures import Failures
from lightning_cudatime.measure.marker import Marker
from lightning_cudatime.model import phases
from lightning_cudatime.model.phases import COLUMNS, PARENTS
from lightning_cudatime.model.schema import BIN_GROWTH, BINS, Statistic, Totals
from lightning_cudatime.model.statistics import add_totals, negated, reduce
from simulator.virtual_time import CudaWorld

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)

NAMES = [*COLUMNS, "region/r"]
BEFORE_STEP = [("start_fetch",), ("prepare", phases.TRANSFER), ("start_batch",)]
USUAL_ORDER = [*BEFORE_STEP, ("start_step",), ("stop_step",), ("finish_batch",)]
LOOP_EVENTS = [
    *USUAL_ORDER,
    *[(name,) for name in ("start_loader", "start_loader_in_fetch", "end_iteration", "leave")],
    *[("begin", phases.STEP_SYNC), ("prepare", phases.AUGMENT), ("enter", phases.BUFFER_SYNC)],
]
STEP_EVENTS = [
    (name,)
    for name in (
        "start_forward",
        "start_closure",
        "start_backward",
        "expect_update",
        "start_update",
    )
]

delays = st.integers(0, 9)
noise = st.lists(st.sampled_from(LOOP_EVENTS + STEP_EVENTS * 3), max_size=6)


@st.composite
def hook_orders(draw):
    """Usual iterations, with any hooks at all in between. Pure noise would seldom reach a step."""
    usual = USUAL_ORDER * draw(st.integers(1, 4))
    events = [event for hook in usual for event in (hook, *draw(noise))]
    return [(event, draw(delays), draw(delays)) for event in events]


@seeded
@given(events=hook_orders())
def test_phases_are_never_negative_and_add_up(driver_library, events):
    world = CudaWorld(driver_library)
    clock = _core.CudaClock(0, lambda: 0, driver_library)
    recorder = _core.Recorder(clock, 512, PARENTS, world.now)
    marker = Marker(recorder, Failures(0), Counter())
    marker.start_loop("train")
    last = [(event, 0, 0) for event in [("end_iteration",), *USUAL_ORDER]]  # So that there is one
    for (event, *arguments), host_ms, gpu_ms in events + last:
        getattr(marker, event)(*arguments)
        world.host(host_ms)
        world.gpu(gpu_ms)
    marker.stop_loop()
    world.sync()
    recorder.poll()
    recorder.close()

    (series,) = recorder.copy_series()
    totals = named(series.run)
    by_iteration = zip(*map(series.opening_lengths, COLUMNS.values()), strict=True)
    iterations = [dict(zip(COLUMNS, (it or 0 for it in row), strict=True)) for row in by_iteration]
    assert (len(iterations), totals.dropped) == (totals.device[phases.ITERATION].count, {})
    assert sum(times[phases.ITERATION] for times in iterations) <= world.now()
    for times in [*iterations, {name: it.sum for name, it in totals.host.items()}]:
        assert min(times.values()) >= 0
        for whole in (phases.ITERATION, phases.COMPUTE, phases.SYNC):
            parts = [it for it in times if it != whole and phases.PHASES[it].parent == whole]
            assert sum(times[it] for it in parts) == times.get(whole, 0)


def named(totals):
    parts = totals.device, totals.host, totals.dropped
    return Totals(
        *({NAMES[column]: Statistic(*it) for column, it in part.items()} for part in parts)
    )


REGION = len(COLUMNS)
lengths = st.integers(0, 10**3) | st.integers(0, 10**12)
samples = st.lists(
    st.tuples(st.integers(0, 4), st.sampled_from([None, 0, 1]), lengths, st.none() | lengths),
    min_size=1,
    max_size=60,
)


def totals_of(iterations):
    clock = SimpleNamespace(now=0)
    recorder = _core.Recorder(_core.HostClock(), 1024, PARENTS, lambda: clock.now)
    for _, loader, fetch, in_region in iterations:
        recorder.begin(COLUMNS[phases.DATA])
        recorder.count(("test", loader))
        clock.now += fetch
        if in_region is not None:
            recorder.mark(COLUMNS[phases.OTHER])
            recorder.enter_region(REGION)
            clock.now += in_region
            recorder.leave_region(REGION)
    recorder.end()
    recorder.poll()
    return {series.key: named(series.run) for series in recorder.copy_series()}


@seeded
@given(iterations=samples)
def test_any_split_over_ranks_gives_what_one_rank_would(iterations):
    whole = totals_of(iterations)
    keys = list(flatten(whole))
    ranks = [
        pack(flatten(totals_of(it for it in iterations if it[0] == rank)), keys)
        for rank in range(5)
    ]
    additive, extreme = map(torch.stack, zip(*ranks, strict=True))
    assert unpack(additive.sum(0), extreme.amax(0), keys) == whole


@seeded
@given(iterations=samples)
def test_reductions_agree_with_numpy(iterations):
    statistic = add_totals(totals_of(iterations).values()).device.get("region/r")
    seconds = np.array([in_region or 0 for *_, in_region in iterations]) / 1e9
    if statistic is None:
        assert not seconds.any()
        return
    reduced = reduce(statistic, len(iterations))
    for name in ("mean", "sum", "min", "max"):
        assert reduced[name] == pytest.approx(getattr(seconds, name)(), rel=1e-12, abs=0)
    for percent in (50, 95, 99):
        exact = np.percentile(seconds, percent)
        assert reduced[f"p{percent}"] == pytest.approx(exact, rel=0.02, abs=1e-10)


@seeded
@given(earlier=samples, later=samples, of_peers=samples)
def test_reduced_totals_brought_up_to_date_are_those_of_all_iterations(earlier, later, of_peers):
    def total(iterations):
        return add_totals(totals_of(iterations).values())

    since = add_totals([total(earlier + later), negated(total(earlier))])
    assert add_totals([total(earlier + of_peers), since]) == total(earlier + later + of_peers)


def test_core_fills_the_bins_that_the_format_has():
    assert (_core.BINS, _core.BIN_GROWTH) == (BINS, BIN_GROWTH)
