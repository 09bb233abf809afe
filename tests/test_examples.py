"""The examples, as their first lines say to run them."""

import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from lightning_cudatime import load
from torchrun import job_environment, torchrun

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
PARTS = ["data_time", "transfer_time", "compute_time", "sync_time", "other_time"]


def run_on_two_cpu_ranks(name):
    printed = torchrun(EXAMPLES / name, node_environment=lambda _: {"CUDA_VISIBLE_DEVICES": ""})
    assert not re.search("RuntimeWarning|lightning_cudatime.*Warning", printed)
    assert printed.count("lightning-cudatime: 2 ranks, host clock") == 1
    run = load("lightning_logs")
    assert (run.method, run.status, run.sees_all_waits) == ("loop", "finished", True)
    train = run.stages["train"]
    assert (train.iterations, train.batch_size, train.input.loaders[0].batch_size) == (
        128,
        128,
        128,
    )
    means = {name: phase.mean for name, phase in train.phases.items()}
    assert sum(means[name] for name in PARTS) == pytest.approx(means["iter_time"])
    assert min(means[name] for name in ("backward_time", "gradient_sync_time")) > 0
    assert run.findings
    return run, printed


def test_plain_ddp():
    _, printed = run_on_two_cpu_ranks("plain_ddp.py")
    assert len(re.findall(r"Epoch \d: 0\.\d+ s an iteration", printed)) == 2


def test_fabric():
    run, _ = run_on_two_cpu_ranks("fabric_loop.py")
    rows = pd.read_csv("lightning_logs/fabric/version_0/metrics.csv")
    assert (list(rows["train/iterations"]), list(rows["validation/iterations"])) == (
        [64] * 2,
        [8] * 2,
    )
    whole = run.stages["train"].phases["iter_time"].sum
    assert rows["train/iter_time_sum"].sum() == pytest.approx(whole)


def test_guides_job_is_found_to_wait_for_its_loader():
    command = [sys.executable, EXAMPLES / "slow_loader.py", "before", "--batches=40"]
    subprocess.run(command, check=True, env=job_environment() | {"CUDA_VISIBLE_DEVICES": ""})
    assert "input_bound" in [finding.kind for finding in load("before").findings]
