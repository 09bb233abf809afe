"""Waits for other ranks are told from work, in a real torchrun job of two ranks."""

import socket
import statistics

import pytest
from pytorch_lightning.loops import _TrainingEpochLoop

import wait_scenarios
from jobs import ms
from torchrun import outcomes_of

pytestmark = pytest.mark.xdist_group("waits")

BROADCASTS = hasattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor")  # Since Lightning 2.5.2
PHASE_OF = {"loader": "data_time", "callback": "other_time"}


@pytest.fixture(scope="module")
def job(driver_library, tmp_path_factory):
    return outcomes_of(wait_scenarios, driver_library, tmp_path_factory.mktemp("waits"), 1, 2)


def means_by_rank(outcome):
    return [row["stages"]["train"]["device_clock"] for row in outcome.summary["ranks"]]


@pytest.mark.parametrize("on_host", [False, True], ids=["cuda", "host"])
@pytest.mark.parametrize("norm", [False, True], ids=["no buffers", "BatchNorm"])
@pytest.mark.parametrize("place", wait_scenarios.PLACES[1:])
def test_late_rank_works_and_its_peer_waits(job, place, norm, on_host):
    outcome = job[f"{place} {norm} {on_host}"]
    assert outcome.summary["clock"] == ("host" if on_host else "cuda")
    peer, late = means_by_rank(outcome)
    healthy, _ = means_by_rank(job[f"nowhere {norm} {on_host}"])
    assert (healthy["compute_time"], healthy["sync_time"]) == (ms(35), ms(0))

    after_backward = place in ("optimizer", "callback")
    waited = ms(45 * 11 / 12 if after_backward else 45)  # Nobody waits for the last update.
    assert (peer["compute_time"], peer["sync_time"], late["sync_time"]) == (ms(35), waited, ms(0))
    if after_backward and BROADCASTS:
        assert peer["step_sync_time"] == waited
    elif norm and place not in ("forward", "backward"):
        assert peer["buffer_sync_time"] == waited
    else:
        assert peer["gradient_sync_time"] == waited
    assert ("buffer_sync_time" in peer) == norm

    phase = PHASE_OF.get(place, f"{place}_time")
    assert late[phase] - healthy[phase] == ms(45)
    (finding,) = outcome.summary["findings"]
    assert (finding["kind"], finding["rank"], finding["phase"]) == ("straggler", 1, phase)
    assert finding["predicted_iter_time"] == ms(35)
    assert f"Rank 1 ({socket.gethostname()}, cpu) keeps the others waiting 45.00" in outcome.printed


def test_healthy_ranks_are_not_blamed(job):
    outcome = job["nowhere True False"]
    assert "buffer_sync_time" in outcome.printed
    assert [finding["kind"] for finding in outcome.summary["findings"]] == ["compute_bound"]
    assert (outcome.summary["sees_all_waits"], outcome.summary["notes"]) == (True, [])


def test_wait_inside_a_callback_is_no_work(job):
    (finding,) = job["has_max_time"].summary["findings"]
    assert (finding["rank"], finding["phase"]) == (1, "optimizer_time")
    assert finding["predicted_iter_time"] == ms(35)


@pytest.mark.skipif(not BROADCASTS, reason="older releases do not drain the GPU before a fetch")
def test_lightnings_own_drain_exposes_the_loader_and_is_not_the_users_to_drop(job):
    (finding,) = job["loader_after_lightnings_broadcast"].summary["findings"]
    assert (finding["kind"], finding["predicted_iter_time"]) == ("input_bound", ms(35))


def test_mending_a_straggler_uncovers_what_the_wait_has_hidden(job):
    (finding,) = job["wait_hides_a_callback"].summary["findings"]
    assert (finding["kind"], finding["rank"], finding["predicted_iter_time"]) == (
        "straggler",
        1,
        ms(60),
    )


def test_exchange_that_the_host_does_not_wait_for(job):
    (finding,) = job["static_graph"].summary["findings"]
    assert (finding["kind"], finding["rank"]) == ("communication_bound", None)
    assert finding["predicted_iter_time"] == ms(35)


def test_only_the_sum_of_the_waits_is_logged(job):
    shared = job["backward True False"].shared
    assert [key for key in shared if "sync" in key and "epoch" in key] == ["train/sync_time_epoch"]
    assert shared["train/sync_time_sum"] == ms(12 * 45)
    parts = ("data", "transfer", "compute", "sync", "other")
    total = sum(shared[f"train/{part}_time_sum"] for part in parts)
    assert total == pytest.approx(shared["train/iter_time_sum"])


@pytest.mark.parametrize(
    ("name", "wait_ms"),
    [
        ("accumulates", 7 / 4),
        ("static_graph", 7),
        ("manual", 7),
        ("manual_and_compiled", 7),
        ("counts_hooks", 7),
        ("reentrant_checkpointing", 7),
        ("compiled", 7),
    ],
)
def test_gradient_wait(job, name, wait_ms):
    shared = job[name].shared
    assert shared["train/sync_time_epoch"] == ms(wait_ms)
    assert shared["train/forward_time_epoch"] == ms(10)
    assert shared["train/backward_time_epoch"] == ms(20)


def test_new_last_gradient_never_turns_backward_into_a_wait(job):
    logger = job["last_gradient_changes"].logger
    # Only the step that brings the change has its wait in backward.
    assert logger.values("train/sync_time_step") == [ms(7)] * 20 + [ms(0)] + [ms(7)] * 19
    assert logger.values("train/backward_time_step") == [ms(20)] * 20 + [ms(27)] + [ms(20)] * 19


def test_only_the_last_parameter_stays_hooked(job):
    logged = job["counts_hooks"].logger.last
    assert logged["hooks"] == [4] * 9 + [1] * 242 + [4] + [1] * 8
    assert logged["hooks left"] == 0


def test_users_own_wait_in_each_step_is_pointed_out(job):
    printed = job["syncs_its_logs"].printed
    assert "inside self.log(on_step=True, sync_dist=True) cannot be seen" in printed
    assert ("Rank 1" in printed, "Rank 0" in printed) == (True, False)


def test_strategy_whose_waits_cannot_be_seen(job):
    outcome = job["unseen_waits"]
    assert not outcome.summary["sees_all_waits"]
    assert "Waits for other ranks inside Shards cannot be seen" in outcome.printed
    assert "gradient_sync_time" not in outcome.summary["stages"]["train"]["phases"]
    assert outcome.shared["train/backward_time_epoch"] == ms(20)
    assert ("Rank 1" in outcome.printed, "Rank 0" in outcome.printed) == (True, False)
    assert not any(outcome.warnings)


def test_model_parallel_strategy(job):
    outcome = job["fully_sharded"]
    assert "inside ModelParallelStrategy cannot be seen" in outcome.summary["notes"][0]
    assert outcome.shared["train/iterations"] == 8
    assert outcome.shared["train/backward_time_epoch"] == ms(20)
    assert not any(outcome.warnings)


def test_with_ddps_own_all_reduce_on_the_real_clock(job):
    """The peer's wait and its work are far apart, so a busy machine cannot swap them."""
    logger = job["real_time"].logger
    assert statistics.median(logger.values("train/sync_time_step")) > 0.035
    assert statistics.median(logger.values("train/compute_time_step")) < 0.020


@pytest.mark.parametrize(
    ("place", "phase"),
    [("loader", "data_time"), *((it, f"{it}_time") for it in ("forward", "backward", "optimizer"))],
)
def test_plain_loop_names_the_late_rank(job, place, phase):
    outcome = job[f"plain {place}"]
    first = outcome.summary["findings"][0]
    assert (first["kind"], first["rank"], first["phase"]) == ("straggler", 1, phase)
    assert first["predicted_iter_time"] == pytest.approx(0.035, rel=0.02)
    assert (outcome.shared["train/iterations"], outcome.warnings) == (48, [[], []])


def test_plain_loop_blames_no_rank_without_cause(job):
    assert [it["kind"] for it in job["plain nowhere"].summary["findings"]] == ["compute_bound"]
    unmarked = job["plain unmarked"].summary
    assert 'without phase("backward")' in unmarked["notes"][0]
    assert [it["rank"] for it in unmarked["findings"]] == [None]
