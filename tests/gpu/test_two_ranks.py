"""Two ranks over NCCL. They share one card in time slices, so only the host's delays are known."""

import json
from pathlib import Path

import pytest

from spinning import HAS_CARD, ON_A_CARD_OR_REHEARSED, needs_a_card
from torchrun import torchrun
from two_ranks import as_its_own_host

pytestmark = ON_A_CARD_OR_REHEARSED


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Of a scenario of nccl_job.py, on each rank."""
    folder, script = tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("nccl_job.py")
    torchrun(script, folder, nodes=2, per_node=1, node_environment=as_its_own_host)

    def of(scenario):
        ranks = [json.loads((folder / f"{scenario}-{rank}.json").read_text()) for rank in (0, 1)]
        for result in ranks:
            if isinstance(result, dict) and "error" in result:
                pytest.fail(result["error"])
        return ranks

    return of


def test_ddp_ranks_agree(results):
    first, second = results("ddp")
    assert first == second
    assert first["backend"] == ("nccl" if HAS_CARD else "gloo")
    metrics = first["metrics"]
    assert (metrics["train/iterations"], metrics["validation/iterations"]) == (24, 7)
    assert metrics["validation/iter_time_sum"] == pytest.approx(7 * metrics["validation/iter_time"])
    assert metrics["train/sync_time_p50"] > 0
    healthy, late = first["ranks"]
    assert healthy["gradient_sync_time"] - late["gradient_sync_time"] > 0.030
    assert healthy["backward_time"] < healthy["gradient_sync_time"]


@needs_a_card
def test_fsdp_strategy(results):
    for result in results("fsdp"):
        (untimed, timed), summary = result["weights"], result["summary"]
        assert timed == untimed
        assert (summary["clock"], summary["sees_all_waits"]) == ("cuda", False)
        train = summary["stages"]["train"]
        assert (train["iterations"], train["dropped"]) == (24, 0)
        assert train["phases"]["forward_time"]["p50"] >= 0.0095
        assert not [note for note in summary["notes"] if "has failed" in note]


@needs_a_card
def test_offloaded_weights_get_the_gpus_clock(results):
    assert results("offloaded_weights") == ["cuda", "cuda"]


def test_rank_in_its_own_code_after_batched_sends(results):
    _, finding = results("own_code_after_batched_sends")
    assert finding["rank"] == 1
    assert "Rank 1 stopped at step 5 in `wait_until`" in finding["message"]


def test_ranks_in_different_collectives(results):
    for finding in results("different_collectives"):
        waits = {group["position"]["waits_in"] for group in finding["evidence"]["groups"]}
        assert waits == {"all_reduce", "broadcast"}
        assert "Every rank must make the same collectives" in finding["message"]
