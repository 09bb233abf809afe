"""The summary and its findings while an epoch goes on."""

import json
from itertools import islice
from pathlib import Path

import pytest

import live_scenarios
from faults import AMONG_RANKS
from jobs import Loader, Model, Stream, hooks, summarize
from lightning_cudatime import CudaIterationTimer
from lightning_cudatime.running import monitor
from lightning_cudatime.running.reporter import round_times
from simulator.virtual_time import host
from torchrun import outcomes_of

pytestmark = pytest.mark.xdist_group("live")

STRAGGLER = [["straggler", 1]]


def watch(model, loader, *callbacks, timer=None, **arguments):
    """Each version of the file that was there while the job ran."""
    file, versions = Path("summary.json"), []

    def look(_):
        if file.exists() and (summary := json.loads(file.read_text())) not in versions:
            versions.append(summary)

    timer = timer or CudaIterationTimer(dirpath=".")
    callbacks = [*callbacks, hooks(on_train_batch_end=look)]
    summarize(model, loader, timer=timer, callbacks=callbacks, **arguments)
    return versions


def news(capsys):
    return capsys.readouterr().out.split("lightning-cudatime: 1 rank")[0]


def test_file_is_current_and_a_costly_finding_is_printed_once(either_clock, capsys):
    versions = watch(Model(100), Stream(None, 400), max_steps=250)
    walls = [summary["run"]["wall"] for summary in versions]
    assert len(walls) >= 4
    assert all(later - earlier < 22 for earlier, later in zip([0, *walls], walls, strict=False))
    assert {summary["findings"][0]["kind"] for summary in versions} == {"input_bound"}
    assert news(capsys).count("input_bound") == 1


def test_small_costs_and_a_warm_up_are_not_printed(cpu, capsys):
    versions = watch(Model([10_000] + [450] * 99), Loader(100, 50))
    assert [it["kind"] for it in versions[1]["findings"]] == ["startup_bound", "input_bound"]
    assert news(capsys).strip() == ""


def test_stall_is_printed_once_it_has_come_again(cpu, capsys):
    printed = {}

    def save(trainer):
        host(25_000 * (trainer.global_step in (20, 100)))
        printed[trainer.global_step] = capsys.readouterr().out

    watch(Model(500), Loader(150), hooks(on_train_batch_end=save))
    (step,) = (step for step, text in printed.items() if "stall" in text)
    assert step > 100


def test_print_summary_turns_the_news_off_too(cpu, capsys):
    timer = CudaIterationTimer(dirpath=".", print_summary=False)
    assert watch(Model(100), Loader(50, 400), timer=timer)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("ranks", "later"), [(1, [60, 80, 100]), (130, [60, 80, 100]), (1000, [80, 160, 310])]
)
def test_interval_grows_with_the_ranks_but_the_first_rounds_are_never_late(ranks, later):
    assert list(islice(round_times(0, 0, ranks), 6)) == [10, 20, 40, *later]


@pytest.mark.parametrize("seconds", [9, 16, 29])
def test_first_file_comes_within_half_a_minute_of_slow_steps(cpu, seconds):
    first = watch(Model(1000 * seconds), Loader(5))[0]
    assert first["run"]["wall"] - seconds < 30


@pytest.fixture(scope="module")
def job(driver_library, tmp_path_factory):
    return outcomes_of(live_scenarios, driver_library, tmp_path_factory.mktemp("live"), 2, 1)


def verdicts(outcome):
    return [each and each["findings"] for each in outcome.logger.last["seen"]]


def test_slow_rank_is_named_within_half_a_minute(job):
    outcome = job["slow_from_the_start"]
    assert verdicts(outcome)[14:] == [STRAGGLER] * 26  # Steps take two seconds.
    assert outcome.printed.count("has found") == 1
    assert not any(outcome.warnings)


def test_rank_that_turns_slow_is_named_as_soon(job):
    seen = verdicts(job["turns_slow"])
    assert seen[399] == [["compute_bound", None]]
    assert seen[414:] == [STRAGGLER] * 6


def test_missing_row_holds_up_nobody(job):
    outcome = job["row_never_comes"]
    last = outcome.logger.last["seen"][-1]
    assert (last["findings"], "lack 1 rank" in last["notes"][-1]) == ([], True)
    assert outcome.summary["findings"][0]["rank"] == 1


def test_store_that_fails_gives_one_warning_and_leaves_the_file_current(job):
    outcome = job["store_fails"]
    assert [["connection reset" in it for it in rank] for rank in outcome.warnings] == [[True]] * 2
    assert verdicts(outcome)[-1] == []
    assert outcome.summary["findings"][0]["rank"] == 1


def test_store_is_used_off_the_training_thread_only(job):
    for rank in job["notes_threads"].ranks:
        assert rank["rows"][-1][1] == {"threads": [monitor.BLOCKING_THREAD_NAME]}


def test_timer_opens_no_port(job):
    for rank in job["notes_ports"].ranks:
        before, *after_each_step = rank["rows"][-1][1]["ports"]
        assert before  # Those of torch.distributed
        assert after_each_step == [before] * 25


@pytest.mark.parametrize("name", AMONG_RANKS)
def test_private_name_that_is_gone(job, name):
    outcome = job[name]
    assert [[f"no {name}_gone" in it for it in rank] for rank in outcome.warnings] == [[True]] * 2
    assert outcome.shared["train/iterations"] == 30
