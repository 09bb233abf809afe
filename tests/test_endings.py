"""Jobs that do not finish. How soon they end is for benchmarks/endings.py to say."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import endings
from lightning_cudatime import load
from torchrun import job_environment, torchrun


@pytest.mark.slow
def test_signals_and_deaths_end_the_job_as_they_would_and_leave_a_readable_run():
    command = [sys.executable, endings.__file__, "--repeats=1"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=job_environment())
    lines = [json.loads(line) for line in printed.stdout.splitlines()]
    assert [line["ending"] for line in lines] == list(endings.ENDINGS)
    for line in lines:
        (statuses,) = line["timed"]["statuses"]
        assert None not in statuses + line["untimed"]["statuses"][0], "It hangs."
        assert [statuses] == line["untimed"]["statuses"]
        run = load(line["ending"])
        assert run.status == ("running" if line["ending"] == "rank 0 dies" else "interrupted")
        assert max(row.stages["train"].iterations for row in run.ranks if row.stages) > 10


RESTARTS = """
import os, signal, torch
from torch.utils.data import DataLoader
from jobs import Model
from lightning_cudatime import CudaIterationTimer
from rank_scenarios import RANK, ddp_trainer

class Quick(Model):
    def training_step(self, batch):
        if (RANK, self.global_step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 15, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        return self.layer(batch).sum()

trainer = ddp_trainer(CudaIterationTimer(dirpath="run"), max_epochs=3)
trainer.fit(Quick(), DataLoader(torch.ones(20, 4)))
"""


@pytest.mark.slow
def test_restart_by_torchrun_keeps_both_runs():
    Path("job.py").write_text(RESTARTS)
    # With the agent's store, gloo would find the first attempt's addresses, timer or no timer.
    own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    torchrun(
        "--standalone",
        "--local-addr=127.0.0.1",
        "--max-restarts=1",
        "job.py",
        node_environment=lambda _: own_store,
    )
    first, second = load("run/summary-1.json"), load("run")
    assert first.status != "finished"
    assert 20 <= first.stages["train"].iterations <= 30
    assert (second.status, second.stages["train"].iterations) == ("finished", 60)


SPAWNS = """
import torch
from torch.utils.data import DataLoader
from jobs import Model, make_trainer
from lightning_cudatime import CudaIterationTimer

class Fails(Model):
    def training_step(self, batch):
        return self.layer(batch).sum() * (1 // (self.global_step != 5))

trainer = make_trainer(CudaIterationTimer(dirpath="run"), strategy="ddp_fork", devices=1)
trainer.fit(Fails(), DataLoader(torch.ones(9, 4)))
"""


def test_exception_in_a_process_that_lightning_has_started():
    job = subprocess.run(
        [sys.executable, "-c", SPAWNS], env=job_environment(), stderr=subprocess.PIPE
    )
    assert b"ZeroDivisionError" in job.stderr
    assert (load("run").status, load("run").stages["train"].iterations) == ("interrupted", 5)


LOOPS = """
import ctypes, faulthandler, multiprocessing, os, signal, subprocess, sys, threading, time, torch
from lightning_cudatime import LoopTimer

def terminate():
    signal.raise_signal(signal.SIGTERM)

def hang_in_native_code():
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)

def hang_with_the_gil():
    subprocess.Popen(["sh", "-c", f"sleep 0.1; kill {os.getpid()}"])
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)

def terminate_a_worker():
    ready = multiprocessing.Event()
    context = multiprocessing.get_context("fork")
    (worker := context.Process(target=lambda: (ready.set(), time.sleep(60)))).start()
    ready.wait()
    worker.terminate()
    worker.join()
    assert worker.exitcode == -signal.SIGTERM

def loop(name, event):
    if name == "own handler":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    if name == "native handler":
        # CPython can crash on the stack of any other thread that is running.
        faulthandler.register(signal.SIGTERM, all_threads=False)
    with LoopTimer(torch.nn.Linear(2, 2), dirpath=name, print_summary=False) as timer:
        for batch in timer.wrap(range(9)):
            with timer.phase("forward"):
                if batch == 5:
                    event()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert signal.set_wakeup_fd(-1) == -1
    if name == "native handler":
        terminate()

cases = dict.fromkeys(["default", "own handler", "native handler"], terminate)
cases |= {"hung": hang_in_native_code, "holds the GIL": hang_with_the_gil}
for case in (cases | {"worker": terminate_a_worker}).items():
    (job := multiprocessing.get_context("fork").Process(target=loop, args=case)).start()
    job.join()
    print(job.exitcode)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it hangs in a mutex of glibc")
def test_sigterm_in_a_plain_loop():
    job = subprocess.run(
        [sys.executable, "-c", LOOPS], env=job_environment(), stdout=subprocess.PIPE, text=True
    )
    assert job.stdout.split() == ["-15", "7", "0", "-15", "-15", "0"]
    runs = map(load, ["own handler", "worker"])
    assert [(it.status, it.ended_by, it.stages["train"].iterations) for it in runs] == [
        ("interrupted", "SystemExit", 5),
        ("finished", None, 9),
    ]
