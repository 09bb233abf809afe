"""The timer is a guest in the process: a job does with it exactly what it does without."""

import copy
import gc
import inspect
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

import habits
from jobs import Loader, Model, hooks, make_trainer, summarize
from lightning_cudatime import CudaIterationTimer, LoopTimer, load
from lightning_cudatime.failures import Failures
from lightning_cudatime.measure import system
from lightning_cudatime.measure.frames import frames_of_loop
from lightning_cudatime.measure.sampler import Sampler
from torchrun import job_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the jobs fork, and read /proc")

SEEDS = {"loop": range(6), "lightning": range(6, 12), "transformers": range(12, 18)}


def python(*arguments, **options):
    environment = job_environment() | {"PYTHONUNBUFFERED": ""}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, timeout=600, **options)


@pytest.mark.slow
@pytest.mark.parametrize("framework", habits.FRAMEWORKS)
def test_job_is_the_same_with_and_without_the_timer(framework):
    with Path("log").open("w") as log:
        python(habits.__file__, framework, *SEEDS[framework], stdout=log, stderr=log, check=True)
    assert "RuntimeWarning: lightning-cudatime" not in Path("log").read_text()
    for seed in SEEDS[framework]:
        untimed, timed = (
            list(map(json.loads, Path(f"{seed}-{kind}/notes").read_text().splitlines()))
            for kind in ("untimed", "timed")
        )
        assert sum(name == "weights" for name, _ in untimed) >= habits.LAST_STEP
        for expected, found in zip(untimed, timed, strict=True):
            assert found == expected, f"seed {seed}"
    sampled = (load(run).ranks[0].profile("train", "usual") for run in Path().glob("*-timed/run"))
    assert any(sampled), "No job has met a burst."


IMPORTS = """
import logging, random, sys
def load(name):
    return __import__(name, fromlist=["*"])
def timers():
    random.seed(0)
    from lightning_cudatime import CudaIterationTimer, LoopTimer
    assert random.random() == random.Random(0).random()
namespace, comes_first = sys.argv[1:]
if comes_first == "timer":
    timers()
pl = load(namespace)
logging.getLogger(namespace).setLevel(logging.ERROR)
other = logging.getLogger("torchmetrics" if comes_first == "timer" else "lightning")
other.setLevel(logging.CRITICAL)
timers()
pl.Trainer(logger=False)
assert (other.level, logging.root.handlers) == (logging.CRITICAL, [])
"""


@pytest.mark.parametrize(
    ("namespace", "comes_first"),
    [
        ("lightning.pytorch", "lightning"),
        ("pytorch_lightning", "lightning"),
        ("pytorch_lightning", "timer"),
    ],
)
def test_import_changes_no_random_state_and_no_log_setting(namespace, comes_first):
    job = python("-c", IMPORTS, namespace, comes_first, capture_output=True, text=True)
    assert (job.returncode, job.stderr) == (0, "")


PEAKS = """
import logging, lightning, torch
from lightning_cudatime import LoopTimer
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
LoopTimer(torch.nn.Linear(1, 1), peak_flops=torch.float32, print_summary=False).close()
lightning.Trainer(logger=False)
"""


def test_looking_up_a_peak_leaves_lightning_silent():
    job = python("-c", PEAKS, capture_output=True, text=True)
    assert (job.returncode, job.stderr) == (0, "")


PRINTS = """
import os, sys, torch
from lightning_cudatime import LoopTimer

def closed():
    reader, writer = os.pipe()
    os.close(reader)
    return writer

def full_pipe():
    _, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(1 << 20))
    os.set_blocking(writer, True)
    os.dup2(writer, 2)  # As after 2>&1
    return writer

def full_disk():
    return os.open("/dev/full", os.O_WRONLY)

for stream in (closed, full_disk, full_pipe):
    os.dup2(stream(), 1)
    with LoopTimer(torch.nn.Linear(1, 1), dirpath=stream.__name__) as timer:
        list(timer.wrap(range(5)))
"""


def test_closed_or_full_stdout_harms_nothing():
    job = python("-c", PRINTS, stderr=subprocess.PIPE, text=True)
    assert job.returncode == 0
    assert job.stderr.count("lightning-cudatime: printing failed") == 2
    assert {load(run).status for run in ("closed", "full_disk", "full_pipe")} == {"finished"}


@pytest.mark.parametrize("fileno", [lambda _: -1, lambda _: os.fstat(-1)])
def test_stream_that_is_no_file_gets_the_table(monkeypatch, fileno):
    stream = type("Tee", (io.StringIO,), {"fileno": fileno})()
    monkeypatch.setattr(sys, "stdout", stream)
    with LoopTimer(torch.nn.Linear(1, 1)) as timer:
        list(timer.wrap(range(5)))
    assert "train, 5 iterations" in stream.getvalue()


def test_no_python_runs_in_the_collectors_callback():
    calls = []
    with LoopTimer(torch.nn.Linear(1, 1), print_summary=False) as timer:
        for _ in timer.wrap(range(1)):
            gc.collect()  # So that no finalizer is left to run
            sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
            gc.collect()
            sys.setprofile(None)
    assert [code for code in calls if "lightning_cudatime" in code.co_filename] == []
    (cost,) = timer.summary().stages["train"].host_costs
    assert (cost.kind, cost.calls >= 2) == ("garbage_collection", True)


def test_stack_of_a_busy_thread_is_read_whole_and_no_deeper_than_the_limit():
    def recurse(depth):
        return [recurse(depth - 1), []] if depth else []

    def churn():
        while not is_over.is_set():
            recurse(600)

    is_over, earlier = threading.Event(), sys.getswitchinterval()
    (thread := threading.Thread(target=churn)).start()
    sys.setswitchinterval(1e-6)
    try:
        stacks = [frames_of_loop(thread.ident) for _ in range(3000)]
    finally:
        sys.setswitchinterval(earlier)
        is_over.set()
        thread.join()
    assert max(map(len, stacks)) == 256
    assert all(len(stack) == 256 or stack[0].module == "threading" for stack in stacks)


def test_hook_that_is_put_back_after_its_burst_removes_itself():
    sampler = Sampler(Failures(0), lambda: (None, None, None))
    assert sampler.start(60)
    saved = sys.getprofile()
    sys.setprofile(None)
    sampler.stop()
    sys.setprofile(saved)
    abs(1)
    assert sys.getprofile() is None


def test_hook_that_is_put_back_in_its_burst_goes_on_sampling():
    sampler = Sampler(Failures(0), lambda: (None, None, None))
    assert sampler.start(60)
    sys.setprofile(sys.getprofile())
    time.sleep(0.01)
    sampler.stop()
    assert "time.sleep" in [stack.frames[-1].function for stack, _ in sampler.take()]


def give_up(*_):
    raise TimeoutError


def give_up_once(number, _):
    signal.signal(number, signal.SIG_IGN)
    raise TimeoutError


@pytest.mark.parametrize("handler", [give_up, partial(give_up, "a label"), give_up_once])
def test_alarm_that_strikes_in_the_timers_code_reaches_the_job(cpu, handler):
    earlier = signal.signal(signal.SIGUSR1, handler)
    timer = CudaIterationTimer(length_fn=lambda _: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError):
            summarize(Model(), Loader(3), timer=timer)
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_alarm_that_strikes_in_a_sample_skips_no_call_of_the_jobs():
    def work_under_the_lock():
        with lock:
            sampler.start(60)
            is_in_the_loop.append(True)
            for _ in range(10**6):  # It makes no call, so the sample falls on the lock's release.
                pass
        time.sleep(0)

    def labels():
        if is_in_the_loop:
            signal.raise_signal(signal.SIGUSR1)
        return None, None, None

    lock, sampler, is_in_the_loop = threading.Lock(), Sampler(Failures(0), labels), []
    earlier = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError):
            work_under_the_lock()
    finally:
        sampler.stop()
        signal.signal(signal.SIGUSR1, earlier)
    assert not lock.locked()


def test_patched_method_still_tells_of_itself(cpu):
    def look(trainer):
        method = trainer.strategy.batch_to_device
        seen.add((method.__name__, *inspect.signature(method).parameters))

    seen = set()
    for timers in ([], [CudaIterationTimer()]):
        make_trainer(*timers, hooks(on_train_batch_end=look)).fit(Model(), range(2))
    assert seen == {("batch_to_device", "batch", "device", "dataloader_idx")}


def test_alarm_is_not_taken_for_a_missing_file(monkeypatch):
    assert system.read(Path("missing")) == ""
    monkeypatch.setattr(Path, "read_text", lambda *_, **__: give_up())
    with pytest.raises(TimeoutError):
        system.read(Path("missing"))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda thing: thing])
def test_copy_or_pickle_holds_nothing_of_the_timers(cpu, duplicate):
    pickles = []

    def save(trainer):
        callbacks, trainer.callbacks = trainer.callbacks, []
        pickles.append(pickle.dumps(duplicate(trainer)))
        trainer.callbacks = callbacks

    make_trainer(CudaIterationTimer(), hooks(on_train_batch_end=save)).fit(Model(), range(2))
    assert pickles
    assert not any(b"lightning_cudatime" in pickled for pickled in pickles)


def test_pickled_timer_has_its_options_and_no_summary(cpu):
    timer = CudaIterationTimer(reduce_fx="max", print_summary=False)
    before = pickle.dumps(timer)
    summarize(Model(), Loader(3), timer=timer)
    with LoopTimer(Model(), print_summary=False) as loop_timer:
        list(loop_timer.wrap(Loader(3)))
    for used in (timer, loop_timer):
        pickled = pickle.dumps(used)
        assert b"Summary" not in pickled
        with pytest.raises(RuntimeError, match="There is no summary"):
            pickle.loads(pickled).summary()
    assert pickle.loads(pickle.dumps(timer))._options == pickle.loads(before)._options


KILLED = """
import os, signal, time, torch
from lightning_cudatime import LoopTimer

with LoopTimer(torch.nn.Linear(1, 1)) as timer:
    for step, _ in enumerate(timer.wrap(torch.utils.data.DataLoader(range(99), num_workers=2))):
        time.sleep(0.01)
        if step == 50:
            os.killpg(0, signal.SIGKILL)
"""


def test_killed_job_with_workers_leaves_nothing_of_the_timers(monkeypatch):
    with TemporaryDirectory() as temporary:  # A test's own folder is too deep for torch's sockets.
        monkeypatch.setenv("TMPDIR", temporary)
        assert python("-c", KILLED, start_new_session=True).returncode == -signal.SIGKILL
        assert [path for path in Path(temporary).iterdir() if "cudatime" in path.name] == []
