"""Real torchrun jobs on gloo. Each rank runs the CUDA clock on a simulated driver of its own."""

import json
import socket
import statistics

import pytest
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.loops import _TrainingEpochLoop

import rank_scenarios
from jobs import make_trainer, ms
from lightning_cudatime import CudaIterationTimer, load
from torchrun import outcomes_of


def layout(name, nodes, per_node):
    return pytest.param((nodes, per_node), id=name, marks=pytest.mark.xdist_group(name))


@pytest.fixture(
    scope="module",
    params=[layout("two ranks", 1, 2), layout("three ranks", 1, 3), layout("two nodes", 2, 1)],
)
def job(request, driver_library, tmp_path_factory):
    nodes, per_node = request.param
    folder = tmp_path_factory.mktemp("ranks")
    return outcomes_of(rank_scenarios, driver_library, folder, nodes, per_node)


def test_rank_0s_folder_has_the_summary_of_all_ranks(job):
    outcome = job["nodes_have_own_disks"]
    first, second = (load(outcome.folder / f"disk {rank}") for rank in (0, 1))
    assert first.to_dict() == outcome.summary
    assert (first.stages["train"].iterations, first.series["rank"]) == (4 * outcome.size, [0] * 4)
    assert (second.id, second.series["iter_time"]) == (first.id, [ms(11)] * 4)


def test_ranks_agree_on_the_default_folder(job):
    outcome = job["only_rank_0_knows_the_directory"]
    assert load(outcome.folder / "lazy").series["rank"] == sorted([*range(outcome.size)] * 2)


def test_each_reduction_covers_all_ranks(job):
    outcome = job["speeds_differ"]
    steps = [base + rank for base in (10, 20, 30, 40) for rank in range(outcome.size)]
    assert outcome.shared["train/iterations"] == len(steps)
    assert outcome.shared["train/iter_time_epoch"] == ms(sum(steps) / len(steps))
    assert outcome.shared["train/iter_time_sum"] == ms(sum(steps))
    assert outcome.shared["train/iter_time_min"] == ms(10)
    assert outcome.shared["train/iter_time_max"] == ms(max(steps))
    assert outcome.shared["train/iter_time_p50"] == pytest.approx(
        statistics.median(steps) / 1000, rel=0.02
    )
    assert outcome.logger.last["train/iter_time_sum"] == outcome.shared["train/iter_time_sum"]
    assert not any(rank["advised to sync"] or rank["warnings"] for rank in outcome.ranks)


def test_step_rows_are_rank_zeros_own(job):
    outcome = job["speeds_differ"]
    assert outcome.logger.series("train/iter_time_step") == [(1, ms(15)), (3, ms(35))]
    assert not any("train/iter_time_step" in row for _, row in outcome.ranks[1]["rows"])


def test_every_rank_has_the_summary_of_all_and_only_rank_zero_prints(job):
    def means(summary):
        return [row["stages"]["train"]["device_clock"] for row in summary["ranks"]]

    outcome = job["speeds_differ"]
    summary, *others = (rank["summary"] for rank in outcome.ranks)
    assert all(means(other) == means(summary) for other in others)
    assert all(other["stages"] == summary["stages"] for other in others)
    assert summary["world_size"] == outcome.size
    assert [note[:18] for note in summary["notes"]] == ["Too few iterations"]
    assert summary["run"]["train"] == ms(100)
    for rank, row in zip(range(outcome.size), summary["ranks"], strict=True):
        assert (row["rank"], row["host"], row["device"]) == (rank, socket.gethostname(), "cpu")
        assert row["stages"]["train"]["device_clock"]["forward_time"] == ms(25 + rank)
        assert row["stages"]["train"]["host_clock"]["forward_time"] == 0
    assert [bool(rank["printed"]) for rank in outcome.ranks] == [True] + [False] * len(others)
    assert json.loads((outcome.folder / "speeds/summary.json").read_text()) == summary


def test_summary_says_that_sync_batchnorm_hides_waits(job):
    summary = job["has_sync_batchnorm"].summary
    assert not summary["sees_all_waits"]
    assert "inside SyncBatchNorm cannot be seen" in summary["notes"][0]


def test_throughput_is_over_all_ranks(job):
    outcome = job["batch_sizes_differ"]
    samples = sum(1 + rank + 5 for rank in range(outcome.size))
    throughput = outcome.summary["stages"]["train"]["throughput"]
    assert throughput["samples_per_second"] == pytest.approx(samples / 0.020)


def test_evaluation_takes_as_long_as_its_slowest_rank(job):
    outcome = job["counts_differ"]
    validation = outcome.summary["stages"]["validation"]
    seconds = (2 + outcome.size) * 0.010
    rate = validation["throughput"]["samples_per_second"]
    assert rate == pytest.approx(2 * validation["iterations"] / seconds)


def test_cost_of_one_rank_is_not_spread_over_all(job):
    outcome = job["hosts_differ"]
    train = outcome.summary["stages"]["train"]
    costs = [(cost["name"], cost["rank"], cost["sum"]) for cost in train["host_costs"][:2]]
    assert costs == [("SlowLogger", 0, ms(4 * 30)), ("Slow", 1, ms(4 * 8))]
    assert "SlowLogger 30.00 ms rank 0 host" in outcome.printed
    assert "Starting loaders took 200.00 ms on rank 1" in outcome.printed


def test_slow_majority_is_named_and_warm_up_is_each_ranks_own(job):
    outcome = job["all_but_rank_zero_are_slow"]
    assert [each["rank"] for each in outcome.summary["findings"]] == [*range(1, outcome.size)]
    assert "Rank 0" not in outcome.printed
    assert outcome.summary["stages"]["test"]["warm_up"]["excess"] == ms(10)


def test_regions_that_only_some_ranks_enter(job):
    outcome = job["regions_differ"]
    assert outcome.shared["train/region/everywhere_epoch"] == ms(6)
    assert outcome.shared["train/region/rank 1_epoch"] == ms(6 / outcome.size)
    assert outcome.logger.values("train/region/late_sum") == [ms(12)]


def test_limit_on_regions_holds_for_all_ranks_together(job):
    outcome = job["too_many_regions_together"]
    assert len(outcome.summary["stages"]["test"]["regions"]) == 256
    assert [len(warnings) for warnings in outcome.warnings] == [1] * outcome.size
    assert "'1-56' and later names are ignored" in outcome.warnings[0][0]


def test_mean_is_exact_when_counts_differ(job):
    outcome = job["counts_differ"]
    assert outcome.shared["validation/iterations"] == {2: 7, 3: 12}[outcome.size]
    assert outcome.shared["validation/iter_time_epoch"] == ms(10)


def test_rank_without_samples(job):
    outcome = job["one_rank_is_empty"]
    assert outcome.shared["validation/iterations/dataloader_idx_0"] == {2: 2, 3: 6}[outcome.size]
    assert outcome.shared["validation/iterations/dataloader_idx_1"] == outcome.size - 1
    assert outcome.logger.last["validation/iter_time_epoch/dataloader_idx_1"] == ms(10)
    assert outcome.shared["score"] == (outcome.size - 1) / 2


def test_no_rank_has_samples(job):
    assert job["all_ranks_are_empty"].shared == {}
    assert not any(job["all_ranks_are_empty"].warnings)


def test_rank_that_skips_validation_altogether(job):
    outcome = job["one_rank_skips_the_stage"]
    assert outcome.logger.values("validation/iter_time_sum") == [ms(9)] * 2
    assert outcome.logger.values("train/iterations") == [2 * outcome.size] * 2
    (message,) = outcome.warnings[0]
    assert "each rank's own" in message
    assert "allow_zero_length_dataloader_with_multiple_devices" in message
    assert outcome.summary["stages"]["validation"]["iterations"] == 2 * 3 * (outcome.size - 1)


def test_summary_of_a_test_that_rank_zero_skips(job):
    outcome = job["one_rank_skips_the_test"]
    test = outcome.summary["stages"]["test"]
    assert test["iterations"] == 3 * (outcome.size - 1)
    assert test["phases"]["iter_time"]["min"] == ms(4)
    assert outcome.summary["run"]["test"] == 0


def test_phase_of_one_rank_counts_as_zero_on_the_others(job):
    shared = job["one_rank_augments"].shared
    assert (shared["test/augment_time_sum"], shared["test/augment_time_min"]) == (ms(12), 0)


@pytest.mark.parametrize("name", ["behind_tqdm", "behind_rich", "added_by_the_module"])
def test_progress_bar_and_users_collectives_do_not_deadlock(job, name):
    outcome = job[name]
    assert outcome.logger.values("train/iterations") == [2 * outcome.size] * 3
    assert outcome.shared["loss_epoch"] == outcome.shared["score"] == (outcome.size - 1) / 2


@pytest.mark.skipif(
    not hasattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor"), reason="Lightning before 2.5.2"
)
def test_broadcast_is_not_the_loaders_time_but_exposes_it(job):
    shared = job["slow_broadcast"].shared
    assert shared["train/sync_time_epoch"] == ms(7)
    assert shared["train/other_time_epoch"] == 0
    assert shared["train/data_time_epoch"] == ms(30)
    assert shared["train/compute_time_epoch"] == ms(100)


def test_predict_is_reduced(job):
    outcome = job["predicts"]
    assert outcome.logger.values("predict/iterations") == [{2: 3, 3: 6}[outcome.size]]


@pytest.mark.skipif(not rank_scenarios.HAS_TIMED_VALIDATION, reason="not in this Lightning")
def test_ranks_that_validate_after_different_batches(job):
    outcome = job["validates_by_the_clock"]
    assert outcome.logger.values("validation/iterations") == [2]
    assert outcome.logger.last["train/iterations"] == 4 * outcome.size
    (message,) = outcome.warnings[0]
    assert "val_check_interval" in message
    assert outcome.summary["stages"]["validation"]["iterations"] == 2 * outcome.size


@pytest.mark.parametrize(
    ("name", "failing_rank"), [("driver_fails_on_one_rank", 1), ("timing_fails_on_one_rank", 0)]
)
def test_failed_rank_still_joins(job, name, failing_rank):
    outcome = job[name]
    assert outcome.shared["train/iterations"] == 3 * (outcome.size - 1)
    assert outcome.shared["train/dropped"] == 3
    assert outcome.shared["train/iter_time_epoch"] == ms(10)
    expected = [int(rank == failing_rank) for rank in range(outcome.size)]
    assert [len(warnings) for warnings in outcome.warnings] == expected


def test_four_collectives_an_epoch_and_none_in_the_loop(job):
    assert job["counts_collectives"].logger.last["collectives at"] == [0] + [5] * 4 + [10] * 4


def test_full_disk_on_one_rank(job):
    outcome = job["disk_is_full_on_one_rank"]
    told = [["No space left" in message for message in rank] for rank in outcome.warnings]
    assert told == [[True] * (rank == 1) for rank in range(outcome.size)]
    run = load(outcome.folder / "full")
    assert run.stages["train"].iterations == 6 * outcome.size
    assert run.notes[0].startswith("On rank 1, saving the run has failed: OSError in `")


@pytest.mark.slow
def test_ddp_spawn():
    timer = CudaIterationTimer(dirpath="run")
    trainer = make_trainer(
        timer, strategy="ddp_spawn", devices=2, limit_train_batches=3, logger=False
    )
    trainer.fit(BoringModel())
    assert trainer.callback_metrics["train/iterations"] == 6
    assert trainer.callback_metrics["train/compute_time_sum"] > 0
    run = load("run")
    assert run.stages["train"].iterations == run.series["stage"].count("train") == 6
    with pytest.raises(RuntimeError, match=r"pass .run. to lightning_cudatime\.load"):
        timer.summary()


def test_plain_loop_is_reduced_over_its_own_group(job):
    outcome = job["plain_loop_in_a_subgroup"]
    alone, *others = outcome.ranks
    steps = [10 * (rank + 1) for rank in range(1, outcome.size)]
    assert (alone["metrics"]["train/iter_time"], alone["summary"]["world_size"]) == (ms(10), 1)
    for rank in others:
        assert rank["metrics"]["train/iter_time"] == ms(statistics.mean(steps))
    assert [bool(rank["rows"]) for rank in others] == [True] + [False] * (len(others) - 1)
    assert load(outcome.folder / "group True").stages["train"].iterations == 4 * len(others)
    assert not any(outcome.warnings)
