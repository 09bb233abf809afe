"""Accuracy on a real card, which the simulated driver cannot show."""

import gc
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from jobs import fit, hooks, slow_backward, summarize
from lightning_cudatime import CudaIterationTimer, LoopTimer, load, region
from lightning_cudatime.measure import clocks
from lightning_cudatime.model.phases import COLUMNS, COMPUTE, DATA, ITERATION
from lightning_cudatime.running import monitor
from saved_runs import saved, wait_until
from spinning import (
    DEVICE,
    HAS_CARD,
    ON_A_CARD_OR_REHEARSED,
    ON_DEVICE,
    Spins,
    SpinsInEachPart,
    batches,
    needs_a_card,
    pause,
    spin,
    synchronize,
)

pytestmark = ON_A_CARD_OR_REHEARSED


@pytest.fixture(autouse=True)
def _card(request):
    """A real one is warmed up, so that no test pays for loading kernels."""
    if not HAS_CARD:
        request.getfixturevalue("cuda")
    fit(SpinsInEachPart(1), batches(2), **ON_DEVICE)


def typical_ms(model, loader, *callbacks, **arguments):
    """Trains on the GPU, and returns the median iteration's phases. Warm-up does not move them."""
    callbacks = [CudaIterationTimer(), *callbacks]
    arguments |= {**ON_DEVICE, "log_every_n_steps": 1}
    logger = fit(model, loader, callbacks=callbacks, **arguments)
    assert (logger.last["train/iterations"], logger.last["train/dropped"]) == (len(loader), 0)
    return {
        key.removeprefix("train/").removesuffix("_step").removesuffix("_time"): (
            1000 * statistics.median(logger.values(key))
        )
        for key in logger.last
        if key.endswith("_step")
    }


def about(ms):
    """The slack is for the card's changing clock, and for the small kernels of the tiny model."""
    return pytest.approx(ms, rel=0.03, abs=0.15)


def test_kernels_land_in_their_phases():
    class EveryPhase(Spins):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            spin(3)
            return batch

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            spin(5)
            return batch.to(device, non_blocking=True)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            spin(7)
            return batch

    times = typical_ms(EveryPhase(20), batches(20), hooks(on_train_batch_end=lambda _: spin(11)))
    planted = {"data": 3, "transfer": 5, "augment": 7, "compute": 20, "other": 11, "iter": 46}
    planted |= {"forward": 20, "backward": 0, "optimizer": 0}
    assert times == {name: about(ms) for name, ms in planted.items()}


@pytest.mark.parametrize(("precision", "accumulate"), [("32-true", 1), ("16-mixed", 2)])
def test_parts_of_the_step(precision, accumulate):
    arguments = {"precision": precision, "accumulate_grad_batches": accumulate}
    times = typical_ms(SpinsInEachPart(10), batches(20), **arguments)
    assert (times["forward"], times["backward"]) == (about(10), about(20))
    # The scaler waits for the GPU, so the update's launches show.
    assert times["optimizer"] == pytest.approx(6 / accumulate, abs=1)


def test_regions():
    class HasRegions(Spins):
        def training_step(self, batch, batch_idx):
            with region("outer"):
                spin(4)
                with region("inner"):
                    spin(6)
            loss = super().training_step(batch, batch_idx)
            return slow_backward(loss, region("on autograd's thread")(lambda: spin(8)))

    times = typical_ms(HasRegions(20), batches(20))
    assert (times["region/outer"], times["region/inner"]) == (about(10), about(6))
    assert times["region/on autograd's thread"] == about(8)
    assert (times["forward"], times["backward"]) == (about(30), about(8))


def test_tokens_are_counted_on_the_device_without_a_wait():
    timer = CudaIterationTimer(length_fn=torch.sum)
    summary = summarize(Spins(50), batches(10), timer=timer, **ON_DEVICE)
    train = summary.stages["train"]
    assert train.throughput.tokens_per_second == pytest.approx(8 / train.phases["iter_time"].mean)
    (own,) = (cost for cost in train.host_costs if cost.name == "CudaIterationTimer")
    assert own.sum < 5 * 0.050  # A wait in each iteration would take twice as long.
    assert sum(summary.run.values()) == pytest.approx(2 * summary.run["wall"])


@needs_a_card
def test_kernel_on_another_stream_is_not_counted():
    side = torch.cuda.Stream()

    def spin_aside(trainer):
        with torch.cuda.stream(side):
            spin(5)

    times = typical_ms(Spins(20), batches(20), hooks(on_train_batch_end=spin_aside))
    assert times["other"] == about(0)


class SlowLoader:
    def __init__(self, ms):
        self.ms = ms
        self.batches = batches(20)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for batch in self.batches:
            pause(self.ms)
            yield batch


def test_loader_behind_gpu_work_reads_as_nothing():
    times = typical_ms(Spins(100), SlowLoader(30))
    assert times["data"] < 0.05
    assert times["compute"] == about(100)


def test_loader_that_starves_the_gpu_shows():
    assert typical_ms(Spins(10), SlowLoader(50))["data"] > 35


def test_plain_loop():
    model = torch.nn.Linear(4, 1).to(DEVICE)
    with LoopTimer(model, reduce_fx="p50") as timer:
        for _ in timer.wrap(batches(20)):
            with timer.phase("forward"):
                spin(10)
            spin(3)
        times = timer.finish_epoch()
    assert (timer.summary().clock, times["train/iterations"]) == ("cuda", 20)
    assert 1000 * times["train/compute_time_p50"] == pytest.approx(10, rel=0.05)
    assert 1000 * times["train/other_time_p50"] == pytest.approx(3, rel=0.05)


@needs_a_card
def test_run_is_saved_while_the_host_waits_for_the_gpu(monkeypatch):
    monkeypatch.setattr(monitor, "TICK_SECONDS", 0.03)
    saves = set()

    def look(is_over):
        while not is_over.wait(0.05):
            saves.update(file.stat().st_mtime_ns for file in Path("run").glob("*.gz"))

    def wait_for_long_kernel(_):
        watcher = threading.Thread(target=look, args=[is_over := threading.Event()])
        watcher.start()
        spin(3000)
        torch.ones(1, device="cuda").item()
        is_over.set()
        watcher.join()

    waits = hooks(on_train_batch_start=wait_for_long_kernel)
    saved("run", Spins(10), batches(1), callbacks=[waits], **ON_DEVICE)
    assert len(saves) > 10


@needs_a_card
def test_pinned_copies_agree_with_the_profiler():
    loader = batches(12, rows=2**24)
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        times = typical_ms(Spins(30), loader)
    copies = [
        e.time_range.elapsed_us() / 1000 for e in profiled.events() if "Pinned -> Device" in e.name
    ]
    assert len(copies) == len(loader)
    assert times["transfer"] == pytest.approx(statistics.median(copies), rel=0.02)


@needs_a_card
def test_pageable_copy_does_not_hold_the_previous_step():
    times = typical_ms(Spins(100), batches(10, rows=2**22, pinned=False))
    assert times["transfer"] < 40  # The host spends over 100 ms there.
    assert times["compute"] == pytest.approx(100, rel=0.05)


def test_lead_is_the_queued_work():
    recorder = clocks.open_timebase(torch.device("cuda", 0)).recorder
    spin(1)
    synchronize()
    recorder.begin(COLUMNS[DATA])
    recorder.mark(COLUMNS[COMPUTE])
    spin(50)
    recorder.count(("train", None))
    recorder.end()
    synchronize()
    recorder.poll()
    phases = recorder.copy_series()[0].digest(0).usual.phases
    recorder.close()
    assert phases[COLUMNS[DATA]].lead / 1e6 == about(0)
    assert phases[COLUMNS[COMPUTE]].lead / 1e6 == about(50)


def test_busy_share_of_a_gpu_that_works_half_the_time():
    reads = hooks(on_train_batch_end=lambda _: (synchronize(), pause(30)))
    summary = summarize(Spins(30), batches(90), callbacks=[reads], **ON_DEVICE)
    train, (row,) = summary.stages["train"], summary.ranks
    assert train.gpu_busy_reason is None
    assert train.gpu_busy == pytest.approx(0.030 / train.phases["iter_time"].steady_mean, abs=0.04)
    use = row.stages["train"].steady.gpu
    assert use.kernel_time == pytest.approx(0.030, abs=use.noise + 0.001)
    assert 0 < use.clock <= row.card.max_clock


@needs_a_card
def test_copies_are_not_busy_and_run_at_the_links_rate():
    summary = summarize(Spins(10), batches(150, rows=2**26), **ON_DEVICE)
    train = summary.stages["train"]
    whole, copy = (train.phases[name].steady_mean for name in ("iter_time", "transfer_time"))
    assert train.gpu_busy == pytest.approx(0.010 / whole, abs=0.06)
    assert 2**30 / copy == pytest.approx(summary.ranks[0].card.link_rate, rel=0.2)


@pytest.mark.parametrize("pinned", [False, True])
def test_batch_is_weighed_before_its_transfer(pinned):
    summary = summarize(Spins(1), batches(10, 1000, pinned), **ON_DEVICE)
    found = summary.stages["train"].input
    assert (found.batch_bytes, found.pinned) == (16_000, pinned)


@needs_a_card
def test_marking_and_polling_inside_a_capture_leave_it_valid():
    recorder = clocks.open_timebase(torch.device("cuda", 0)).recorder
    graph, replays = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    recorder.begin(COLUMNS[DATA])
    with torch.cuda.graph(graph):
        replays += 1
        recorder.mark(COLUMNS[COMPUTE])
        recorder.poll()
    recorder.count(("train", None))
    recorder.end()
    graph.replay()
    assert replays.item() == 1
    recorder.poll()
    epoch = recorder.take_epoch("train")["train", None]
    recorder.close()
    assert (epoch.dropped[COLUMNS[ITERATION]][0], epoch.device) == (1, {})


@needs_a_card
def test_saving_inside_a_capture_leaves_it_valid(monkeypatch):
    class Captures(Spins):
        def training_step(self, batch, batch_idx):
            if batch_idx == 3:
                self.graph, self.replays = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
                with torch.cuda.graph(self.graph):
                    self.replays += 1
                    time.sleep(0.5)
                self.graph.replay()
            return super().training_step(batch, batch_idx)

    monkeypatch.setattr(monitor, "TICK_SECONDS", 0.007)
    model = Captures(20)
    saved("run", model, batches(9), **ON_DEVICE)
    assert model.replays.item() == 1
    assert 1000 * statistics.median(load("run").series["compute_time"]) == about(20)


@needs_a_card
def test_graph_capture_and_replay():
    class Replays(Spins):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                self.graph, self.replays = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
                with torch.cuda.graph(self.graph), region("captured"):
                    spin(15)
                    self.replays += 1
            if batch_idx >= 1:
                self.graph.replay()
            return super().training_step(batch, batch_idx)

    model = Replays(5)
    assert typical_ms(model, batches(11))["compute"] == about(20)
    assert model.replays.item() == 10


@needs_a_card
def test_torch_compile_with_cuda_graphs():
    class Compiled(Spins):
        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def on_before_backward(self, loss):
            spin(10)

    torch.compiler.reset()
    model = torch.compile(Compiled(), mode="reduce-overhead", fullgraph=True)
    assert typical_ms(model, batches(20))["compute"] == pytest.approx(10, abs=1)


def collect_garbage(worker):
    gc.collect()


@needs_a_card
def test_forked_workers():
    gc.collect()  # A child that frees an earlier test's pinned memory aborts, in torch's own code.
    loader = DataLoader(
        torch.ones(16, 4),
        batch_size=2,
        num_workers=2,
        pin_memory=True,
        multiprocessing_context="fork",
        worker_init_fn=collect_garbage,
    )
    assert typical_ms(Spins(30), loader)["compute"] == about(30)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs")
def test_second_device_leaves_no_context_on_the_first():
    script = """
import pytorch_lightning as pl, torch
from pytorch_lightning.demos.boring_classes import BoringModel
from lightning_cudatime import CudaIterationTimer
trainer = pl.Trainer(accelerator="cuda", devices=[1], max_steps=3, callbacks=[CudaIterationTimer()])
trainer.fit(BoringModel())
assert trainer.callback_metrics["train/iterations"] == 3
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@needs_a_card
def test_peak_memory_is_the_allocators_and_its_counter_is_not_reset():
    class Allocates(Spins):
        def training_step(self, batch, batch_idx):
            torch.empty(200 << 20, dtype=torch.uint8, device=DEVICE)
            return super().training_step(batch, batch_idx)

    torch.cuda.reset_peak_memory_stats()
    logged = fit(Allocates(1), batches(20), **ON_DEVICE).last
    assert logged["train/peak_gpu_memory"] == torch.cuda.max_memory_allocated() >= 200 << 20


@needs_a_card
def test_tensors_that_are_kept_on_the_card_are_memory_growth():
    kept = []

    def keep(_):
        kept.append(torch.empty(1 << 20, device=DEVICE))
        synchronize()

    keeps = hooks(on_train_batch_end=keep)
    summary = summarize(Spins(20), batches(150), callbacks=[keeps], **ON_DEVICE)
    first = summary.findings[0]
    assert (first.kind, first.evidence["name"]) == ("memory_growth", "allocated")


@needs_a_card
def test_sync_is_named_by_its_line():
    def read_a_weight(trainer):
        trainer.lightning_module.layer.bias.item()

    callbacks = [hooks(on_train_batch_end=read_a_weight)]
    callbacks.append(hooks("Prepares", on_train_batch_start=lambda _: pause(15)))
    summary = summarize(Spins(30), batches(60), callbacks=callbacks, **ON_DEVICE)
    (finding,) = (it for it in summary.findings if it.kind == "host_sync")
    assert (finding.evidence["function"], finding.evidence["callee"]) == (
        "read_a_weight",
        "Parameter.item",
    )


@needs_a_card
def test_kernel_that_does_not_end_is_a_hang(capsys):
    def spin_for_long(trainer):
        if trainer.global_step == 10:
            spin(4000)
            synchronize()

    timer, spins = CudaIterationTimer(hang_after=1), hooks(on_train_batch_start=spin_for_long)
    summary = summarize(Spins(5), batches(20), timer=timer, callbacks=[spins], **ON_DEVICE)
    assert summary.hangs[0].is_over
    assert "Its GPU is still working" in " ".join(capsys.readouterr().err.split())


@needs_a_card
def test_hook_that_hangs_on_autograds_thread_is_named():
    class Blocks(Spins):
        def training_step(self, batch, batch_idx):
            def block():
                if batch_idx == 10:
                    wait_until(lambda: any(Path("run").glob("*.hang.json")), 10)

            return slow_backward(super().training_step(batch, batch_idx), block)

    timer = CudaIterationTimer(dirpath="run", hang_after=1)
    summary = summarize(Blocks(5), batches(20), timer=timer, **ON_DEVICE)
    assert summary.hangs[0].groups[0].position.line.function == "wait_until"
