"""The summary names who used the host's time."""

import gc

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, TQDMProgressBar

from jobs import Loader, MemoryLogger, Model, fit, hooks, ms, summarize
from lightning_cudatime import CudaIterationTimer
from simulator.virtual_time import host


def costly(costs):
    return {(cost.kind, cost.name, cost.during): cost.sum for cost in costs if cost.sum}


class SlowLogger(MemoryLogger):
    def log_metrics(self, metrics, step=None):
        host(4 * ("loss" in metrics))


class SlowBar(TQDMProgressBar):
    def on_train_batch_end(self, *_):
        host(8)


class SlowHooks(Model):
    def training_step(self, batch, batch_idx):
        self.log("loss", 1.0)
        return self.work(10)

    def on_train_batch_start(self, batch, batch_idx):
        host(16)


@pytest.mark.parametrize("profiler", [None, "simple"])
def test_other_time_is_the_sum_of_what_is_named_in_it(either_clock, profiler):
    callbacks = [
        hooks("Ema", on_train_batch_start=lambda _: host(1), on_train_batch_end=lambda _: host(1)),
        hooks("Norms", on_after_backward=lambda _: host(32)),
        SlowBar(),
    ]
    train = summarize(
        SlowHooks(waits=True),
        Loader(5),
        callbacks=callbacks,
        logger=SlowLogger(),
        log_every_n_steps=1,
        enable_progress_bar=True,
        profiler=profiler,
    ).stages["train"]
    assert costly(train.host_costs) == {
        ("callback", "Ema", "other_time"): ms(5 * 2),
        ("logger", "SlowLogger", "other_time"): ms(5 * 4),
        ("progress_bar", "SlowBar", "other_time"): ms(5 * 8),
        ("module", "SlowHooks.on_train_batch_start", "other_time"): ms(5 * 16),
        ("callback", "Norms", "optimizer_time"): ms(5 * 32),
    }
    assert train.phases["other_time"].sum == ms(5 * 30)
    assert train.host_costs[0].name == "Norms"


def test_checkpoints_in_the_loop_and_between_epochs(either_clock, monkeypatch):
    monkeypatch.setattr(torch, "save", lambda *_, **__: host(300))
    savers = [ModelCheckpoint("steps", every_n_train_steps=4), ModelCheckpoint("epochs")]
    summary = summarize(
        Model(waits=True), Loader(10), callbacks=savers, enable_checkpointing=True, max_epochs=1
    )
    inside, outside = summary.stages["train"].host_costs[0], summary.outside_iterations[0]
    assert (inside.kind, inside.sum, inside.max) == ("checkpoint", ms(600), ms(300))
    assert (outside.kind, outside.during, outside.sum) == ("checkpoint", "other", ms(300))
    assert summary.stages["train"].phases["other_time"].sum == ms(600)


class SlowGarbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        host(50)


def collect(*_):
    SlowGarbage()
    gc.collect(0)


def test_garbage_collection_is_not_charged_to_whoever_set_it_off(either_clock):
    class Collects(Model):
        def training_step(self, batch):
            collect()
            return self.work(10)

    tidy = hooks("Tidy", on_train_batch_end=lambda _: (host(3), collect()))
    gc.disable()
    try:
        train = summarize(Collects(), Loader(2), callbacks=[tidy]).stages["train"]
    finally:
        gc.enable()
    assert costly(train.host_costs) == {
        ("garbage_collection", "garbage collection", "forward_time"): ms(100),
        ("garbage_collection", "garbage collection", "other_time"): ms(100),
        ("callback", "Tidy", "other_time"): ms(6),
    }
    assert train.host_costs[0].calls == 2


def test_cost_that_the_gpu_hides_is_on_the_hosts_clock_only(cuda):
    slow = hooks("Slow", on_validation_batch_end=lambda _: host(30))
    summary = summarize(Model(eval_ms=100), Loader(4), method="validate", callbacks=[slow])
    other = summary.stages["validation"].phases["other_time"]
    assert (other.mean, other.host_mean) == (0, ms(30))
    assert costly(summary.stages["validation"].host_costs) == {
        ("callback", "Slow", "other_time"): ms(120)
    }
    assert costly(summary.outside_iterations) == {}  # Not the final wait for the GPU either


def test_callbacks_take_no_cuda_event(cuda):
    def events(count):
        before = cuda.count("cuEventRecord")
        busy = dict.fromkeys(["on_train_batch_end", "on_after_backward"], lambda _: None)
        callbacks = [hooks(f"Callback{index}", **busy) for index in range(count)]
        fit(Model(1), Loader(5), callbacks=[CudaIterationTimer(), *callbacks])
        return cuda.count("cuEventRecord") - before

    assert events(10) == events(0) > 0
