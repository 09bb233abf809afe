"""Findings that take several ranks, at many sizes. test_waits.py has them in a real DDP job."""

import random
from dataclasses import replace
from functools import partial

import pytest

import lockstep
from jobs import Loader, Model, ms, summarize

SIZES = [2, 3, 8, 64]


@pytest.fixture
def play(cpu):
    return partial(lockstep.play, summarize(Model(), Loader(20)))


def verdicts(summary):
    return [(finding.kind, finding.rank, finding.phase) for finding in summary.findings]


def about(milliseconds):
    return pytest.approx(milliseconds / 1000, rel=0.03)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("place", "phase"),
    [("loader", "data_time"), ("backward", "backward_time"), ("callback", "other_time")],
)
def test_slow_rank(play, size, place, phase):
    summary = play(size, lambda rank, _: {place: 20 * (rank == size - 1)}, exchange=lambda _: 1)
    assert verdicts(summary) == [("straggler", size - 1, phase)]
    (finding,) = summary.findings
    assert (finding.predicted_iter_time, finding.cost) == (ms(36), ms(120 * 20))
    assert ("20.00 ms in Slow" in finding.message) == (place == "callback")


def test_prediction_stops_at_the_next_slowest_rank(play):
    summary = play(8, lambda rank, _: {"forward": {5: 60, 2: 50}.get(rank, 0)})
    first, second = summary.findings
    assert (first.rank, first.predicted_iter_time, first.cost) == (5, ms(85), ms(120 * 60))
    assert (second.rank, second.cost, second.counted_in) == (2, 0, "straggler")


def test_slow_node_of_many_ranks(play):
    summary = play(64, lambda rank, _: {"backward": 20 * (rank // 8 == 3)})
    assert {finding.rank for finding in summary.findings} == {24, 25, 26, 27}
    assert "In all, 8 ranks are slow" in summary.findings[0].message
    assert summary.findings[0].cost == ms(120 * 20)


def test_slow_ranks_on_either_side_of_a_wait(play):
    summary = play(4, lambda rank, _: {1: {"optimizer": 40}, 2: {"loader": 30}}.get(rank, {}))
    assert verdicts(summary) == [("straggler", 1, "optimizer_time"), ("straggler", 2, "data_time")]
    assert [finding.predicted_iter_time for finding in summary.findings] == [about(65), about(75)]


def test_slow_rank_among_uneven_batches_is_no_slow_network(play):
    def run(excess):
        draw = random.Random(0).uniform
        return play(8, lambda rank, _: {"backward": draw(0, 60) + excess * (rank == 1)}, 1200)

    findings = {finding.kind: finding for finding in run(14).findings}
    assert (set(findings), findings["straggler"].rank) == ({"imbalance", "straggler"}, 1)
    mended = run(0).findings[0].evidence["iter_time"]
    # No rank can beat its own mean: 35 ms, and half the range of the uneven work.
    assert 0.035 + 0.030 <= findings["straggler"].predicted_iter_time <= mended


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("is_shared", [False, True])
def test_prediction_is_a_bound_where_a_slow_rank_masks_uneven_batches(play, size, is_shared):
    def run(excess):
        def extra(rank, step):
            uneven = random.Random(step * size + rank * (not is_shared)).uniform(0, 30)
            return {"forward": uneven, "backward": excess * (rank == 1)}

        return play(size, extra, 300)

    first, mended = run(60).findings[0], run(0).findings[0].evidence["iter_time"]
    assert (first.kind, first.rank) == ("straggler", 1)
    assert 0.95 * (0.035 + 0.015) <= first.predicted_iter_time <= 1.05 * mended
    assert "Then expect at best" in first.message


@pytest.mark.parametrize("size", SIZES)
def test_one_long_forward_is_not_taken_for_uneven_batches(play, size):
    """In its second forward, DDP regroups the gradients, and so waits for the slow loader."""

    def extra(rank, step):
        return {"forward": 30 * (step == 1)} if rank else {"loader": 30}

    first = play(size, extra, 50).findings[0]
    assert (first.kind, first.rank, first.predicted_iter_time) == ("straggler", 0, about(35))


@pytest.mark.parametrize(("place", "first_step"), [("callback", 0), ("backward", 80)])
def test_turns_beside_a_rank_that_is_slow_later_are_no_slow_network(play, place, first_step):
    def extra(rank, step):
        is_slow = rank == 2 and step >= first_step
        return {"forward": 30 * (step % 4 == rank), place: 120 * is_slow}

    kinds = [finding.kind for finding in play(4, extra).findings]
    assert kinds == ["straggler", "imbalance"]


def test_ranks_that_work_equally_long_but_wait_for_each_other(play):
    late = [{"callback": 40}, {"loader": 40}]
    first = play(2, lambda rank, _: late[rank]).findings[0]
    assert (first.kind, first.phase) == ("straggler", ["other_time", "data_time"][first.rank])
    assert first.predicted_iter_time == about(75)


def with_hidden_waits(summary):
    return lockstep.diagnosed(replace(summary, sees_all_waits=False))


def test_hidden_wait_is_not_blamed_although_another_rank_waits_openly(play):
    """As with BatchNorm and sync_dist: rank 0 waits in the broadcast, and rank 1 in forward."""
    late = {1: {"forward": 25}, 2: {"loader": 25}}
    summary = with_hidden_waits(play(3, lambda rank, _: late.get(rank, {})))
    assert verdicts(summary) == [("straggler", 2, "data_time")]
    assert summary.findings[0].predicted_iter_time is None


def test_every_rank_is_slow_somewhere_and_waits_are_hidden(play):
    late = [{"forward": 30, "backward": 40}, {"loader": 30}]
    summary = with_hidden_waits(play(2, lambda rank, _: late[rank]))
    assert verdicts(summary)[0] == ("straggler", 0, "backward_time")


def test_uneven_hidden_waits_are_not_called_imbalance(play):
    summary = with_hidden_waits(play(3, lambda rank, step: {"forward": 30 * (step % 3 == rank)}))
    (finding,) = summary.findings
    assert ("cannot be told" in finding.message, "healthy" in finding.message) == (True, False)


def test_slow_rank_beside_a_loader_that_is_slow_on_all(play):
    summary = play(3, lambda rank, _: {"loader": 20, "forward": 40 * (rank == 1)})
    assert verdicts(summary) == [
        ("straggler", 1, "forward_time"),
        ("input_bound", None, "data_time"),
    ]
    assert [finding.predicted_iter_time for finding in summary.findings] == [ms(55), ms(75)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("turn", [1, 15])
@pytest.mark.parametrize("place", ["loader", "forward", "callback"])
def test_ranks_take_turns(play, size, turn, place):
    steps = min(max(120, 2 * size * turn), 960)
    summary = play(size, lambda rank, step: {place: 30 * (step // turn % size == rank)}, steps)
    phase = {"loader": "data_time", "callback": "other_time"}.get(place, "forward_time")
    assert verdicts(summary) == [("imbalance", None, phase)]
    # The step's work can only be spread out, and the rest dropped.
    assert summary.findings[0].predicted_iter_time == about(35 + 30 / size * (place == "forward"))


@pytest.mark.parametrize("size", SIZES)
def test_batches_of_random_length(play, size):
    draw = random.Random(size).uniform
    summary = play(size, lambda *_: {"backward": draw(0, 60)})
    assert verdicts(summary) == [("imbalance", None, "backward_time")]
    assert summary.findings[0].predicted_iter_time == pytest.approx(0.065, rel=0.1)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("varies", ["nothing", "network", "all ranks at once"])
def test_slow_exchange(play, size, varies):
    summary = play(
        size,
        lambda _, step: {"forward": 20 * (step % 2 if varies == "all ranks at once" else 0.5)},
        exchange=lambda step: 40 * (step % 2 if varies == "network" else 0.5),
    )
    assert verdicts(summary) == [("communication_bound", None, "sync_time")]
    (finding,) = summary.findings
    assert finding.predicted_iter_time == ms(45)
    assert finding.evidence["exposed_share"] == pytest.approx(20 / 65)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("seed", range(3))
def test_healthy_ranks_with_jitter(play, size, seed):
    gauss = random.Random(seed).gauss
    summary = play(size, lambda *_: {"backward": abs(gauss(0, 0.7))}, 30, exchange=lambda _: 1)
    assert verdicts(summary) == [("compute_bound", None, "compute_time")]


def test_waits_that_are_large_only_together_are_not_passed_over(play):
    summary = play(2, lambda rank, step: {"forward": 6 * (step % 2 == rank)}, exchange=lambda _: 3)
    assert verdicts(summary) == [("compute_bound", None, "compute_time")]
    (finding,) = summary.findings
    assert "waiting for other ranks 14%" in finding.message
    assert "healthy" not in finding.message


def test_rank_that_only_waits_for_a_core_is_not_blamed(play):
    extra = lambda rank, _: {"backward": 15 * (rank == 1)}  # noqa: E731
    summary = play(3, extra, core_waits={1: 0.3})
    assert verdicts(summary) == [("imbalance", None, None)]
    assert "wait for a free core" in summary.findings[0].message
    assert verdicts(play(3, extra, core_waits=dict.fromkeys(range(3), 0.3)))[0][1] == 1


@pytest.mark.parametrize("size", SIZES)
def test_one_ranks_stalls(play, size):
    summary = play(size, lambda rank, step: {"callback": 400 * (rank == 0 and step % 30 == 9)})
    assert verdicts(summary) == [("stall", 0, "other_time")]
    (finding,) = summary.findings
    assert (finding.cost, finding.predicted_iter_time) == (ms(1600), ms(35))
    assert finding.evidence["steps"] == [9, 39, 69, 99]


@pytest.mark.parametrize("in_turn", [False, True])
def test_stalls_add_up_only_if_ranks_have_them_in_turn(play, in_turn):
    def extra(rank, step):
        return {"callback": 400 * (step % 40 == 5 + 10 * rank * in_turn)}

    summary = play(4, extra)
    assert verdicts(summary) == [("stall", None, "other_time")]
    assert summary.findings[0].cost == ms(3 * 400 * (4 if in_turn else 1))


def test_nameless_stalls_are_large_together(play):
    def extra(_, step):
        return {"forward": 200 * (step % 40 == 5), "optimizer": 180 * (step % 40 == 25)}

    expected = [("stall", None, "forward_time"), ("stall", None, "optimizer_time")]
    assert verdicts(play(2, extra)) == expected


@pytest.mark.parametrize("forward", [0, 500])
def test_wait_for_a_peers_loader_to_start_is_no_part_of_a_stall(play, forward):
    def extra(rank, step):
        return {} if step % 20 else {"start": 400 * (rank == 1), "forward": forward}

    costs = [it.cost for it in play(3, extra).findings if it.kind == "stall"]
    assert costs == [pytest.approx(5 * forward / 1000)] * bool(forward)


def test_first_steps_stall_that_a_late_rank_could_explain_is_not_blamed(play):
    """A collective in the step, such as a contrastive loss has, is not marked."""
    summary = play(2, lambda rank, step: {} if step % 20 else {"start": 0, "forward": 900 * rank})
    assert [(it.kind, it.rank) for it in summary.findings] == [("stall", 1)]
    train = summary.stages["train"]
    start = replace(train.loader_start, inside_iterations=6 * 0.9, times=6)
    late = lockstep.diagnosed(
        replace(summary, stages={"train": replace(train, loader_start=start)})
    )
    assert "stall" not in [it.kind for it in late.findings]


def test_network_that_hangs_now_and_then(play):
    summary = play(4, lambda *_: {}, exchange=lambda step: 900 * (step % 50 == 20))
    assert verdicts(summary) == [("stall", None, "sync_time")]


def test_workers_bursts_at_different_steps_on_each_rank(play):
    summary = play(2, lambda rank, step: {"loader": 300 * (step % 16 == 8 * rank)}, 160, workers=16)
    assert verdicts(summary) == [("input_bound", None, "data_time")]
    assert summary.findings[0].predicted_iter_time == about(35)


def test_one_ranks_bursts(play):
    summary = play(3, lambda rank, step: {"loader": 300 * (rank == 1 and step % 8 == 4)}, workers=8)
    assert verdicts(summary) == [("straggler", 1, "data_time")]
    assert summary.findings[0].predicted_iter_time == about(35)


def test_rank_that_has_only_just_turned_slow(play):
    summary = play(3, lambda rank, step: {"forward": 35 * (rank == 2 and step > 9000)}, 9300)
    assert verdicts(summary) == [("straggler", 2, "forward_time")]
    (finding,) = summary.findings
    assert (finding.share, finding.predicted_iter_time) == (pytest.approx(0.5, 0.1), ms(35))


def test_waits_are_not_explained_while_the_slow_ranks_row_is_missing_or_old(play):
    before, after = (
        play(3, lambda rank, _, ms=ms: {"forward": ms * (rank == 2)}, 50 + ms) for ms in (0, 8)
    )
    for rows, says in (([], "lack 1 rank"), (before.ranks[2:], "of different times")):
        summary = lockstep.diagnosed(replace(after, ranks=after.ranks[:2] + rows))
        assert summary.findings == []
        assert says in summary.notes[0]


def test_rank_whose_row_is_merely_newer_is_not_blamed(play):
    before, after = (play(3, lambda *_, ms=ms: {"forward": ms}, 50 + ms) for ms in (0, 40))
    mixed = replace(after, ranks=after.ranks[:1] + before.ranks[1:])
    assert lockstep.diagnosed(mixed).findings == []
