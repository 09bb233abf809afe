"""What holds for any order of hooks, and for any split of the samples over ranks."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_cudatime import _core
from lightning_cudatime.phases import COMPUTE, DATA, ITERATION, NAMES, OTHER, PARENTS, SYNC
from lightning_cudatime.ranks.meeting import pack, unpack
from lightning_cudatime.statistics.tally import Tally
from simulator.virtual_time import CudaWorld

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)

SERIES = ("train", None)


def events_of(marker_type, *others):
    return [name for name in vars(marker_type) if not name.startswith("_") and name not in others]


LOOP_EVENTS = events_of(
    _core.Marker, "enter_loop", "leave_loop", "abandon_loop", "finish_batch", "step"
)
STEP_EVENTS = events_of(_core.StepMarker)
BEFORE_STEP = ["start_fetch", "start_transfer", "stop_transfer"]
USUAL_ORDER = [*BEFORE_STEP, "start_step", "stop_step", "finish_training_batch"]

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
    marker = _core.Marker(recorder, NAMES)
    marker.enter_loop("train", augments=True)
    for event, host_ms, gpu_ms in events:
        getattr(marker.step if event in STEP_EVENTS else marker, event)()
        world.host(host_ms)
        world.gpu(gpu_ms)
    for event in ["end_iteration", *USUAL_ORDER]:  # So that there is at least one
        getattr(marker, event)()
    marker.leave_loop()
    world.sync()
    recorder.poll()
    recorder.close()

    period = recorder.take_periods()[SERIES]
    on_host = {column: statistic.sum for column, statistic in period.host.items()}
    iterations = recorder.opening(SERIES)
    assert (len(iterations), period.dropped) == (period.device[ITERATION].count, {})
    assert sum(times[ITERATION] for times in iterations) <= world.now()
    for times in [*iterations, on_host]:
        assert min(times.values()) >= 0
        for whole in (ITERATION, COMPUTE, SYNC):
            parts = [times[each] for each in times if each != whole and PARENTS[each] == whole]
            assert sum(parts) == times.get(whole, 0)


REGION = len(NAMES)
lengths = st.integers(0, 10**3) | st.integers(0, 10**12)
samples = st.lists(
    st.tuples(st.integers(0, 4), st.sampled_from([None, 0, 1]), lengths, st.none() | lengths),
    min_size=1,
    max_size=60,
)


def tally_of(iterations):
    clock = SimpleNamespace(now=0)
    recorder = _core.Recorder(_core.HostClock(), 1024, PARENTS, lambda: clock.now)
    for _, loader, fetch, in_region in iterations:
        recorder.begin(DATA)
        recorder.count(("test", loader))
        clock.now += fetch
        if in_region is not None:
            recorder.mark(OTHER)
            recorder.enter_region(REGION)
            clock.now += in_region
            recorder.leave_region(REGION)
    recorder.end()
    recorder.poll()
    return Tally.of(recorder.take_periods(), [*NAMES, "region/r"])


@seeded
@given(iterations=samples)
def test_any_split_over_ranks_gives_what_one_rank_would(iterations):
    whole = tally_of(iterations)
    keys = list(whole)
    ranks = [pack(tally_of(it for it in iterations if it[0] == rank), keys) for rank in range(5)]
    additive, extreme = map(torch.stack, zip(*ranks, strict=True))
    assert unpack(additive.sum(0), extreme.amax(0), keys) == whole


@seeded
@given(iterations=samples)
def test_reductions_agree_with_numpy(iterations):
    statistic = tally_of(iterations).by_stage()["test"].device.get("region/r")
    seconds = np.array([in_region or 0 for *_, in_region in iterations]) / 1e9
    if statistic is None:
        assert not seconds.any()
        return
    reduced = statistic.reduced(len(iterations))
    for name in ("mean", "sum", "min", "max"):
        assert reduced[name] == pytest.approx(getattr(seconds, name)(), rel=1e-12, abs=0)
    for percent in (50, 95, 99):
        exact = np.percentile(seconds, percent)
        assert reduced[f"p{percent}"] == pytest.approx(exact, rel=0.02, abs=1e-10)
