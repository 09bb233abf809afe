"""Runs that format 1 was released with. Every later release must open them as they are.

`finished` is of the first release: two ranks on the simulated driver, of which rank 1 has a slow
loader, and rank 0 one slow callback. `killed` is a copy of the same folder from mid-run.

The others are of commit 5dd870f, on two CPU ranks. `traced` has a kernel trace, and a hang of rank
1 that went by. In `hung`, rank 1 held the GIL until the job was killed.
"""

import json

import pytest

from jobs import ms
from lightning_cudatime import load
from saved_runs import FORMAT_1, assert_holds, command


@pytest.mark.parametrize("name", ["finished", "traced"])
def test_summary_opens_whole(name):
    stored = json.loads((FORMAT_1 / name / "summary.json").read_text())
    assert_holds(load(FORMAT_1 / name).to_dict(), stored)


@pytest.mark.parametrize(("name", "iterations"), [("finished", 80), ("killed", 76)])
def test_figures(name, iterations):
    run = load(FORMAT_1 / name)
    train = run.stages["train"]
    assert (run.world_size, run.clock, train.iterations) == (2, "cuda", iterations)
    assert train.regions["attention"].mean == ms(100)
    assert train.phases["data_time"].p95 == pytest.approx(0.4, rel=0.02)
    assert (run.findings[0].kind, run.findings[0].rank) == ("straggler", 1)
    series = run.series
    assert series["stage"].count("train") == iterations
    assert series["data_time"][series["rank"].index(1) + 5] == ms(400)


@pytest.mark.parametrize(
    ("name", "baseline", "says"),
    [
        ("finished", "finished", "straggler (train, rank 1)"),
        ("killed", "finished", "straggler (train, rank 1)"),
        ("traced", "traced", "`read_shard` (train.py:"),
        ("hung", "hung", "`read_shard` (train.py:"),
    ],
)
def test_every_command(name, baseline, says):
    run = FORMAT_1 / name
    assert says in command("report", run).words
    assert command("report", run, "--html", "page.html").status == 0
    assert "of 2 ranks" in command("trace", run, "-o", "trace.json").out
    assert command("compare", FORMAT_1 / baseline, run, "--fail-above", "10").status == 0


def test_hang_that_held_the_gil_keeps_its_line():
    run = load(FORMAT_1 / "hung")
    assert (run.findings[0].kind, run.findings[0].rank) == ("hang", 1)
    says = "at step 120 in `read_shard` (train.py:13), while native code holds the GIL"
    assert says in run.findings[0].message


def test_trace_and_the_hang_that_went_by():
    run = load(FORMAT_1 / "traced")
    tracing, (hang,) = run.ranks[0].tracing, run.hangs
    assert [step.number for step in tracing.trace.steps] == [60, 61]
    assert (hang.is_over, hang.groups[0].position.line.function) == (True, "read_shard")
    assert sum(run.series["iterations"]) == 300
    inspected = json.loads(command("inspect", FORMAT_1 / "traced", "--json").out)
    assert [step["number"] for step in inspected["steps"]] == [60, 61]
