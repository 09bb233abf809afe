"""Verdicts on a simulated card with a launch queue. Each prediction is checked by a second run."""

import random
import time
from dataclasses import replace

import pynvml
import pytest
import torch
from torch.utils.data import DataLoader

from card_jobs import Job, Kernels
from jobs import Loader, Model, hooks, summarize
from lightning_cudatime import LoopTimer
from lightning_cudatime.analysis.diagnose import diagnose
from simulator.nvml import HEAT, POWER_BRAKE, POWER_CAP
from simulator.virtual_time import gpu, host

SLOW_TO_LAUNCH = Job(
    forward=(Kernels(400, 20, 32),), backward=(Kernels(500, 40, 12),), update=(Kernels(20, 5, 0.5),)
)
SHORT_STEP = Job(
    forward=(Kernels(200, 9, 4),), backward=(Kernels(400, 17, 8),), update=(Kernels(20, 1, 0.5),)
)
OF_53_MS = Job(backward=(Kernels(400, 33, 8),))
LAUNCH_BOUND = Job(forward=(Kernels(400, 8, 30),), backward=(Kernels(600, 16, 50),))
ONE_BY_ONE = (("foreach", False),)


@pytest.fixture
def run(driver_library):
    def run(job, prepare=lambda world: None, **changes):
        return replace(job, **changes).run(driver_library, prepare)

    return run


def about(ms, rel=0.02):
    return pytest.approx(ms / 1000, rel=rel)


def steady(summary):
    return summary.stages["train"].phases["iter_time"].steady_mean


def costly(summary):
    return [(it.kind, it.phase) for it in summary.findings if not it.counted_in]


def without_nvml(world):
    world.nvml.errors["nvmlInitWithFlags"] = pynvml.NVML_ERROR_DRIVER_NOT_LOADED


@pytest.mark.parametrize("fetch", [0, 8])
def test_value_in_the_bar_exposes_a_forward_that_is_slow_to_launch(run, fetch):
    job = replace(SLOW_TO_LAUNCH, fetch=fetch)
    summary = run(job, prog_bar=True)
    assert (steady(summary), costly(summary)) == (about(77 + fetch), [("host_sync", "other_time")])
    first = summary.findings[0]
    assert (first.predicted_iter_time, steady(run(job))) == (about(65), about(65))
    assert "waits for the GPU in self.log (other_time), and" in first.message
    assert "Log 'loss' with prog_bar=False" in first.message


@pytest.mark.parametrize("fetch", [0, 8])
def test_without_readings_it_is_neither_healthy_nor_a_sync_in_forward(run, fetch):
    findings = run(SLOW_TO_LAUNCH, without_nvml, prog_bar=True, fetch=fetch).findings
    assert findings
    for finding in findings:
        assert finding.predicted_iter_time is None
        assert "healthy" not in finding.message
        assert "GPU in forward_time" not in finding.message


@pytest.mark.parametrize("refresh_rate", [1, 10])
def test_only_prog_bar_false_ends_the_bars_sync(run, refresh_rate):
    job = replace(SHORT_STEP, prog_bar=True, bar=2, refresh_rate=refresh_rate, fetch=6)
    first = run(job).findings[0]
    assert (first.kind, first.predicted_iter_time) == ("host_sync", about(27))
    assert "prog_bar=False" in first.message
    assert (steady(run(job, prog_bar=False)), steady(run(job, bar=None))) == (about(27), about(33))


def test_slow_bar_is_not_promised_the_gain_of_the_sync(run):
    job = replace(SHORT_STEP, prog_bar=True, bar=20, fetch=6)
    (bar,) = (it for it in run(job).findings if "enable_progress_bar=False" in it.message)
    assert (bar.predicted_iter_time, steady(run(job, bar=None))) == (about(33), about(33))


def test_scalers_sync_exposes_the_optimizers_launches(run):
    job = Job((Kernels(200, 12, 4),), (Kernels(400, 26, 8),), (Kernels(300, 1, 8),))
    summary = run(job, scaler=True)
    assert (steady(summary), costly(summary)) == (about(46), [("host_sync", "optimizer_time")])
    assert (summary.findings[0].predicted_iter_time, steady(run(job))) == (about(39), about(39))
    assert "gradient scaler" in summary.findings[0].message


def test_sync_at_the_end_of_forward_gets_a_note_and_spoils_the_prediction(run):
    summary = run(Job(), reads_loss=True, fetch=38)
    (finding,) = summary.findings
    assert (finding.kind, finding.predicted_iter_time) == ("input_bound", None)
    assert "no head start in forward_time, so either it waits for the GPU" in summary.notes[0]


@pytest.mark.parametrize("launch", [19, 20, 22])
def test_forward_that_is_launched_as_fast_as_it_runs_leaves_the_loader_first(run, launch):
    first, *others = run(SLOW_TO_LAUNCH, forward=(Kernels(400, 20, launch),), fetch=45).findings
    assert first.kind == "input_bound"
    assert "host_sync" not in [finding.kind for finding in others]


def test_optimizer_that_lasts_as_long_as_the_lead_only_on_average_is_no_sync(run):
    passes = (Kernels(400, 33, 58),), (Kernels(500, 66, 44),)
    job = Job(*passes, (Kernels(320, 2, 23),), batch_bytes=19_000_000, pinned=False, jitter=0.15)
    summary = run(job, is_plain_loop=True)
    assert [finding.kind for finding in summary.findings] == ["launch_bound"]


def test_each_of_several_syncs_gets_its_cure(run):
    first = run(Job(), scaler=True, callback_syncs=True, prog_bar=False, fetch=20).findings[0]
    assert (first.kind, first.predicted_iter_time) == ("host_sync", about(54))
    assert all(it in first.message for it in ("gradient scaler", "Drop the sync in Ema", "Each of"))


def test_value_in_the_bar_and_a_pageable_batch_hide_each_other(run):
    job = replace(SLOW_TO_LAUNCH, batch_bytes=1_000_000)
    first = run(job, prog_bar=True, pinned=False).findings[0]
    assert (first.kind, first.predicted_iter_time) == ("host_sync", about(1000 * steady(run(job))))
    assert all(cure in first.message for cure in ("prog_bar=False", "pin_memory=True"))


def test_one_recompilation_does_not_hide_the_launches(cuda):
    class Recompiles(Model):
        def training_step(self, batch, batch_idx):
            host(10_000 * (batch_idx == 100))
            cuda.kernels(900, 60, 80)
            return self.work(0)

    summary = summarize(Recompiles(), Loader(400))
    assert {finding.kind for finding in summary.findings} == {"stall", "launch_bound"}
    assert sum(finding.share for finding in summary.findings) == pytest.approx(
        1 - 24 / 42, abs=0.02
    )


def test_short_iterations_can_be_launch_bound(run):
    job = Job((Kernels(40, 0.3, 0.7),), (Kernels(80, 0.6, 1),), (), steps=1800)
    assert costly(run(job, is_plain_loop=True)) == [("launch_bound", "compute_time")]


def test_launch_bound_has_its_true_cost_and_the_kernels_time_as_a_floor(run):
    summary = run(LAUNCH_BOUND)
    (finding,) = summary.findings
    assert (finding.kind, finding.predicted_iter_time) == ("launch_bound", about(27))
    assert finding.share == pytest.approx(1 - 0.027 / steady(summary), abs=0.015)
    assert "is the floor" in finding.message


def test_launch_bound_without_readings_claims_no_cost(run):
    (finding,) = run(LAUNCH_BOUND, without_nvml, update=(Kernels(20, 0.1, 2),)).findings
    assert (finding.kind, finding.share, finding.predicted_iter_time) == ("launch_bound", 0, None)
    assert "was not measured, as NVML is not available (Driver Not Loaded)" in finding.message


def test_large_last_kernel_does_not_hide_the_launches_before_it(run):
    backward = (Kernels(600, 6, 30), Kernels(1, 14, 0))
    summary = run(Job((Kernels(400, 4, 20),), backward, (Kernels(20, 0.5, 3),)))
    assert (steady(summary), costly(summary)) == (about(53), [("launch_bound", "compute_time")])
    assert summary.findings[0].predicted_iter_time == about(24.5)


def test_loader_and_launches_share_the_idle_time(run):
    summary = run(LAUNCH_BOUND, fetch=70)
    assert [kind for kind, _ in costly(summary)] == ["input_bound", "launch_bound"]
    shares = sum(finding.share for finding in summary.findings)
    assert shares == pytest.approx(1 - 0.027 / steady(summary), abs=0.02)
    assert summary.findings[0].predicted_iter_time == about(1000 * steady(run(LAUNCH_BOUND)))


def test_gpu_that_idles_although_the_host_is_ahead(cuda):
    class Offloads(Model):
        def training_step(self, batch):
            cuda.copy(500_000_000, pinned=True)
            return self.work(30)

    (finding,) = summarize(Offloads(), Loader(150)).findings
    assert (finding.kind, finding.predicted_iter_time) == ("launch_bound", about(30))
    assert "although the host is ahead" in finding.message
    assert finding.share == pytest.approx(0.4, abs=0.01)


def test_evaluation_can_be_launch_bound(cuda):
    class Launches(Model):
        def test_step(self, batch):
            cuda.kernels(300, 5, 20)

    (finding,) = summarize(Launches(), Loader(300), method="test").findings
    assert (finding.kind, finding.stage) == ("launch_bound", "test")
    assert finding.predicted_iter_time == about(5)


@pytest.mark.parametrize(
    "changes",
    [
        {"update": (Kernels(4000, 6, 32),), "optimizer": ONE_BY_ONE},
        {"update": (Kernels(4000, 6, 32),), "optimizer": ()},
        {"update": (Kernels(4000, 6, 32),), "is_plain_loop": True},
        {"update": (Kernels(1200, 3, 9),), "optimizer": (), "fetch": 22},
    ],
)
def test_kernels_for_each_parameter_fill_the_launch_queue(run, changes):
    summary = run(OF_53_MS, **changes)
    assert steady(summary) == about(76, rel=0.04)
    assert {it.kind for it in summary.findings} <= {"launch_bound", "input_bound"}
    (finding,) = (it for it in summary.findings if it.kind == "launch_bound")
    assert (finding.phase, "foreach" in finding.message) == ("optimizer_time", True)
    assert {"step_time", "lead"} <= finding.evidence.keys()
    # Fewer kernels also take the GPU less time, which is not predicted.
    assert finding.predicted_iter_time == about(53, rel=0.06)
    assert steady(run(OF_53_MS, fetch=changes.get("fetch", 0))) == about(53)


@pytest.mark.parametrize(
    ("kernels", "fetch"), [(Kernels(4000, 8, 32), 0), (Kernels(1100, 2.2, 9), 22)]
)
def test_callback_that_fills_the_launch_queue_is_named_with_that_cure(run, kernels, fetch):
    findings = run(OF_53_MS, in_callback=(kernels,), fetch=fetch).findings
    (finding,) = (it for it in findings if it.evidence.get("name") == "Ema")
    assert (finding.phase, "foreach" in finding.message) == ("other_time", True)


def test_callback_that_only_works_on_the_host_is_not_taken_for_launches(run):
    assert costly(run(OF_53_MS, callback=64)) == [("overhead_bound", "other_time")]


def test_scaler_and_an_optimizer_without_foreach_have_one_cure(run):
    summary = run(OF_53_MS, update=(Kernels(4000, 6, 32),), optimizer=ONE_BY_ONE, scaler=True)
    assert costly(summary) == [("launch_bound", "optimizer_time")]
    assert "fused=True, which cures both" in summary.findings[0].message


def test_pinning_leaves_the_copy(run):
    job = Job(batch_bytes=154_000_000)
    summary = run(job, pinned=False)
    (finding,) = summary.findings
    assert (steady(summary), finding.kind) == (about(67), "transfer_bound")
    assert (finding.predicted_iter_time, steady(run(job))) == (
        about(60.2, 0.005),
        about(60.2, 0.005),
    )
    assert "Set pin_memory=True" in finding.message
    assert "non_blocking" not in finding.message
    for method in ("loop", "train"):  # Only Lightning moves batches so by itself.
        (finding,), _ = diagnose(replace(summary, method=method))
        assert "non_blocking" in finding.message


@pytest.mark.parametrize(("lanes", "ms"), [(8, 12.3), (1, 6.2)])
def test_pinned_rate_is_that_of_the_cards_link_unless_the_copy_beats_it(run, lanes, ms):
    job = Job(batch_bytes=154_000_000, pinned=False)
    (finding,) = run(job, lambda world: setattr(world.nvml, "link", (4, lanes))).findings
    assert finding.evidence["pinned_time"] == about(ms)


class SlowToPin:
    def __init__(self, seconds):
        self.seconds = seconds

    def pin_memory(self):
        time.sleep(self.seconds)
        return self


@pytest.mark.parametrize(
    ("making", "pinning", "says"),
    [(0, 0.06, "queue for the one thread that pins them"), (0.12, 0, "workers would keep up")],
)
def test_slow_pinning_thread_is_told_from_slow_workers(monkeypatch, making, pinning, says):
    class Sleeps(Model):
        def training_step(self, batch):
            time.sleep(0.005)
            return self.layer(torch.ones(4)).sum()

    def collate(_):
        time.sleep(making)
        return SlowToPin(pinning)

    answers = {"is_available": True, "current_device_index": 0, "set_device_index": None}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer: answer)
    loader = DataLoader(range(30), num_workers=2, pin_memory=True, collate_fn=collate)
    findings = summarize(Sleeps(), loader).findings
    (message,) = (it.message for it in findings if it.kind == "input_bound")
    assert says in message


@pytest.mark.parametrize(("reasons", "name"), [(HEAT, "heat"), (POWER_BRAKE, "power_brake")])
def test_throttled_card(run, reasons, name):
    (finding,) = run(Job(throttle=(1200, reasons | POWER_CAP))).findings
    assert (finding.kind, finding.rank, finding.evidence["name"]) == ("throttled", None, name)
    assert (finding.cost, finding.predicted_iter_time, finding.evidence["clock"]) == (0, None, 1200)


def test_power_cap_alone_is_normal(run):
    (finding,) = run(Job(throttle=(1400, POWER_CAP))).findings
    assert finding.message.startswith("The run is healthy.")


def test_card_that_heat_slows_a_little_is_not_healthy(run):
    (finding,) = run(Job(throttle=(1920, HEAT))).findings
    assert "slowed by heat: it runs at 1,920 MHz" in finding.message


def test_card_that_is_throttled_hard_now_and_then(cuda):
    def flip(trainer):
        is_slow = trainer.global_step % 100 in range(40, 52)
        cuda.nvml.throttle(*((1000, HEAT) if is_slow else (1980, 0)))

    callback = hooks(on_train_batch_start=flip)
    (finding,) = summarize(Model(45, waits=True), Loader(900), callbacks=[callback]).findings
    assert (finding.kind, finding.evidence["clock"]) == ("throttled", 1000)


@pytest.mark.parametrize(
    "cards", [[(1500, HEAT), (1200, HEAT), (1500, HEAT)], [(1980, 0), (1200, 0), (1250, 0)]]
)
def test_slowest_of_several_throttled_cards(run, cards):
    def throttle(world):
        world.nvml.throttle(*cards[torch.distributed.get_rank()])

    findings = run(Job(ranks=3, steps=50), throttle).findings
    (card,) = (it for it in findings if it.kind == "throttled")
    assert (findings[0].kind, findings[0].rank, card.evidence["clock"]) == ("straggler", 1, 1200)


def test_throttled_straggler_while_waits_are_hidden(run):
    job = Job(ranks=2, slow_rank=1, throttle=(1200, HEAT), sync_dist=True, steps=50)
    verdicts = [(it.kind, it.rank, it.predicted_iter_time) for it in run(job).findings]
    assert verdicts == [("straggler", 1, None), ("throttled", 1, None)]


@pytest.mark.parametrize(
    "job",
    [
        Job(ranks=2, slow_rank=1, in_forward=40, steps=80),
        Job(ranks=8, slow_rank=3, callback=30, callback_syncs=True, exchange=1.1, steps=16),
    ],
)
def test_slow_host_behind_a_hidden_wait_is_left_to_a_trace(run, job):
    (finding,) = run(job, sync_dist=True).findings
    assert (finding.kind, finding.evidence["needs_trace"]) == ("compute_bound", True)
    assert "whether one is slow cannot be told" in finding.message


@pytest.mark.parametrize(("reasons", "says"), [(HEAT, "is slowed by heat"), (0, "has a low clock")])
def test_throttled_card_is_the_cause_of_a_straggler(run, reasons, says):
    first, second = run(Job(ranks=3, slow_rank=1, throttle=(1200, reasons), steps=50)).findings
    assert (first.kind, first.rank, first.predicted_iter_time) == ("straggler", 1, about(54.4))
    assert (second.kind, second.rank, first.evidence["is_throttled"]) == ("throttled", 1, True)
    assert f"{says}: it runs at 1,200 MHz, and its peers run at 1,980" in second.message


def test_clock_of_a_rank_that_alone_works_at_its_power_cap_is_not_blamed(run):
    (finding,) = run(Job(ranks=2, slow_rank=1, throttle=(1450, POWER_CAP), steps=50)).findings
    assert (finding.kind, finding.evidence["is_throttled"]) == ("straggler", False)


@pytest.mark.parametrize("cause", [{"fetch": 98}, {"throttle": (967, 0)}])
def test_straggler_whose_peers_wait_behind_a_full_launch_queue(run, cause):
    job = Job(ranks=2, slow_rank=1, is_plain_loop=True, steps=60)
    summary = run(job, **cause)
    first = summary.findings[0]
    assert (steady(summary), first.kind, first.rank) == (about(110.9), "straggler", 1)
    assert (first.predicted_iter_time, steady(run(job))) == (about(54.4), about(54.4))


def test_waiting_in_nccl_is_busy_but_no_work(run):
    summary = run(Job(ranks=2, exchange=20, steps=80))
    assert summary.stages["train"].gpu_busy == pytest.approx(1)
    assert costly(summary) == [("communication_bound", "sync_time")]

    summary = run(LAUNCH_BOUND, ranks=2, exchange=30, steps=120)
    (launches,) = (it for it in summary.findings if it.kind == "launch_bound")
    assert launches.predicted_iter_time == about(27, rel=0.05)


def test_copying_the_buckets_back_is_no_communication(run):
    summary = run(LAUNCH_BOUND, ranks=2, is_plain_loop=True, copying_back=(Kernels(160, 0.5, 16),))
    assert costly(summary) == [("launch_bound", "compute_time")]


def test_nccl_beside_a_backward_that_is_slow_to_launch_is_not_healthy(run):
    job = Job((Kernels(400, 20, 15),), (Kernels(60, 2, 5),) * 10, ranks=2, steps=70)
    summary = run(job, buckets=4.5)
    (finding,) = summary.findings
    assert (summary.stages["train"].gpu_busy > 0.9, finding.kind) == (True, "launch_bound")
    assert "NCCL's kernels run beside backward" in finding.message


def test_healthy_ddp(run):
    job = Job(backward=(Kernels(40, 3.4, 0.8),) * 10, buckets=2, ranks=2, steps=60)
    (finding,) = run(job).findings
    assert finding.message.startswith("The run is healthy.")


@pytest.mark.parametrize("seed", range(16))
def test_findings_of_mixed_causes_add_up_and_predict(run, seed):
    choose = random.Random(seed).choice
    work, count, launch = choose([25, 60, 120]), choose([100, 300, 800]), choose([0.2, 0.8, 2])
    job = Job(
        forward=(Kernels(count // 3, work / 3, work * launch * 0.4),),
        backward=(Kernels(2 * count // 3, work * 2 / 3, work * launch * 0.6),),
        fetch=work * choose([0, 0.5, 1.5]),
        callback=work * choose([0, 0, 1.2]),
        prog_bar=choose([False, True]),
        jitter=0.15,
        steps=8000 // work,
    )
    summary = run(job)
    idle = 1 - (work + 3) / 1000 / steady(summary)
    assert sum(finding.share for finding in summary.findings) == pytest.approx(idle, abs=0.1)
    fixes = {"input_bound": "fetch", "overhead_bound": "callback", "host_sync": "prog_bar"}
    for finding in summary.findings:
        if finding.kind in fixes:
            assert getattr(job, fixes[finding.kind])
            after = steady(run(job, **{fixes[finding.kind]: False}))
            assert finding.predicted_iter_time == pytest.approx(after, rel=0.1)


def test_lead_holds_for_ten_minutes_with_one_hardware_queue(cuda):
    cuda.driver.sim_use_one_queue()
    with LoopTimer(torch.nn.Linear(1, 1)) as timer:
        for step in timer.wrap(range(3000)):
            gpu(200 if step else 250)
            host(200)
    assert timer.summary().ranks[0].stages["train"].recent.legs["data_time"].lead == pytest.approx(
        0.05
    )


def test_phase_on_an_idle_side_stream_keeps_the_lead(cuda):
    side = cuda.new_stream()
    with LoopTimer(torch.nn.Linear(1, 1)) as timer:
        gpu(50)
        for _ in timer.wrap(range(30)):
            cuda.stream = side
            with timer.phase("transfer"):
                pass
            cuda.stream = 0
            with timer.phase("forward"):
                gpu(20)
                host(20)
    phases = timer.summary().ranks[0].stages["train"].steady.legs
    assert [it.lead for it in phases.values()] == [pytest.approx(0.05)] * len(phases)
