"""The benchmarks run, and can give a wrong mark. What they measure is no matter for a test."""

import re
import signal
import subprocess
import sys
import time
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import on_gpu
import readiness
from cases import HEALTHY, Case
from jobs import Loader, Model, summarize
from lightning_cudatime import CudaIterationTimer
from two_ranks import failures_in

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "diagnosis.py"


def summary_of(*findings):
    keys = ("kind", "rank", "phase", "message")
    return {"findings": [dict(zip(keys, finding, strict=True)) for finding in findings]}


@pytest.mark.parametrize(
    ("findings", "is_right"),
    [
        ([("straggler", 1, "data_time", "slow disk")], True),
        ([], False),
        ([("input_bound", 1, "data_time", "slow disk")], False),
        ([("straggler", 0, "data_time", "slow disk")], False),
        ([("straggler", 1, "other_time", "slow disk")], False),
        ([("straggler", 1, "data_time", "slow")], False),
        ([("straggler", 1, "data_time", "slow disk"), ("straggler", 2, None, "")], False),
    ],
)
def test_verdict_must_be_right_in_every_part(findings, is_right):
    case = Case("name", HEALTHY, "straggler", 1, "data_time", says="disk")
    assert case.is_right(summary_of(*findings)) == is_right


@pytest.mark.slow
def test_one_case_from_start_to_end():
    command = [sys.executable, SCRIPT, "--only", "slow transfer"]
    job = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert "Right verdicts: 1 of 1" in job.stdout
    row = re.search(r"transfer_bound transfer_time +right +(\S+) +(\S+) +(\S+)%", job.stdout)
    predicted, measured, error = map(float, row.groups())
    assert error == pytest.approx(100 * (predicted / measured - 1), abs=0.5)
    assert job.returncode == ("Predictions within 10%: 1 of 1" not in job.stdout)


def test_gpu_harness_goes_on_after_a_failure_and_a_hang_and_keeps_its_deadline():
    hangs = "import subprocess, sys; print('before', flush=True); subprocess.run(['sleep', '600'])"
    parts = [
        on_gpu.Part("hangs", 2, ["-c", hangs]),
        on_gpu.Part("fails", 60, ["-c", "raise SystemExit(3)"]),
        on_gpu.Part("works", 60, ["-c", "print('a figure')"]),
    ]
    written = []
    assert not on_gpu.run_all(parts, time.monotonic() + 200, written.append)
    text = "".join(written)
    for expected in ("| fails | FAILED with status 3", "before", "| hangs | stopped after 2 s"):
        assert expected in text
    assert ("a figure" in text, "| works | passed" in text) == (True, True)

    assert on_gpu.run_all(parts[2:], time.monotonic() + 200, written.append)
    assert not on_gpu.run_all(parts[2:], time.monotonic(), written.append)
    assert "no time was left" in written[-1]


def test_gpu_harness_ends_with_the_last_lines_of_what_failed():
    fails = r"print('early', *range(99), sep='\n'); raise SystemExit('the cause')"
    parts = [
        on_gpu.Part("fails", 60, ["-u", "-c", fails]),
        on_gpu.Part("works", 60, ["-c", "print('a figure')"]),
    ]
    written = []
    on_gpu.run_all(parts, time.monotonic() + 200, written.append)
    ending = "".join(written).partition("## In all")[2]
    assert ending.endswith("98\nthe cause\n```\n")
    assert ("early" in ending, "a figure" in ending) == (False, False)


def test_gpu_harness_interrupts_a_part_so_that_it_prints_its_failures(request):
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a shell's background
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    slow = "import time\ntry: time.sleep(600)\nfinally: print('the failures so far')"
    written = []
    on_gpu.run_all([on_gpu.Part("slow", 3, ["-c", slow])], time.monotonic() + 200, written.append)
    assert "the failures so far\n" in written


def test_gpu_harness_stops_at_a_failed_check():
    parts = [
        on_gpu.Part("check", 60, ["-c", "raise SystemExit('the cure')"], is_needed=True),
        on_gpu.Part("later", 60, ["-c", "print('a figure')"]),
    ]
    written = []
    assert not on_gpu.run_all(parts, time.monotonic() + 200, written.append)
    assert ("".join(written).endswith("the cure\n```\n"), "a figure\n" in written) == (True, False)


def test_gpu_parts_fit_into_the_budget():
    Path("a-1-py3-none-any.whl").touch()
    parts = on_gpu.parts(Path("site"), Path(), is_rehearsal=False)
    assert sum(part.seconds for part in parts) <= on_gpu.MOST_SECONDS


def test_gpu_check_covers_each_dependency_and_names_the_cure(monkeypatch):
    required = map(Requirement, requires("lightning-cudatime"))
    assert {it.name for it in required if not it.marker} <= readiness.NEEDS.keys()
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(SystemExit, match=r'make wheels FOR=3\.\d+ .*MISSING="nvidia-ml-py"'):
        readiness.main()


def test_demo_that_speeds_up_has_not_failed(cpu):
    summary = summarize(Model([500] * 10 + [1000] * 60 + [500] * 60), Loader(130))
    assert summary.notes[0].startswith("The latest iterations are faster")
    assert failures_in(summary) == []


def test_demo_whose_timer_has_failed_is_caught(cpu):
    timer = CudaIterationTimer(length_fn=lambda batch: 1 // 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        (failure,) = failures_in(summarize(Model(10), Loader(20), timer=timer))
    assert "ZeroDivisionError" in failure
