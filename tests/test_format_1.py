"""Runs that format 1 was released with. Every later release must open them as they are.

Two ranks on the simulated driver, of which rank 1 has a slow loader, and rank 0 one slow callback.
`killed` is a copy of the same folder from mid-run.
"""

import json

import pytest

from jobs import ms
from lightning_cudatime import load
from saved_runs import FORMAT_1, assert_holds, command


def test_summary_opens_whole():
    stored = json.loads((FORMAT_1 / "finished/summary.json").read_text())
    assert_holds(load(FORMAT_1 / "finished").to_dict(), stored)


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


@pytest.mark.parametrize("name", ["finished", "killed"])
def test_every_command(name):
    run = FORMAT_1 / name
    assert "straggler (train, rank 1)" in command("report", run).out
    assert command("report", run, "--html", "page.html").status == 0
    assert "of 2 ranks" in command("trace", run, "-o", "trace.json").out
    assert command("compare", FORMAT_1 / "finished", run, "--fail-above", "10").status == 0
