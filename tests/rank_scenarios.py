"""Run under torchrun by test_ranks.py. One job plays all scenarios, as starting one is slow."""

import errno
import io
import json
import os
import sys
import warnings
from contextlib import redirect_stdout
from datetime import timedelta
from functools import partial
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar

from jobs import Loader, MemoryLogger, Model, Stream, hooks, make_trainer, timer_warnings
from lightning_cudatime import CudaIterationTimer, LoopTimer, region
from lightning_cudatime.measure.session import Session
from simulator.virtual_time import CudaWorld, gpu, host

RANK = int(os.environ.get("RANK", "0"))
SCENARIOS = {}
GATHER = next(
    filter(partial(hasattr, torch.distributed), ("all_gather_single", "all_gather_into_tensor"))
)
HAS_TIMED_VALIDATION = "timedelta" in str(signature(Trainer).parameters["val_check_interval"])


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def ddp_trainer(*callbacks, **arguments):
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // devices
    return make_trainer(*callbacks, strategy="ddp", devices=devices, num_nodes=nodes, **arguments)


class LogsOwnMetrics(Model):
    def training_step(self, batch, batch_idx):
        self.log("loss", float(RANK), on_epoch=True, prog_bar=True, sync_dist=True, batch_size=1)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("score", float(RANK), prog_bar=True, sync_dist=True, batch_size=1)
        return super().validation_step(batch, batch_idx)


@scenario
def speeds_differ(world):
    timer = CudaIterationTimer(reduce_fx=("mean", "sum", "min", "max", "p50"), dirpath="speeds")
    trainer = ddp_trainer(timer, log_every_n_steps=2)
    trainer.fit(Model([10 + RANK, 20 + RANK, 30 + RANK, 40 + RANK]), Loader(4))
    return trainer


@scenario
def nodes_have_own_disks(world):
    trainer = ddp_trainer(CudaIterationTimer(dirpath=f"disk {RANK}"))
    trainer.fit(Model(10 + RANK), Loader(4))
    return trainer


@scenario
def only_rank_0_knows_the_directory(world):
    class Lazy(MemoryLogger):
        save_dir = None if RANK else "lazy"

    trainer = ddp_trainer(logger=Lazy())
    trainer.fit(Model(), Loader(2))
    return trainer


@scenario
def counts_differ(world):
    trainer = ddp_trainer()
    trainer.validate(Model(eval_ms=10), Loader(3 + RANK))
    return trainer


@scenario
def one_rank_is_empty(world):
    class ScoresAtTheEnd(Model):
        def on_validation_epoch_end(self):
            self.log("score", float(RANK), sync_dist=True)

    trainer = ddp_trainer()
    trainer.validate(ScoresAtTheEnd(eval_ms=10), [Stream(2 * RANK), Stream(min(RANK, 1))])
    return trainer


@scenario
def all_ranks_are_empty(world):
    trainer = ddp_trainer()
    trainer.validate(Model(), Stream(0))
    return trainer


@scenario
def one_rank_skips_the_stage(world):
    model = Model(10, eval_ms=3 + RANK)
    model.allow_zero_length_dataloader_with_multiple_devices = True
    trainer = ddp_trainer(max_epochs=2, num_sanity_val_steps=0)
    trainer.fit(model, Loader(2), Loader(0 if RANK == 1 else 3))
    return trainer


@scenario
def one_rank_skips_the_test(world):
    model = Model(eval_ms=3 + RANK)
    model.allow_zero_length_dataloader_with_multiple_devices = True
    trainer = ddp_trainer()
    trainer.test(model, Loader(0 if RANK == 0 else 3))
    return trainer


@scenario
def regions_differ(world):
    class HasOwnRegions(Model):
        def training_step(self, batch, batch_idx):
            names = ["everywhere", f"rank {RANK}"] + ["late"] * (RANK * self.current_epoch == 1)
            for name in names[:: 1 if RANK else -1]:
                with region(name):
                    gpu(6)
            return self.work(10)

    trainer = ddp_trainer(max_epochs=2)
    trainer.fit(HasOwnRegions(), Loader(2))
    return trainer


@scenario
def too_many_regions_together(world):
    class HasManyRegions(Model):
        def test_step(self, batch, batch_idx):
            for index in range(200):
                with region(f"{RANK}-{index}"):
                    gpu(1)

    trainer = ddp_trainer(CudaIterationTimer(on_epoch=False))
    trainer.test(HasManyRegions(), Loader(1))
    return trainer


@scenario
def has_sync_batchnorm(world):
    class Normalises(Model):
        def on_train_start(self):  # Only now, since DDP refuses this layer on a CPU.
            self.norm = torch.nn.SyncBatchNorm(4, affine=False, track_running_stats=False)

    trainer = ddp_trainer()
    trainer.fit(Normalises(), Loader(1))
    return trainer


@scenario
def hosts_differ(world):
    class SlowLogger(MemoryLogger):
        def log_metrics(self, metrics, step=None):
            host(30 * (RANK == 0 and "loss" in metrics))

    class Logs(Model):
        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0)
            return self.work(10)

    slow = hooks("Slow", on_train_batch_start=lambda _: host(8 * (RANK == 1)))
    trainer = ddp_trainer(CudaIterationTimer(), slow, logger=SlowLogger(), log_every_n_steps=1)
    trainer.fit(Logs(waits=True), Loader(4, start_ms=100 * (RANK == 1)))
    return trainer


@scenario
def all_but_rank_zero_are_slow(world):
    trainer = ddp_trainer()
    trainer.test(Model(eval_ms=[20] + [10] * 11 if RANK == 0 else 50), Loader(12))
    return trainer


@scenario
def batch_sizes_differ(world):
    trainer = ddp_trainer()
    trainer.fit(Model(10), Loader([torch.ones(1 + RANK), torch.ones(5)]))
    return trainer


def validates_by_the_clock(world):
    def interval_runs_out(trainer):
        if trainer.global_step == 1 + RANK:
            trainer._last_val_time -= 7200

    watch = hooks(on_train_batch_end=interval_runs_out)
    trainer = ddp_trainer(CudaIterationTimer(), watch, val_check_interval=timedelta(hours=1))
    trainer.fit(Model(), Loader(4), Loader(2))
    return trainer


if HAS_TIMED_VALIDATION:
    scenario(validates_by_the_clock)


@scenario
def one_rank_augments(world):
    class Augments(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return self.work(6)

    trainer = ddp_trainer(CudaIterationTimer(reduce_fx=("sum", "min")))
    trainer.test(Augments() if RANK == 1 else Model(), Loader(2))
    return trainer


def behind_a_progress_bar(callbacks, model):
    saver = ModelCheckpoint("checkpoints", monitor="train/iter_time_epoch")
    trainer = ddp_trainer(
        *callbacks, saver, max_epochs=3, enable_progress_bar=True, enable_checkpointing=True
    )
    trainer.fit(model, Loader(2), Loader(2))
    return trainer


@scenario
def behind_tqdm(world):
    return behind_a_progress_bar([TQDMProgressBar(), CudaIterationTimer()], LogsOwnMetrics())


@scenario
def behind_rich(world):
    return behind_a_progress_bar([RichProgressBar(), CudaIterationTimer()], LogsOwnMetrics())


@scenario
def added_by_the_module(world):
    class BringsTimer(LogsOwnMetrics):
        def configure_callbacks(self):
            return CudaIterationTimer()

    return behind_a_progress_bar([TQDMProgressBar()], BringsTimer())


@scenario
def slow_broadcast(world):
    trainer = ddp_trainer()
    loop = trainer.fit_loop.epoch_loop
    broadcast = getattr(loop, "_broadcast_sigterm_tensor", None)
    loop._broadcast_sigterm_tensor = lambda: (broadcast(), world.sync(), host(7))
    trainer.fit(Model(100), Loader(3, fetch_ms=30))
    return trainer


@scenario
def predicts(world):
    trainer = ddp_trainer()
    trainer.predict(Model(eval_ms=10), Loader(1 + RANK))
    return trainer


@scenario
def driver_fails_on_one_rank(world):
    if RANK == 1:
        world.fail("cuEventRecord", 709)
    trainer = ddp_trainer(max_epochs=2)
    trainer.fit(Model(10), Loader(3))
    return trainer


@scenario
def timing_fails_on_one_rank(world):
    with pytest.MonkeyPatch.context() as patch:
        if RANK == 0:
            patch.setattr(Session, "describe_loaders", lambda *_: 1 / 0)
        saver = ModelCheckpoint("steps", monitor="train/iter_time", every_n_train_steps=1)
        trainer = ddp_trainer(CudaIterationTimer(), saver, max_epochs=2, enable_checkpointing=True)
        trainer.fit(Model(10), Loader(3))
    return trainer


@scenario
def disk_is_full_on_one_rank(world):
    def fails(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if RANK == 1:
            patch.setattr(LocalFileSystem, "pipe_file", fails)
        trainer = ddp_trainer(CudaIterationTimer(dirpath="full"), max_epochs=2)
        trainer.fit(Model(10), Loader(3))
    return trainer


@scenario
def counts_collectives(world):
    calls = []

    def counted(collective):
        def call(*arguments, **keywords):
            calls.append(trainer.global_step)
            return collective(*arguments, **keywords)

        return call

    report = hooks(on_train_end=lambda t: t.logger.log_metrics({"collectives at": calls}))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_reduce", "all_gather", GATHER, "gather", "reduce"):
            patch.setattr(torch.distributed, name, counted(getattr(torch.distributed, name)))
        trainer = ddp_trainer(CudaIterationTimer(), report, max_epochs=2, log_every_n_steps=1)
        trainer.fit(Model(), Stream(5))  # Lightning would all-reduce a length.
    return trainer


@scenario
def plain_loop_in_a_subgroup(world):
    """Rank 0 is a group of its own, and runs more epochs than the others."""
    size = torch.distributed.get_world_size()
    groups = [torch.distributed.new_group(ranks) for ranks in ([0], list(range(1, size)))]
    logger = MemoryLogger()
    options = {"process_group": groups[RANK > 0], "log_fn": logger.log_metrics}
    with LoopTimer(torch.nn.Linear(1, 1), dirpath=f"group {RANK > 0}", **options) as timer:
        for _ in range(1 if RANK else 2):
            for _ in timer.wrap(range(4)):
                gpu(10 * (RANK + 1))
            values = {key: torch.tensor(it) for key, it in timer.finish_epoch().items()}
    return SimpleNamespace(callbacks=[timer], callback_metrics=values, logger=logger)


def play(function, driver_library):
    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(record=True) as record,
        redirect_stdout(io.StringIO()) as printed,
    ):
        warnings.simplefilter("always")
        trainer = function(CudaWorld(driver_library).install(patch))
    (timer,) = (each for each in trainer.callbacks if hasattr(each, "summary"))
    return {
        "summary": timer.summary().to_dict(),
        "printed": printed.getvalue(),
        "metrics": {key: value.item() for key, value in trainer.callback_metrics.items()},
        "rows": trainer.logger.rows,
        "warnings": timer_warnings(record),
        "advised to sync": any("sync_dist=True" in str(each.message) for each in record),
    }


def play_all(scenarios):
    driver_library, folder = sys.argv[1:]
    os.chdir(folder)
    results = {name: play(function, driver_library) for name, function in scenarios.items()}
    Path(f"rank{RANK}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    play_all(SCENARIOS)
