"""The core alone: the real recorder and CUDA clock on the simulated driver."""

import gc
import os
import random
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simulator.driver
from lightning_cudatime import _core
from lightning_cudatime.model.schema import Statistic, Totals
from simulator.virtual_time import FLAT_PHASES, CudaWorld

SERIES = ("train", None)
WHOLE, FIRST, SECOND = range(3)
REGION = len(FLAT_PHASES)
MS = 1_000_000


@pytest.fixture
def world(driver_library):
    return CudaWorld(driver_library)


def iterate(world, recorder, gpu_ms=1, host_ms=0):
    recorder.begin(FIRST)
    world.host(host_ms)
    recorder.mark(SECOND)
    world.gpu(gpu_ms)
    recorder.count(SERIES)


def finish(world, recorder):
    recorder.end()
    world.sync()
    recorder.poll()
    return totals(recorder)


def totals(recorder):
    (series,) = recorder.copy_series()
    parts = series.run.device, series.run.host, series.run.dropped
    return Totals(*({column: Statistic(*it) for column, it in part.items()} for part in parts))


def sums(statistics):
    return {column: statistic.sum for column, statistic in statistics.items()}


@pytest.mark.parametrize("cuda_version", [11000, 13000])
def test_each_phase_has_a_length_on_both_clocks(tmp_path, cuda_version):
    world = CudaWorld(simulator.driver.build(tmp_path, cuda_version))
    recorder = world.recorder()
    for _ in range(2):
        iterate(world, recorder, gpu_ms=10, host_ms=3)
    epoch = finish(world, recorder)
    assert sums(epoch.device) == {WHOLE: 23 * MS, FIRST: 3 * MS, SECOND: 20 * MS}
    assert sums(epoch.host) == {WHOLE: 6 * MS, FIRST: 6 * MS, SECOND: 0}


def test_unfinished_marks_stay_pending(world):
    recorder = world.recorder()
    iterate(world, recorder, gpu_ms=10)
    recorder.end_row(7)
    recorder.end()
    assert (recorder.poll(), recorder.pending(), world.now()) == ([], 1, 0)
    world.sync()
    (row,) = recorder.poll()
    assert (row.series, row.step, row.sum[WHOLE]) == (SERIES, 7, 10 * MS)


def test_events_are_reused_and_given_back(world):
    recorder = world.recorder(capacity=32)
    created = world.count("cuEventCreate")
    for _ in range(500):
        iterate(world, recorder, host_ms=2)
    assert finish(world, recorder).device[WHOLE].count == 500
    assert world.count("cuEventCreate") == created
    recorder.close()
    recorder.close()
    held = ["live events", "live streams", "retained contexts"]
    assert [world.count(name) for name in held] == [0, 0, 0]


def test_full_ring_drops_whole_iterations_and_recovers(world):
    recorder = world.recorder(capacity=32)
    for _ in range(100):
        iterate(world, recorder, gpu_ms=7)
    world.sync()
    for _ in range(5):
        iterate(world, recorder, gpu_ms=7)
    epoch = finish(world, recorder)
    assert epoch.device[WHOLE].count + epoch.dropped[WHOLE].count == 105
    assert 5 < epoch.device[WHOLE].count < 5 + 32 // 2
    assert epoch.device[WHOLE].min == epoch.device[WHOLE].max == 7 * MS


def leads(recorder):
    """The mean lead at the end of each phase."""
    phases = recorder.copy_series()[0].digest(0).usual.phases
    return {phase: sums.lead / Statistic(*sums.device).count for phase, sums in phases.items()}


def test_short_phases_stay_exact_after_hours(world):
    recorder = world.recorder()
    for _ in range(3):
        world.host(3_600_000.0123)
        iterate(world, recorder, gpu_ms=0.003)
        recorder.end()
    assert finish(world, recorder).device[WHOLE].sum == 9_000


def test_lead_is_the_hosts_head_start(world):
    world.gpu(40)  # Queued before the first mark, so that only a tie can tell.
    recorder = world.recorder()
    iterate(world, recorder, host_ms=15)
    finish(world, recorder)
    assert leads(recorder) == {FIRST: 25 * MS, SECOND: 26 * MS}


@pytest.mark.parametrize("ppm", [13, -13])
def test_lead_does_not_drift(world, ppm):
    world.driver.sim_set_drift(ppm)
    recorder = world.recorder()
    world.gpu(200)
    for _ in range(6000):  # Ten minutes, over which the clocks part by 8 ms.
        iterate(world, recorder, gpu_ms=100, host_ms=100)
        recorder.poll()
    assert leads(recorder)[SECOND] == pytest.approx(200 * MS, abs=15_000)


def test_tie_that_queues_behind_training_is_neither_awaited_nor_believed(world):
    world.driver.sim_use_one_queue()
    recorder = world.recorder()
    iterate(world, recorder, gpu_ms=300)
    for _ in range(20):
        iterate(world, recorder, gpu_ms=100, host_ms=100)
        recorder.poll()
    assert world.now() == 2000 * MS
    assert leads(recorder)[SECOND] == pytest.approx(300 * MS, abs=MS)


@pytest.mark.parametrize("ppm", [13, -13])
def test_without_a_sound_tie_the_polls_hold_the_drift(world, ppm):
    world.driver.sim_use_one_queue()
    world.driver.sim_set_drift(ppm)
    recorder, chance = world.recorder(), random.Random(0)
    iterate(world, recorder, gpu_ms=50)
    for step in range(15_000):  # Ten minutes, over which the clocks part by 8 ms.
        recorder.begin(FIRST)
        recorder.count(SERIES)
        world.gpu(40)
        world.host(early := chance.uniform(0, 40))
        if step % 75 == 0:  # As the thread that saves does
            recorder.poll()
        world.host(40 - early)
        recorder.poll()
    assert leads(recorder)[FIRST] == pytest.approx(50 * MS, abs=2 * MS)


def test_marks_follow_the_current_stream_and_no_phase_is_negative(world):
    recorder = world.recorder()
    recorder.begin(FIRST)
    world.gpu(50)
    recorder.mark(SECOND)
    world.stream = world.new_stream()
    world.gpu(5)
    recorder.count(SERIES)
    assert sums(finish(world, recorder).device) == {WHOLE: 50 * MS, FIRST: 50 * MS, SECOND: 0}


@pytest.mark.parametrize("current", [-1, 0, 1], ids=["no context", "another", "its own"])
def test_works_on_any_thread_and_restores_its_context(driver_library, current):
    world = CudaWorld(driver_library, device=1)
    recorder = world.recorder()
    seen = []

    def work():
        if current >= 0:
            world.driver.sim_make_current(current)
        iterate(world, recorder, gpu_ms=4)
        seen.append(finish(world, recorder).device[WHOLE].sum)
        recorder.close()
        seen.extend(map(world.count, ["current device", "capture mode"]))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [4 * MS, current, 0]


@pytest.mark.parametrize("on_capturing_stream", [True, False])
def test_iteration_with_a_mark_inside_a_capture_is_dropped(world, on_capturing_stream):
    recorder = world.recorder()
    iterate(world, recorder, gpu_ms=2)
    recorder.begin(FIRST)
    side = world.new_stream(blocking=True)
    world.stream = side if on_capturing_stream else 0
    world.driver.sim_set_capturing(side, True)
    recorder.mark(SECOND)
    recorder.poll()
    world.driver.sim_set_capturing(side, False)
    world.stream = 0
    recorder.count(SERIES)
    iterate(world, recorder, gpu_ms=3)
    epoch = finish(world, recorder)
    assert (epoch.dropped[WHOLE].count, epoch.device[WHOLE].count, epoch.device[WHOLE].sum) == (
        1,
        2,
        5 * MS,
    )
    assert world.count("invalidated captures") == 0


def test_forked_child_makes_no_driver_call(world):
    recorder = world.recorder()
    iterate(world, recorder)
    for misuse in (lambda r: None, lambda r: r.begin(FIRST), _core.Recorder.poll):
        if (child := os.fork()) == 0:
            try:
                misuse(recorder)
                del recorder
                gc.collect()
            finally:
                os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    assert world.count("calls from children") == 0
    assert finish(world, recorder).device[WHOLE].count == 1


def test_iterations_that_are_pending_at_the_close_are_dropped_with_their_host_times(world):
    recorder = world.recorder()
    for _ in range(3):
        iterate(world, recorder, gpu_ms=50, host_ms=2)
    recorder.end()
    recorder.close()
    dropped = totals(recorder).dropped
    assert (dropped[WHOLE].count, dropped[FIRST].sum) == (3, 6 * MS)


def test_regions_that_flood_the_ring_drop_no_iteration(world):
    recorder = world.recorder(capacity=64)
    iterate(world, recorder)
    for _ in range(100):
        recorder.enter_region(REGION)
        world.gpu(1)
        recorder.leave_region(REGION)
    period = finish(world, recorder)
    assert (period.device[WHOLE].sum, period.dropped) == (101 * MS, {})
    assert 0 < recorder.missed_regions() < 100
    assert period.device[REGION].sum == (100 - recorder.missed_regions()) * MS


def test_region_across_iterations_counts_in_neither(world):
    recorder = world.recorder()
    iterate(world, recorder)
    recorder.enter_region(REGION)
    iterate(world, recorder)
    recorder.leave_region(REGION)
    assert REGION not in finish(world, recorder).device


def test_calls_that_overlap_or_lack_a_start(world):
    recorder = world.recorder()
    recorder.bind_leave_call(3)()
    recorder.bind_enter_call(1)()
    world.host(2)
    recorder.bind_enter_call(2)()
    recorder.bind_leave_call(1)()
    world.host(5)
    recorder.bind_leave_call(2)()
    calls = {key: Statistic(*it).sum for key, it in recorder.outside_calls().items()}
    assert calls == {(1, True): 2 * MS, (2, True): 5 * MS}


@pytest.mark.parametrize("phase", [0, 6])
def test_unknown_phase_is_refused(phase):
    with pytest.raises(ValueError, match=f"column {phase} is not a phase"):
        _core.Recorder(_core.HostClock(), 32, FLAT_PHASES).begin(phase)


phases = st.lists(st.tuples(st.integers(1, 5), st.integers(0, 9), st.integers(0, 9)), min_size=1)


@settings(derandomize=True, deadline=None, database=None)
@given(iterations=st.lists(phases, min_size=1, max_size=20), polls=st.booleans())
def test_phases_add_up_to_the_devices_wall_time(driver_library, iterations, polls):
    world = CudaWorld(driver_library)
    recorder = world.recorder(capacity=4096)
    try:
        for iteration in iterations:
            for index, (phase, host_ms, gpu_ms) in enumerate(iteration):
                (recorder.mark if index else recorder.begin)(phase)
                world.host(host_ms)
                world.gpu(gpu_ms)
            recorder.count(SERIES)
            if polls:
                recorder.poll()
        device = finish(world, recorder).device
    finally:
        recorder.close()
    whole, *parts = sums(device).values()
    assert device[WHOLE].count == len(iterations)
    assert whole == sum(parts) == world.now()
    assert min(statistic.min for statistic in device.values()) >= 0
