"""Real torchrun jobs on gloo. Each rank runs the CUDA clock on a simulated driver of its own."""

import json

import pytest
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.loops import _TrainingEpochLoop

import rank_scenarios
from jobs import MemoryLogger, make_trainer, ms
from torchrun import torchrun


def layout(name, nodes, per_node):
    return pytest.param((nodes, per_node), id=name, marks=pytest.mark.xdist_group(name))


class Outcome:
    """One scenario, on all ranks."""

    def __init__(self, ranks):
        self.ranks = ranks
        self.size = len(ranks)
        self.logger = MemoryLogger()
        self.logger.rows = ranks[0]["rows"]
        self.warnings = [rank["warnings"] for rank in ranks]

    @property
    def shared(self):
        """The epoch's figures, which must be the same on every rank."""
        first, *others = (
            {key: value for key, value in rank["metrics"].items() if not key.endswith("_step")}
            for rank in self.ranks
        )
        assert all(other == first for other in others)
        return first


@pytest.fixture(
    scope="module",
    params=[layout("two ranks", 1, 2), layout("three ranks", 1, 3), layout("two nodes", 2, 1)],
)
def job(request, driver_library, tmp_path_factory):
    nodes, per_node = request.param
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(rank_scenarios.__file__, driver_library, folder, nodes=nodes, per_node=per_node)
    ranks = [json.loads((folder / f"rank{r}.json").read_text()) for r in range(nodes * per_node)]
    return {name: Outcome([rank[name] for rank in ranks]) for name in rank_scenarios.SCENARIOS}


def test_each_reduction_covers_all_ranks(job):
    outcome = job["speeds_differ"]
    steps = [base + rank for base in (10, 20, 30, 40) for rank in range(outcome.size)]
    assert outcome.shared["train/iterations"] == len(steps)
    assert outcome.shared["train/iter_time_epoch"] == ms(sum(steps) / len(steps))
    assert outcome.shared["train/iter_time_sum"] == ms(sum(steps))
    assert outcome.shared["train/iter_time_min"] == ms(10)
    assert outcome.shared["train/iter_time_max"] == ms(max(steps))
    assert outcome.logger.last["train/iter_time_sum"] == outcome.shared["train/iter_time_sum"]
    assert not any(rank["advised to sync"] or rank["warnings"] for rank in outcome.ranks)


def test_step_rows_are_rank_zeros_own(job):
    outcome = job["speeds_differ"]
    assert outcome.logger.series("train/iter_time_step") == [(1, ms(15)), (3, ms(35))]
    assert not any("train/iter_time_step" in row for _, row in outcome.ranks[1]["rows"])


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
    assert shared["train/other_time_epoch"] == ms(7)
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


def test_three_collectives_an_epoch_and_none_in_the_loop(job):
    assert job["counts_collectives"].logger.last["all-reduces at"] == [5] * 3 + [10] * 3


def test_ddp_spawn():
    trainer = make_trainer(strategy="ddp_spawn", devices=2, limit_train_batches=3, logger=False)
    trainer.fit(BoringModel())
    assert trainer.callback_metrics["train/iterations"] == 6
    assert trainer.callback_metrics["train/compute_time_sum"] > 0
