"""What is kept of a long run, and how much room that takes."""

import json
from collections import Counter
from itertools import accumulate, pairwise
from pathlib import Path

import pandas as pd
import pytest

import synthetic
from lightning_cudatime import _core, load
from lightning_cudatime.storage import journal
from lightning_cudatime.storage.saved_run import open_run
from saved_runs import rank_file
from simulator.virtual_time import FLAT_PHASES

REGION = len(FLAT_PHASES)


def recorded(lengths, passes=0):
    now = 0
    recorder = _core.Recorder(_core.HostClock(), 8192, FLAT_PHASES, lambda: now)
    for step, length in enumerate(lengths):
        recorder.begin(1)
        recorder.set_step(step)
        recorder.count(("train", None))
        for _ in range(passes):
            recorder.enter_region(REGION)
            recorder.leave_region(REGION)
        now += length
    recorder.end()
    recorder.poll()
    _, (columns, sums), iterations, kept = recorder.log_since("train", 0)
    blocks = list(zip(*map(json.loads, [*columns, sums[0]]), strict=True))
    return blocks, {index: json.loads(spans) for index, *_, spans, _ in iterations}, kept


@pytest.mark.parametrize(
    ("count", "width"), [(1, 1), (1024, 1), (1025, 2), (2048, 2), (2049, 4), (1_000_000, 1024)]
)
def test_blocks_grow_coarser_and_stay_exact(count, width):
    lengths = [1000 + index * 7919 % 1013 for index in range(count)]
    starts = [0, *accumulate(lengths)]
    parts = {first: lengths[first : first + width] for first in range(0, count, width)}
    assert recorded(lengths)[0] == [
        (first, first, starts[first], len(part), max(part), sum(part))
        for first, part in parts.items()
    ]


def test_marks_are_kept_of_the_latest_and_around_the_slowest():
    slow = {100 * place: 50 + place for place in range(20)}
    _, spans, kept = recorded(slow.get(index, 10) for index in range(5000))
    around = [index + offset for index in list(slow)[4:] for offset in range(-2, 3)]
    assert list(spans) == kept == [*around, *range(4744, 5000)]
    assert spans[400] == [1, 0, 54, 0, 54]


def test_passes_through_regions_cannot_swell_the_marks():
    _, spans, _ = recorded(range(300, 0, -1), passes=1000)
    assert len(spans) < 100
    assert {(len(it) // 5, it[-5]) for it in spans.values()} == {(257, 1)}


def test_appended_file_reads_as_one_that_was_written_at_once(monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_BYTES_TO_REWRITE", 1 << 30)
    for name, saves in (("once", 1), ("often", 37)):
        synthetic.write_run(synthetic.Plan(1, 4500, saves), Path(name))
    once, often = (open_run(name).ranks[0] for name in ("once", "often"))
    assert rank_file("often").stat().st_size > 3 * rank_file("once").stat().st_size
    assert often.marks() == once.marks()
    finer = often.blocks()["train"]  # Those that were written before they were joined stay apart.
    for block in once.blocks()["train"]:
        parts = [it for it in finer if 0 <= it.first - block.first < block.iterations]
        assert sum(it.iterations for it in parts) == block.iterations
        assert sum((Counter(it.sums) for it in parts), Counter()) == block.sums
    assert len(often.marks()["train"].iterations) > 256


@pytest.mark.parametrize(
    ("plan", "most_bytes"),
    [
        (synthetic.Plan(1, 30_000, 60), 700_000),
        (synthetic.Plan(1, 2048, 8, regions=256), 5_000_000),
    ],
)
def test_size_is_bounded_and_totals_are_exact(monkeypatch, plan, most_bytes):
    sizes, save = [], journal.Journal.save
    monkeypatch.setattr(
        journal.Journal,
        "save",
        lambda *it: (save(*it), sizes.append(rank_file(".").stat().st_size)),
    )
    synthetic.write_run(plan, Path())
    assert max(sizes) < most_bytes
    assert any(later < earlier for earlier, later in pairwise(sizes)), "It was never written anew."
    run = load(".")
    frame, train = pd.DataFrame(run.series), run.stages["train"]
    assert frame.iterations.sum() == train.iterations == plan.iterations
    for name, times in train.phases.items():
        assert (frame[name] * frame.iterations).sum() == pytest.approx(times.sum, rel=1e-12)
