"""Findings on one process. A prediction is checked against a second run, with the fix."""

import gc
import itertools
import json
import random
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from jobs import Loader, MemoryLogger, Model, hooks, make_trainer, ms, slow_backward, summarize
from lightning_cudatime import CudaIterationTimer
from lightning_cudatime.analysis.diagnose import diagnose
from lightning_cudatime.measure import cores, system
from simulator.virtual_time import gpu, host, sync


@dataclass(frozen=True)
class Plan:
    """Milliseconds. The GPU has 50 of work, which take the host a tenth of that to launch."""

    fetch: float = 0
    transfer: float = 0
    callback: float = 0
    callback_on_gpu: float = 0
    early_callback: float = 0
    optimizer_hook: float = 0
    syncs_in: str | None = None
    launch_share: float = 0.1
    scale: float = 1
    steps: int = 20

    def launch(self, ms):
        gpu(ms * self.scale)
        host(ms * self.scale * self.launch_share)

    def sync_if(self, place):
        if self.syncs_in == place:
            sync()

    def run(self, **arguments):
        plan = self

        class Optimizer(torch.optim.SGD):
            def step(self, closure):
                super().step(closure)
                plan.sync_if("optimizer")
                plan.launch(5)

        class Planned(Model):
            def transfer_batch_to_device(self, batch, *_):
                gpu(plan.transfer)
                return batch

            def training_step(self, batch):
                plan.launch(15)
                plan.sync_if("forward")
                return slow_backward(self.layer(batch).sum(), lambda: plan.launch(30))

            def configure_optimizers(self):
                return Optimizer(self.parameters(), lr=0.01)

        callbacks = [
            hooks("Early", on_train_batch_start=lambda _: host(plan.early_callback)),
            hooks("Norms", on_before_optimizer_step=lambda _: plan.in_optimizer_hook()),
            hooks("Reads", on_train_batch_end=lambda _: plan.sync_if("callback")),
            hooks("Late", on_train_batch_end=lambda _: plan.in_callback()),
        ]
        return summarize(
            Planned(), Loader(self.steps, self.fetch), callbacks=callbacks, **arguments
        )

    def in_optimizer_hook(self):
        self.sync_if("hook")
        host(self.optimizer_hook)

    def in_callback(self):
        gpu(self.callback_on_gpu)
        host(self.callback)


def kinds(summary):
    return [finding.kind for finding in summary.findings]


def usual_iteration(summary):
    phases = summary.ranks[0].stages["train"].steady.legs
    return sum(it.device for it in phases.values())


def only(summary, kind):
    assert kinds(summary) == [kind]
    return summary.findings[0]


@pytest.mark.parametrize(
    ("plan", "fix", "kind", "phase", "says"),
    [
        (Plan(fetch=80), {"fetch": 0}, "input_bound", "data_time", "The loader is Loader("),
        (Plan(transfer=20), {"transfer": 0}, "transfer_bound", "transfer_time", "32 bytes at"),
        (Plan(callback=80), {"callback": 0}, "overhead_bound", "other_time", "Late takes 80.00"),
        (Plan(early_callback=80), {"early_callback": 0}, "overhead_bound", "other_time", "Early"),
        (
            Plan(optimizer_hook=80),
            {"optimizer_hook": 0},
            "overhead_bound",
            "optimizer_time",
            "Norms",
        ),
        (
            Plan(callback=0.1, callback_on_gpu=20),
            {"callback": 0, "callback_on_gpu": 0},
            "overhead_bound",
            "other_time",
            "Late",
        ),
    ],
)
def test_cause_is_named_and_its_fix_predicted(either_clock, plan, fix, kind, phase, says):
    finding = only(plan.run(), kind)
    assert (finding.stage, finding.rank, finding.phase) == ("train", None, phase)
    assert says in finding.message
    after = usual_iteration(replace(plan, **fix).run())
    assert finding.predicted_iter_time == pytest.approx(after, rel=1e-3)
    assert finding.cost == pytest.approx(19 * (finding.evidence["iter_time"] - after), rel=1e-2)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(fetch=30),
        Plan(callback=30),
        Plan(fetch=15, callback=15, optimizer_hook=10),
        Plan(syncs_in="callback"),
        Plan(syncs_in="forward", fetch=25),
    ],
)
def test_what_the_gpu_hides_and_a_sync_that_costs_nothing_are_no_finding(cuda, plan):
    assert "The run is healthy" in only(replace(plan, steps=100).run(), "compute_bound").message


@pytest.mark.parametrize("syncs_in", [None, "optimizer"])
def test_headroom_is_just_what_the_loader_may_add(cuda, syncs_in):
    plan = Plan(fetch=2, syncs_in=syncs_in, steps=100)
    before = plan.run()
    headroom = 1000 * only(before, "compute_bound").evidence["fetch_headroom"]
    assert headroom > 1
    at_limit, beyond = (replace(plan, fetch=2 + headroom + more).run() for more in (0, 3))
    assert usual_iteration(at_limit) == pytest.approx(usual_iteration(before), rel=0.01)
    assert usual_iteration(beyond) == pytest.approx(usual_iteration(before) + 0.003, rel=0.01)


@pytest.mark.parametrize(
    ("place", "phase", "says"),
    [
        ("callback", "other_time", "in Reads (other_time)"),
        ("hook", "optimizer_time", "in Norms (optimizer_time)"),
        ("optimizer", "optimizer_time", "a gradient norm"),
    ],
)
def test_sync_and_the_loader_that_it_exposes_are_both_given_and_counted_once(
    cuda, place, phase, says
):
    plan = Plan(fetch=44, syncs_in=place, steps=100)
    summary = plan.run()
    syncs, loader = summary.findings
    assert (syncs.counted_in, loader.cost, loader.counted_in) == (None, 0, "host_sync")
    assert (syncs.kind, syncs.phase, loader.kind) == ("host_sync", phase, "input_bound")
    assert says in syncs.message
    for finding, fix in ((syncs, {"syncs_in": None}), (loader, {"fetch": 0})):
        after = usual_iteration(replace(plan, **fix).run())
        assert finding.predicted_iter_time == pytest.approx(after, rel=0.02)
    assert syncs.cost == pytest.approx(99 * (usual_iteration(summary) - 0.050), rel=0.05)


@pytest.mark.parametrize(
    ("callback", "scale", "kind"),
    [(0.9, 0.03, "overhead_bound"), (0.9, 0.1, "compute_bound"), (0.4, 0.01, "compute_bound")],
)
def test_hook_under_a_millisecond_is_named_if_it_is_much_of_the_iteration(
    cpu, callback, scale, kind
):
    assert kinds(Plan(callback=callback, scale=scale, launch_share=0).run()) == [kind]


def test_two_host_costs_of_which_the_gpu_could_hide_either(cuda):
    first, second = Plan(fetch=40, early_callback=30).run().findings
    assert {first.kind, second.kind} == {"input_bound", "overhead_bound"}
    assert (first.cost, second.cost, second.counted_in) == (ms(19 * 25), 0, first.kind)
    assert (first.predicted_iter_time, second.predicted_iter_time) == (ms(50), ms(50))


def test_costs_add_up_on_the_host_clock_and_come_in_order(cpu):
    summary = Plan(fetch=20, callback=40, transfer=10, launch_share=0).run()
    assert kinds(summary) == ["overhead_bound", "input_bound", "transfer_bound"]
    assert [it.cost for it in summary.findings] == [ms(19 * 40), ms(19 * 20), ms(19 * 10)]
    assert [it.predicted_iter_time for it in summary.findings] == [ms(80), ms(100), ms(110)]


def drawn_plan(seed):
    """No callback lasts about as long as the copy before it, which would look like a sync."""
    choose = random.Random(seed).choice
    early_callback = choose([0, 0, 12, 70])
    return Plan(
        fetch=choose([0, choose(range(121)), choose(range(121))]),
        transfer=choose([it for it in range(31) if not 0 <= early_callback - it <= 4]),
        early_callback=early_callback,
        syncs_in=choose([None, "callback", "hook", "optimizer", "forward"]),
        launch_share=choose([0.05, 0.2, 0.4]),
        scale=choose([0.5, 1, 3]),
        steps=12,
    )


@pytest.mark.parametrize("plan", [drawn_plan(seed) for seed in range(40)])
def test_any_prediction_is_within_a_tenth(cuda, plan):
    fixes = {
        "input_bound": {"fetch": 0},
        "transfer_bound": {"transfer": 0},
        "overhead_bound": {"early_callback": 0},
        "host_sync": {"syncs_in": None},
    }
    summary = plan.run()
    findings = summary.findings
    assert sum(finding.share for finding in findings) < 1
    if kinds(summary) == ["compute_bound"]:
        assert usual_iteration(summary) < 1.2 * 0.050 * plan.scale
    for finding in findings:
        # So short a run has too few readings of the card to tell such a sync from slow launches.
        abstains = plan.syncs_in == "forward" and finding.predicted_iter_time is None
        if finding.kind != "compute_bound" and not abstains:
            after = usual_iteration(replace(plan, **fixes[finding.kind]).run())
            assert finding.predicted_iter_time == pytest.approx(after, rel=0.1), finding.message


def test_device_work_whose_removal_would_expose_the_host(cuda):
    finding = only(Plan(transfer=30, callback=65).run(), "transfer_bound")
    assert (finding.cost, finding.predicted_iter_time) == (ms(19 * 30), ms(70))
    assert kinds(Plan(transfer=20, fetch=65).run()) == ["transfer_bound"]  # Neither gains alone.


def test_small_callbacks_add_up(cpu):
    small = [hooks(f"Small{n}", on_train_batch_end=lambda _: host(1.5)) for n in range(5)]
    finding = only(summarize(Model(20), Loader(20), callbacks=small), "overhead_bound")
    assert (finding.predicted_iter_time, "Small0, Small1" in finding.message) == (ms(20), True)


@pytest.mark.parametrize("callback", [40, 43, 55])
def test_work_that_nearly_uses_up_the_lead_is_no_sync(cuda, callback):
    assert set(kinds(Plan(fetch=30, callback=callback).run())) == {"input_bound", "overhead_bound"}


def test_callback_that_syncs_and_then_works(cuda):
    both = hooks(on_train_batch_end=lambda _: (sync(), host(30)))
    finding = only(summarize(Model(50), Loader(20), callbacks=[both]), "overhead_bound")
    assert "50.00 ms of that is its own wait for the GPU" in finding.message
    assert finding.predicted_iter_time == ms(50)


@pytest.mark.parametrize("syncs", [False, True])
def test_long_forward_without_a_lead_may_sync_or_be_slow_on_the_host(cuda, syncs):
    class Unclear(Model):
        def training_step(self, batch):
            gpu(60 if syncs else 15)
            sync() if syncs else host(75)
            return slow_backward(self.layer(batch).sum(), lambda: gpu(30))

    measured = summarize(Unclear(), Loader(150, 40))
    is_in_doubt = any("no head start in forward_time" in note for note in measured.notes)
    assert (is_in_doubt, "launch_bound" in kinds(measured)) == (syncs, not syncs)

    cuda.nvml.is_mig = True
    finding = only(summarize(Unclear(), Loader(20, 10)), "compute_bound")
    assert ("healthy" in finding.message, finding.evidence["fetch_headroom"]) == (False, None)
    assert "no head start in forward_time" in finding.message
    assert only(summarize(Unclear(), Loader(20, 60)), "input_bound").predicted_iter_time is None


@pytest.mark.parametrize("steps", [20, 800])
def test_evaluation_step_without_a_lead_is_healthy_only_if_measured_busy(cuda, steps):
    message = only(
        summarize(Model(waits=True), Loader(steps), method="test"), "compute_bound"
    ).message
    assert ("healthy" in message, "no head start" in message) == (steps > 20, steps == 20)


def test_gpu_that_waits_for_launches(cuda):
    finding = only(Plan(launch_share=2, scale=0.1, steps=400).run(), "launch_bound")
    assert finding.predicted_iter_time == pytest.approx(0.005, rel=0.01)
    assert finding.cost == pytest.approx(399 * 0.005, rel=0.01)
    assert all(word in finding.message for word in ("larger batches", "compile", "CUDA graphs"))


def test_long_forward_that_ends_in_a_sync_is_not_taken_for_launches(cuda):
    assert kinds(summarize(Model(50, waits=True), Loader(20, 30))) == ["input_bound"]


def test_host_clock_does_not_guess_at_the_lead(cpu):
    assert kinds(Plan(launch_share=2, scale=0.1).run()) == ["compute_bound"]
    assert kinds(Plan(fetch=44, syncs_in="callback").run()) == ["input_bound"]


def test_host_that_a_full_launch_queue_holds_back_is_not_the_limit(cuda):
    class HeldBack(Model):
        def transfer_batch_to_device(self, batch, *_):
            gpu(20)
            return batch

        def training_step(self, batch, batch_idx):
            host(70 if batch_idx else 0)  # It stays one iteration ahead, and no more.
            return self.work(50)

    gpu(70)
    finding = only(summarize(HeldBack(), Loader(20)), "transfer_bound")
    assert finding.predicted_iter_time == ms(50)


def test_logger_and_augmentation_are_named(cpu):
    class Slow(MemoryLogger):
        def log_metrics(self, metrics, step=None):
            host(8)

    class Augments(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            gpu(5)
            return batch

    logs, augments = summarize(Augments(), Loader(20), logger=Slow(), log_every_n_steps=1).findings
    assert (logs.evidence["name"], "log_every_n_steps" in logs.message) == ("Slow", True)
    assert (augments.evidence["name"], augments.phase) == (
        "on_after_batch_transfer",
        "augment_time",
    )


class Paced(Loader):
    """Stands for workers, each of which takes `batch_ms`. They start together."""

    def __init__(self, world, batches, workers, batch_ms):
        super().__init__(batches)
        self.now = lambda: world.now() / 1e6
        self.num_workers, self.batch_ms = workers, batch_ms

    def _fetch(self):
        start = self.now()
        for index, batch in enumerate(self.batches):
            host(max(start + (index // self.num_workers + 1) * self.batch_ms - self.now(), 0))
            yield batch


@pytest.mark.parametrize("workers", [1, 2, 8, 32])
def test_bursts_of_workers_are_input_and_the_advised_number_cures_them(either_clock, workers):
    def run(count):
        return summarize(Model(20), Paced(either_clock, 10 * workers + 1, count, 50 * workers))

    finding = only(run(workers), "input_bound")
    assert f"Paced(batch_size=2, num_workers={workers})" in finding.message
    assert finding.evidence["batch_time"] == pytest.approx(0.050 * workers, rel=0.02)
    assert finding.predicted_iter_time == ms(20)
    assert usual_iteration(run(finding.evidence["workers_needed"])) == ms(20)


def test_nothing_else_gains_while_workers_are_the_limit(cpu):
    slow = hooks(on_train_batch_end=lambda _: host(10))
    summary = summarize(Model(20), Paced(cpu, 30, 1, 50), callbacks=[slow])
    assert only(summary, "input_bound").predicted_iter_time == ms(30)


@pytest.mark.parametrize("batches", range(18, 24))
def test_bursts_are_no_warm_up(cpu, batches):
    summary = summarize(Model([30] + [10] * 30), Paced(cpu, batches, 4, 160))
    assert (kinds(summary), summary.stages["train"].warm_up.iterations) == (["input_bound"], 1)


def test_what_the_quickest_fetch_takes_is_predicted_to_stay(cpu):
    class HandsOver(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            host(1.5)
            return batch

    summary = summarize(HandsOver(10), Paced(cpu, 41, 4, 160))
    assert only(summary, "input_bound").predicted_iter_time == ms(11.5)


@pytest.mark.parametrize(
    ("number", "quota", "says"),
    [
        (16, "max 100000", "the job has 16 cores for each device: set num_workers=6."),
        (4, "max 100000", "but the job has 4 cores"),
        (64, "250000 100000", "but the job has 2.5 cores"),
    ],
)
def test_workers_are_set_against_the_cores_of_the_job(cpu, monkeypatch, number, quota, says):
    Path("own").write_text("0::/slurm/job/step\n")
    Path("slurm/job/step").mkdir(parents=True)
    Path("slurm/job/step/cpu.max").write_text("max 100000\n")
    Path("slurm/job/cpu.max").write_text(f"{quota}\n")
    monkeypatch.setattr(system, "_CGROUP", Path())
    monkeypatch.setattr(system, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(range(number)))
    loader = DataLoader(range(60), 3, collate_fn=lambda _: (host(45), torch.ones(2, 4))[1])
    message = only(summarize(Model(10), loader), "input_bound").message
    assert (
        "DataLoader(batch_size=3, num_workers=0, pin_memory=False, persistent_workers=False)"
        in message
    )
    assert says in message


def test_real_workers_that_keep_up_are_not_blamed(cpu):
    class Converts(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            time.sleep(0.03)  # For the workers, which run on the real clock.
            host(20)
            return batch

    loader = DataLoader([torch.ones(4)] * 40, num_workers=2)
    message = only(summarize(Converts(), loader), "input_bound").message
    assert "The workers keep up, so more would not help. Move the work of on_before" in message


@pytest.mark.parametrize(("precision", "is_named"), [("bf16-true", True), ("bf16-mixed", False)])
def test_cast_on_the_host_is_named_as_what_workers_cannot_hide(cpu, precision, is_named):
    summary = summarize(Model(10), Loader(20, fetch_ms=30), precision=precision)
    says = f"Workers hide any cast of floats for precision='{precision}' only if"
    assert (says in only(summary, "input_bound").message) == is_named


@pytest.mark.parametrize(
    ("pin_memory", "precision", "says"),
    [
        (False, "64-true", "Set pin_memory=True"),
        (True, "64-true", "move any cast of floats for precision='64-true' into the collate_fn"),
        (True, "32-true", "Give its class a pin_memory method"),
    ],
)
def test_loader_that_pins_is_not_told_to(cuda, pin_memory, precision, says):
    class Copies(Model):
        def transfer_batch_to_device(self, batch, *_):
            gpu(10)
            return batch

    loader = Loader(20)
    loader.pin_memory = pin_memory
    first = summarize(Copies(), loader, precision=precision).findings[0]
    assert (first.kind, says in first.message) == ("transfer_bound", True)


def test_bytes_are_those_of_every_tensor_in_the_batch(cpu):
    @dataclass(frozen=True)
    class Pair:
        image: torch.Tensor
        name: str

    class Copies(Model):
        def transfer_batch_to_device(self, batch, *_):
            gpu(10)
            return batch

    batch = {
        "pair": Pair(torch.ones(500, 1000), "a"),
        "more": [torch.ones(10**6, dtype=torch.int8)],
    }
    evidence = only(summarize(Copies(), Loader([batch] * 20)), "transfer_bound").evidence
    assert (evidence["bytes"], evidence["pinned"]) == (3_000_000, False)
    assert evidence["gigabytes_per_second"] == pytest.approx(0.3)


def every(steps, action):
    return lambda trainer: trainer.global_step % steps or action()


def test_checkpoints_are_stalls(either_clock):
    class Saves(Model):
        def on_save_checkpoint(self, checkpoint):
            sync()  # Far longer than the write, and no cost.

    class SlowDisk(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            host(300)

    saver = SlowDisk(".", every_n_train_steps=20)
    summary = summarize(Saves(35), Loader(61), callbacks=[saver], enable_checkpointing=True)
    finding = only(summary, "stall")
    assert (finding.phase, finding.evidence["steps"]) == ("other_time", [19, 39, 59])
    assert (finding.cost, finding.predicted_iter_time) == (ms(900), ms(35))
    assert finding.share == pytest.approx(900 / (900 + 61 * 35))
    assert "in checkpointing by" in finding.message


def test_collections_are_one_finding_wherever_they_strike(cpu):
    def collect():
        gc.callbacks.append(slow := lambda event, _: event == "start" and host(200))
        gc.collect(0)
        gc.callbacks.remove(slow)

    collects = hooks(on_train_batch_end=every(23, collect), on_after_backward=every(37, collect))
    finding = only(summarize(Model(), Loader(100), callbacks=[collects]), "stall")
    assert (finding.evidence["name"], finding.evidence["times"]) == ("garbage collection", 6)
    assert finding.predicted_iter_time == ms(10)


def test_stall_with_no_culprit_gives_its_phase_and_steps(either_clock):
    steps = [900 if step in (30, 70) else 10 for step in range(100)]
    finding = only(summarize(Model(steps), Loader(100)), "stall")
    assert (finding.phase, finding.evidence["name"]) == ("forward_time", None)
    assert "at steps 30 and 70" in finding.message


@pytest.mark.parametrize("workers", [0, 2])
def test_work_that_only_an_epochs_first_step_does_is_a_stall(either_clock, workers):
    class Draws(Model):
        def training_step(self, batch, batch_idx):
            return self.work(410 if batch_idx == 0 and self.current_epoch else 10)

    loader = Loader(20)
    loader.num_workers = workers
    finding = only(summarize(Draws(), loader, max_epochs=5), "stall")
    assert (finding.cost, finding.predicted_iter_time) == (ms(1600), ms(10))
    assert finding.evidence["steps"] == [20, 40, 60, 80]
    assert "an epoch's first iteration" in finding.message
    assert ("persistent_workers=True" in finding.message) == bool(workers)


class ByEpoch(Model):
    def training_step(self, batch, batch_idx):
        return self.work(self.step_ms(self.current_epoch, batch_idx))


@pytest.mark.parametrize("steps", [[100, 15], [100, 100, 15]])
def test_first_step_is_no_stall_beside_a_short_last_batch(cpu, steps):
    assert "stall" not in kinds(summarize(Model(steps), Loader(len(steps)), max_epochs=40))


def test_stalls_at_first_steps_are_shared_out_over_all_iterations(cpu):
    model = ByEpoch(lambda epoch, index: 1000 if (epoch % 4, index) == (1, 0) else 50)
    finding = only(summarize(model, Loader(3), max_epochs=40), "stall")
    assert "10 of 120 iterations" in finding.message
    assert "expect 50.00 ms an iteration in place of 129.17 ms" in finding.message


def test_stalls_at_first_steps_hide_no_slowdown(cpu):
    model = ByEpoch(lambda epoch, index: 1200 * (index == 0) + (50 if epoch < 5 else 90))
    assert kinds(summarize(model, Loader(100), max_epochs=10)) == ["slowdown", "stall"]


def test_one_stall_at_a_first_step_is_not_said_to_recur(cpu):
    model, loader = ByEpoch(lambda *at: 9000 if at == (1, 0) else 50), Loader(100)
    loader.num_workers = 2
    message = only(summarize(model, loader, max_epochs=3), "stall").message
    assert "Look at what is special" in message


@pytest.mark.parametrize("accumulate", [4, 32])
def test_update_under_accumulation_is_no_stall(either_clock, accumulate):
    class LongUpdate(Model):
        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)
            gpu(400)

    summary = summarize(LongUpdate(), Loader(130), accumulate_grad_batches=accumulate)
    assert kinds(summary) == ["optimizer_bound"]


def test_run_that_turns_slow_for_good_has_no_stall(cpu):
    assert kinds(summarize(Model([10] * 30 + [300] * 12), Loader(42))) == ["slowdown"]


def test_checkpoint_at_each_epochs_end(cpu):
    saves = hooks("Uploads", on_train_epoch_end=lambda _: host(400))
    finding = only(summarize(Model(), Loader(20), callbacks=[saves], max_epochs=3), "stall")
    assert (finding.cost, finding.evidence) == (ms(1200), {"name": "Uploads", "times": 3})


def test_hook_that_only_waits_for_the_epochs_last_steps_adds_no_cost(cuda):
    waits = hooks("Waits", on_train_epoch_end=lambda _: sync())
    uploads = hooks("Uploads", on_train_epoch_end=lambda _: host(1000))
    timer = CudaIterationTimer()
    make_trainer(waits, uploads, timer, max_epochs=3).fit(Model(80), Loader(20))
    finding = only(timer.summary(), "stall")
    assert (finding.cost, finding.evidence["name"]) == (ms(3000), "Uploads")


def test_persistent_workers_that_start_once(cpu):
    class StartsOnce(Loader):
        num_workers, persistent_workers, epochs = 2, True, 0

        def _fetch(self):
            self.epochs += 1
            host(800 * (self.epochs == 1))
            yield from self.batches

    finding = only(summarize(Model(), StartsOnce(20), max_epochs=3), "startup_bound")
    assert ("only once" in finding.message, finding.evidence["times"]) == (True, 1)


def test_each_stages_loader_start_is_its_own_finding(cpu):
    summary = summarize(Model(), Loader(40, start_ms=300), Loader(2, start_ms=200), max_epochs=3)
    assert {(it.kind, it.stage) for it in summary.findings} == {
        ("startup_bound", "train"),
        ("startup_bound", "validation"),
    }


@pytest.mark.parametrize(
    ("epochs", "persistent", "says"),
    [(4, False, "Set persistent_workers=True"), (4, True, "__iter__"), (1, False, "only once")],
)
def test_loader_start(either_clock, epochs, persistent, says):
    loader = Loader(20, start_ms=600)
    loader.num_workers, loader.persistent_workers = 2, persistent
    finding = only(summarize(Model(waits=True), loader, max_epochs=epochs), "startup_bound")
    # Lightning also starts it once to see whether it can be iterated.
    assert (finding.cost, finding.predicted_iter_time) == (ms(600 * (epochs + 1)), ms(10))
    assert says in finding.message


def test_warm_up_is_apart_from_the_steady_figure(either_clock):
    finding = only(summarize(Model([658, 658] + [58] * 48), Loader(50)), "startup_bound")
    assert (finding.cost, finding.predicted_iter_time) == (ms(1200), ms(58))
    assert (
        "Warm-up added 1.20 s to the first train iterations; after it, one takes 58.00 ms"
        in finding.message
    )


def test_validation_and_what_makes_it_slow(cpu):
    summary = summarize(Model(43, 4), Loader(20), Loader(30, 15), val_check_interval=10)
    share, part = summary.findings
    assert (share.kind, share.stage) == ("evaluation_bound", "validation")
    assert share.share == pytest.approx(0.57)
    assert "ran 2 times" in share.message
    assert (
        "val_check_interval=10, check_val_every_n_epoch=1 and limit_val_batches=1.0"
        in share.message
    )
    assert (part.kind, part.stage, part.cost) == ("input_bound", "validation", 0)
    assert (part.counted_in, part.predicted_iter_time) == ("evaluation_bound", ms(4))


@pytest.mark.parametrize(("method", "stage"), [("validate", "validation"), ("predict", "predict")])
def test_evaluation_alone_is_diagnosed_like_training(either_clock, method, stage):
    finding = only(summarize(Model(), Loader(20, 30), method=method), "input_bound")
    assert (finding.stage, finding.predicted_iter_time) == (stage, ms(5))


@pytest.mark.parametrize("batches", [1, 3, 7])
def test_too_few_iterations(cpu, capsys, batches):
    summary = summarize(Model([900] + [10] * 9), Loader(batches, 50))
    assert summary.findings == []
    assert "Too few iterations for a diagnosis" in capsys.readouterr().out


def test_iterations_that_take_no_time(either_clock):
    assert kinds(summarize(Model(0), Loader(20))) == ["compute_bound"]


def test_findings_are_in_the_file_and_follow_from_the_summary(cuda):
    summary = Plan(fetch=44, syncs_in="callback").run(timer=CudaIterationTimer(dirpath="."))
    assert diagnose(replace(summary, findings=[]))[0] == summary.findings
    stored = json.loads(Path("summary.json").read_text())["findings"]
    contract = ["kind", "stage", "rank", "phase", "predicted_iter_time"]
    assert [stored[0][key] for key in contract] == [
        "host_sync",
        "train",
        None,
        "other_time",
        ms(50),
    ]


def test_loader_that_has_only_just_turned_slow(cpu):
    fetches = itertools.count()

    class Degrades(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            host(300 * (next(fetches) >= 1000))
            return batch

    finding = only(summarize(Degrades(500), Loader(1040)), "input_bound")
    assert finding.message.startswith("The run has slowed to 800.00 ms an iteration.")
    assert (finding.share, finding.predicted_iter_time) == (pytest.approx(3 / 8, 0.01), ms(500))


@pytest.mark.parametrize("seed", range(12))
def test_steps_that_merely_vary_are_no_slowing(cpu, seed):
    draw = random.Random(seed).randint
    finding = only(
        summarize(Model([draw(400, 1600) for _ in range(60)]), Loader(60, 300)), "input_bound"
    )
    assert "slowed" not in finding.message


def test_slowing_hides_no_earlier_finding_and_is_not_healthy(cpu):
    steps = [500] * 300 + [1500] * 30
    early = hooks(on_train_batch_end=lambda trainer: host(500 * (trainer.global_step < 200)))
    found = kinds(summarize(Model(steps), Loader(330), callbacks=[early]))
    assert sorted(found) == ["overhead_bound", "slowdown"]
    finding = only(summarize(Model(steps), Loader(330)), "slowdown")
    assert "slowed at once from 500.00 ms to 1.50 s" in finding.message
    assert (finding.share, finding.predicted_iter_time) == (pytest.approx(2 / 3), ms(500))


def test_run_that_has_recovered_says_so(cpu):
    slow = hooks(on_train_batch_end=lambda trainer: host(500 * (trainer.global_step < 300)))
    summary = summarize(Model(500), Loader(400), callbacks=[slow])
    assert kinds(summary) == ["overhead_bound"]
    assert summary.notes[0].startswith("The latest iterations are faster, at 500.00 ms.")


def test_quota_of_a_control_group_under_v1(monkeypatch):
    Path("own").write_text("4:memory:/\n3:cpu,cpuacct:/pod/job\n")
    for folder, quota in (("cpu", -1), ("cpu/pod", 150_000), ("cpu/pod/job", 400_000)):
        Path(folder).mkdir()
        Path(folder, "cpu.cfs_quota_us").write_text(f"{quota}\n")
        Path(folder, "cpu.cfs_period_us").write_text("100000\n")
    monkeypatch.setattr(system, "_CGROUP", Path())
    monkeypatch.setattr(system, "_OWN_CGROUPS", Path("own"))
    assert cores.allowed_cores()[2] == 1.5


def test_iterable_dataset_gets_no_workers_before_it_splits_its_samples(cpu):
    class Shards(torch.utils.data.IterableDataset):
        def __iter__(self):
            for _ in range(60):
                host(45)
                yield torch.ones(4)

    message = only(summarize(Model(10), DataLoader(Shards())), "input_bound").message
    assert "Add workers only once it gives each its own share" in message
    assert "set num_workers" not in message
