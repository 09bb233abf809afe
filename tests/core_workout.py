"""Works every part of the core from two threads, for test_sanitizers.py. It imports no torch."""

import contextlib
import copy
import gc
import random
import sys
import threading
from pathlib import Path

import simulator.driver
from lightning_cudatime import _core
from lightning_cudatime.phases import LOADER_START, NAMES, PARENTS

USUAL = ["start_fetch", "start_transfer", "stop_transfer", "start_step", "start_backward"]
USUAL += ["expect_update", "start_update", "stop_step", "finish_training_batch"]
DRIVER_CALLS = ["cuEventRecord", "cuEventQuery", "cuCtxPopCurrent_v2", "cuEventCreate", "none"]
SERIES = ("train", None)


def read_all(thing):
    """Every property, as deep as they go."""
    if isinstance(thing, dict | list):
        for part in thing.values() if isinstance(thing, dict) else thing:
            read_all(part)
    for name, attribute in vars(type(thing)).items():
        if isinstance(attribute, property):
            read_all(getattr(thing, name))


def save(recorder):
    recorder.wait_for_driver()
    recorder.read_finished_marks()
    read_all([recorder.take_periods(), recorder.outside_calls(), recorder.opening(SERIES)])
    read_all([recorder.digest(SERIES, 2), recorder.recent_digest(SERIES, 2)])
    read_all([recorder.steady_blocks(SERIES, 2), recorder.trail("train", 1000)])
    end = recorder.known_until()
    read_all([recorder.passage_during(end - back, end, 0) for back in (10**6, 10**8, 10**12)])


def play(library, seed, iterations):
    chance, driver = random.Random(seed), simulator.driver.load(library)
    driver.sim_fail(DRIVER_CALLS[seed % 5].encode(), chance.randrange(900), chance.choice([2, 700]))
    clock = _core.CudaClock(0, lambda: 0, library) if seed % 6 else _core.HostClock()
    rules = _core.HistoryRules(LOADER_START, 2, 10**6, 10**8, 10)
    recorder = _core.Recorder(clock, chance.choice([32, 2048]), PARENTS, driver.sim_now, rules)
    marker = _core.Marker(recorder, NAMES)
    listeners = {
        name: getattr(owner, name)
        for owner in (marker, marker.step)
        for name, attribute in vars(type(owner)).items()
        if isinstance(attribute, property) and name != "step"
    }
    watches = {name: _core.Watch((it,), (), name) for name, it in listeners.items()}
    watches |= {
        str(payer): _core.Watch(*zip(recorder.call_listeners(payer)), "") for payer in (0, 1)
    }
    watch_for = _core.Shortcut({"0": watches["0"]}, watches.get, {}, "start")

    is_over = threading.Event()

    def save_all_the_time():
        while not is_over.wait(0.002):
            recorder.wait_for_driver()
            if chance.random() < 0.1:
                save(recorder)

    saver = threading.Thread(target=save_all_the_time)
    saver.start()
    for step in range(iterations):
        if step % 50 == 0:
            marker.enter_loop("train", augments=True)
        for name in USUAL:
            with (
                watch_for(name),
                watch_for(chance.choice(list(watches) if chance.random() < 0.02 else "01")),
            ):
                chance.choice([recorder.enter_region, recorder.leave_region])(len(NAMES) + step % 3)
                driver.sim_pass(chance.choice([0, 10**5, 10**5, 10**8 * (step % 40 == 9)]))
                driver.sim_enqueue(0, None, 0, chance.randrange(10**6))
        recorder.set_step(step)
        recorder.end_row(step)
        with contextlib.suppress(_core.ClockError):
            read_all([recorder.poll(), recorder.latest(SERIES), recorder.host_so_far()])
    recorder.close()
    is_over.set()
    saver.join()
    save(recorder)
    return recorder.trail("train", 0).count


class Owner:
    def answer(self, name):
        raise KeyError(name)


def outlive_owners():
    recorder = _core.Recorder(_core.HostClock(), 32, PARENTS)
    start_forward = _core.Marker(recorder, NAMES).step.start_forward
    owner = Owner()
    owner.watch = _core.Watch((start_forward,), (owner.answer,), "")
    owner.shortcut = _core.Shortcut({"known": owner.watch}, owner.answer, vars(owner), "watch")
    shortcut = owner.shortcut
    del recorder, owner
    gc.collect()
    for name in ("known", "unknown", []):
        with contextlib.suppress(TypeError, KeyError), shortcut(name):
            copy.copy(shortcut)
    del shortcut
    assert gc.collect() > 0


if __name__ == "__main__":
    assert _core.__file__.startswith(str(Path.cwd())), "This is not the core that was built for it."
    sys.setswitchinterval(1e-4)
    outlive_owners()
    measured = [play(sys.argv[1], seed, 150 if seed else 1500) for seed in range(12)]
    assert max(measured) > 1024, "The blocks were never merged."
    print("Worked out")
