"""`compare`, and the noise that it rests on."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from jobs import Loader, Model, hooks, ms, summarize
from lightning_cudatime import CudaIterationTimer
from lightning_cudatime.measure.steady import noise_of
from saved_runs import FORMAT_1, command, complaint, saved
from simulator.virtual_time import gpu


def verdict(before, after, limit="10%"):
    for name, steps in (("before", before), ("after", after)):
        saved(name, Model(list(map(float, steps))), Loader(len(steps)))
    return command("compare", "before", "after", "--fail-above", limit)


@pytest.mark.parametrize(
    ("after", "limit", "status"),
    [
        (12, "10%", 1),
        (12, "10", 1),
        (12, "25%", 0),
        (11, "10%", 0),
        (10.1, "0.5", 1),
        (10, "0", 0),
        (5, "10%", 0),
    ],
)
def test_limit(either_clock, after, limit, status):
    result = verdict([10] * 20, [after] * 20, limit)
    assert (result.status, "Failed" in result.out) == (status, status == 1)
    assert command("compare", "before/summary.json", "after/summary.json").status == 0


def test_change_within_the_noise_passes(cpu):
    before, after = np.random.default_rng(1).lognormal(2, 0.8, (2, 20))
    result = verdict(before, after * 1.3 * before.mean() / after.mean())
    assert re.search(r"iter_time .* \+[2-9]\d\.\d% ", result.out)
    assert (result.status, "not changed beyond the noise" in result.words) == (0, True)


def test_warm_up_and_one_stall_fail_nothing(cpu):
    assert verdict([10] * 30, [900, 300] + [10] * 28).status == 0
    assert verdict([10] * 30, [10] * 20 + [200] + [10] * 9).status == 0


def test_stall_hides_no_slower_step(cpu):
    result = verdict([10] * 100, [13] * 50 + [8000] + [13] * 49)
    assert (result.status, "Without the stalls, it is 30.0% slower" in result.words) == (1, True)


def test_fit_is_compared_with_the_fit_before_a_test(cpu):
    saved("before", Model(10))
    saved("logs/a", Model(30))
    saved("logs/b", method="test")
    result = command("compare", "before", "logs", "--fail-above", "10")
    assert (result.status, "the latest fit of 2 runs" in result.words) == (1, True)


def test_training_is_taken_from_scripts_that_end_with_a_test(cpu):
    for name, step in (("before", 10), ("after", 30)):
        saved(name, Model(step))
        saved(name, method="test")
    gate = ("compare", "before", "after", "--fail-above", "10")
    assert (command(*gate).status, command(*gate, "--method", "test").status) == (1, 0)
    assert json.loads(command("report", "after", "--json").out)["method"] == "fit"
    assert "after: there is no predict run" in complaint("report", "after", "--method=predict")


def test_slow_step_that_keeps_coming_back_is_no_noise(cpu):
    assert verdict([10] * 400, [10, 10, 10, 18] * 100).status == 1


def test_run_too_short_to_judge(cpu):
    result = verdict([10] * 20, [50, 50])
    assert (result.status, "Not judged, as a run has too few" in result.words) == (3, True)
    assert "--fail-above cannot judge" in result.err
    assert command("compare", "before", "after").status == 0
    assert verdict([10] * 20, [10] * 20).err == ""


@pytest.mark.parametrize(
    ("size", "step_ms", "status"), [(8, 20, 0), (8, 43, 0), (8, 45, 1), (1, 5, 0), (1, 6, 1)]
)
def test_gate_judges_the_samples_a_second(cpu, size, step_ms, status):
    saved("before", Model(10), DataLoader(torch.ones(40, 4), 2))
    saved("after", Model(step_ms), DataLoader(torch.ones(20 * size, 4), size))
    result = command("compare", "before", "after", "--fail-above", "10%")
    assert (result.status, "slower for each sample" in result.words) == (status, True)
    assert "The iterations differ in size" in result.words


def test_tokens_come_before_samples(cpu):
    for name, length, step_ms in (("before", 4, 10), ("after", 16, 20)):
        timer = CudaIterationTimer(dirpath=name, length_fn=torch.numel)
        summarize(Model(step_ms), DataLoader(torch.ones(40, length), 2), timer=timer)
    result = command("compare", "before", "after", "--fail-above", "10%")
    assert (result.status, "the same tokens, AFTER is 50.0% faster" in result.words) == (0, True)


@pytest.mark.parametrize(("size", "status"), [(2, 1), (8, 3)])
def test_batches_that_cannot_be_counted_are_judged_only_at_one_size(cpu, size, status):
    saved("before", Model(10), DataLoader(range(40), 2, collate_fn=str))
    saved("after", Model(20), DataLoader(range(20 * size), size, collate_fn=str))
    assert command("compare", "before", "after", "--fail-above", "10%").status == status


@pytest.mark.parametrize(
    ("dtype", "size", "status"), [(torch.float32, 8, 0), (torch.int64, 8, 3), (torch.int64, 2, 1)]
)
def test_larger_batch_from_a_loader_without_a_batch_size_is_no_failure(cpu, dtype, size, status):
    saved("before", Model(10), DataLoader([torch.ones(2, 4, dtype=dtype)] * 20, None))
    saved("after", Model(20), DataLoader([torch.ones(size, 4, dtype=dtype)] * 20, None))
    assert command("compare", "before", "after", "--fail-above", "10%").status == status


def test_sizes_that_are_not_known_are_said_to_be_assumed(cpu):
    saved("run", Model(10), [["text"] * 8] * 20)
    assert "This takes the batches to be of one size" in command("compare", "run", "run").words


def test_earlier_releases_count_of_a_sequences_length_is_not_trusted(cpu):
    loader = DataLoader(torch.ones(160, 35), 8)
    summarize(
        Model(10), loader, timer=CudaIterationTimer(dirpath="old", batch_size_fn=lambda _: 35)
    )
    saved("new", Model(10), loader)
    assert command("compare", "old", "new", "--fail-above", "10%").status == 1
    (file := Path("old", "summary.json")).write_text(
        json.dumps(json.loads(file.read_text()) | {"version": "0.1.0"})
    )
    assert command("compare", file, "new", "--fail-above", "10%").status == 0


def test_each_phase_has_its_change_and_its_noise(cpu):
    saved("before", Model(10), Loader(20, fetch_ms=4))
    slow = hooks(on_train_batch_end=lambda t: gpu(2 + t.global_step % 2))
    saved("after", Model(10), Loader(20, fetch_ms=1), callbacks=[slow])
    printed = command("compare", "before", "after").words
    assert "data_time 4.00 ms 1.00 ms -3.00 ms -75.0% 0.00 ms * " in printed
    assert "compute_time 10.00 ms 10.00 ms +0.00 ms +0.0% 0.00 ms forward" in printed
    assert re.search(r"other_time 0.00 ms 2.50 ms \+2.50 ms 0.\d\d ms \*", printed)
    assert "The setups agree" in printed


def test_setups_that_differ(cpu):
    saved("cpu", Model(), DataLoader(torch.ones(100, 4), batch_size=8))
    document = json.loads((FORMAT_1 / "finished/summary.json").read_text())
    for row in document["ranks"]:
        row["device"] = f"cuda:{row['rank']} NVIDIA H200"
    Path("baseline.json").write_text(json.dumps(document))
    assert (
        "GPU: NVIDIA H200 before, none after ranks: 2 before, 1 after "
        "batch size: 2 before, 8 after clock: GPU clock before, host clock after"
    ) in command("compare", "baseline.json", "cpu").words


def test_runs_without_a_stage_in_common(cpu):
    saved("a")
    saved("b", method="test")
    assert re.search("has train iterations and .* has test it", complaint("compare", "a", "b"))


@pytest.mark.parametrize("limit", ["ten", "-5", "nan", "inf", "1,5", ""])
def test_bad_limit(limit):
    assert "not a percentage" in complaint("compare", "a", "b", f"--fail-above={limit}")


def test_noise_leaves_out_the_warm_up_and_the_start_of_loaders(cpu):
    class StartsSlowly(Model):
        def training_step(self, batch, batch_idx):
            return self.work(10 + 500 * (self.global_step < 3))

        def on_before_batch_transfer(self, batch, dataloader_idx):
            gpu(80 * (self.global_step % 100 == 0))
            return batch

    train = saved(None, StartsSlowly(), Loader(100), max_epochs=4).stages["train"]
    assert train.phases["iter_time"].steady_noise == ms(0)


@pytest.mark.parametrize("in_a_row", [1, 10])
def test_noise_covers_the_true_mean_19_times_in_20(in_a_row):
    runs = np.random.default_rng(0).normal(1000, 100, (1000, 200 // in_a_row)).repeat(in_a_row, 1)
    covered = [
        abs(run.mean() - 1000) < noise_of([[(20, {0: it}) for it in run.reshape(10, 20).sum(1)]])[0]
        for run in runs
    ]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)
