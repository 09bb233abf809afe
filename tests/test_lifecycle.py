"""The timer beside Lightning's other tools, over several runs, and in copies."""

import copy
import gc
import io
import json
import pickle
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LearningRateFinder, StochasticWeightAveraging
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.tuner import Tuner

from jobs import QUIET, Loader, Model, Steps, fit, hooks, make_trainer, ms
from lightning_cudatime import CudaIterationTimer
from lightning_cudatime.measure import regions


def wrapped_methods(trainer):
    loop = trainer.fit_loop.epoch_loop
    owners = [trainer, trainer.profiler, trainer.strategy, trainer.precision_plugin, trainer.logger]
    owners += [trainer.lightning_module, trainer._logger_connector, loop, loop.val_loop]
    owners += [trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
    return [
        name
        for owner in owners
        for name, value in vars(owner).items()
        if getattr(value, "__module__", "").startswith("lightning_cudatime")
    ]


def test_fit_again_after_an_exception(either_clock):
    class FailsOnce(Model):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2 and self.step_ms == 99:
                raise ZeroDivisionError
            return super().training_step(batch, batch_idx)

    timer = CudaIterationTimer()
    failed = make_trainer(timer)
    with pytest.raises(ZeroDivisionError):
        failed.fit(FailsOnce(99), Loader(4))
    assert wrapped_methods(failed) == []

    logger = fit(FailsOnce(10), Loader(4), callbacks=[timer], log_every_n_steps=4)
    assert logger.last["train/iterations"] == 4
    assert logger.last["train/iter_time_epoch"] == logger.last["train/iter_time_step"] == ms(10)


def test_fit_validate_test_predict(either_clock):
    trainer = make_trainer()
    trainer.fit(Model(10, 1), Loader(2), Loader(3))
    trainer.validate(Model(eval_ms=2), Loader(4))
    trainer.test(Model(eval_ms=3), Loader(5))
    trainer.predict(Model(eval_ms=4), Loader(6))
    logger = trainer.logger
    assert logger.values("train/iter_time_sum") == [ms(20)]
    assert logger.values("validation/iter_time_sum") == [ms(3), ms(8)]
    assert logger.series("validation/iter_time_step") == [(2, ms(1)), (6, ms(2))]
    assert logger.values("test/iter_time_sum") == [ms(15)]
    assert logger.values("predict/iter_time_sum") == [ms(24)]
    assert wrapped_methods(trainer) == []


def test_one_timer_serves_a_trainer_inside_another(cpu):
    timer = CudaIterationTimer()
    inner = make_trainer(timer)
    tests = hooks(on_train_epoch_end=lambda _: inner.test(Model(), Loader(2), verbose=False))
    logger = fit(Model(10), Loader(3), callbacks=[tests, timer], max_epochs=2)
    assert logger.values("train/iter_time_sum") == [ms(30)] * 2
    assert inner.logger.values("test/iterations") == [2, 2]


def test_users_own_profiler_actions_work_as_before(cpu):
    results = []

    def profiles(trainer):
        with trainer.profiler.profile("block") as name:
            results.append(name)
        results.append(trainer.profiler.profile("function")(abs)(-3))

    fit(Model(), Loader(1), callbacks=[CudaIterationTimer(), hooks(on_train_start=profiles)])
    assert results == ["block", 3]


def through_pickle(thing):
    return pickle.loads(pickle.dumps(thing))


class Copies(pl.Callback):
    def __init__(self, duplicate):
        self.duplicate = duplicate

    def on_train_batch_end(self, trainer, module, *_):
        torch.save(module, io.BytesIO())
        self.duplicate(trainer.callbacks[0])
        self.duplicate(module)
        # A copy's profiler must not put marks into the original's run.
        self.duplicate(trainer).profiler.start("[_TrainingEpochLoop].train_dataloader_next")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_copies_before_in_and_after_fit(either_clock, duplicate):
    timer = CudaIterationTimer(reduce_fx="max")
    trainer = duplicate(make_trainer(timer, Copies(duplicate)))
    trainer.fit(Model(10), range(3))
    assert trainer.logger.last["train/iterations"] == 3
    assert trainer.logger.last["train/iter_time_max"] == ms(10)

    used_timer = duplicate(trainer).callbacks[0]
    assert fit(Model(4), Loader(2), callbacks=[used_timer]).last["train/iter_time_max"] == ms(4)


def test_two_timers(either_clock):
    trainer = make_trainer(CudaIterationTimer(reduce_fx="sum"), CudaIterationTimer(reduce_fx="max"))
    trainer.fit(Model([10, 30]), Loader(2))
    logged = trainer.logger.last
    assert (logged["train/iter_time_sum"], logged["train/iter_time_max"]) == (ms(40), ms(30))
    assert logged["train/iterations"] == 2
    assert wrapped_methods(trainer) == []


def test_patches_are_what_the_check_for_leftovers_looks_for(cpu):
    seen = []
    watch = hooks(on_train_start=lambda trainer: seen.extend(wrapped_methods(trainer)))
    fit(Model(), Loader(1), callbacks=[CudaIterationTimer(), watch])
    assert {"start", "stop", "run", "log_metrics", "setup_data"} <= set(seen)


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_keeps_the_run_alive(cpu, fails):
    collectors = list(gc.callbacks)
    trainer = make_trainer(CudaIterationTimer(), hooks(on_train_end=lambda _: 1 / (not fails)))
    with suppress(ZeroDivisionError):
        trainer.fit(Model(), Loader(2), [Loader(1), Loader(1)])
    assert (gc.callbacks, regions._running) == (collectors, [])


@pytest.mark.parametrize("fails", [False, True])
def test_kept_timer_lets_the_model_go(either_clock, fails):
    timer, model = CudaIterationTimer(dirpath="run"), Model([10] * (2 - fails))
    with suppress(IndexError):
        make_trainer(timer).fit(model, Loader(2), Loader(1))
    left = weakref.ref(model)
    del model
    gc.collect()
    assert (left(), timer.summary().status) == (None, "interrupted" if fails else "finished")


def test_timer_gives_the_summary_of_the_copy_that_a_framework_trains_with(cpu):
    timer = CudaIterationTimer()
    fit(Model(), Loader(3), callbacks=[copy.deepcopy(timer)])
    assert timer.summary().stages["train"].iterations == 3


def test_timer_whose_pickle_has_run_says_where_the_run_is(cpu):
    timer = CudaIterationTimer(dirpath="runs/a")
    fit(Model(), Loader(3), callbacks=[through_pickle(timer)])
    with pytest.raises(RuntimeError, match=r"pass 'runs/a' to lightning_cudatime\.load"):
        timer.summary()


def test_stochastic_weight_averaging(cpu):
    callbacks = [CudaIterationTimer(), StochasticWeightAveraging(0.01, swa_epoch_start=1)]
    logger = fit(Model(10), Loader(2), callbacks=callbacks, max_epochs=3)
    assert logger.values("train/iter_time_sum") == [ms(20)] * 3


class Tunable(Model):
    lr = 0.01
    batch_size = 2

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(16, 4), self.batch_size)

    val_dataloader = train_dataloader


def test_tuner(either_clock):
    trainer, model = make_trainer(), Tunable(99)
    Tuner(trainer).scale_batch_size(model, max_trials=1, steps_per_trial=1)
    Tuner(trainer).lr_find(model, num_training=20, update_attr=False)
    model.step_ms = 10
    trainer.fit(model)
    assert trainer.logger.values("train/iter_time_epoch") == [ms(10)]
    assert wrapped_methods(trainer) == []


def test_tuning_inside_fit_is_not_timed(cpu):
    finder = LearningRateFinder(num_training_steps=5, update_attr=False)
    epochs = []  # Of each batch that callbacks get. Releases differ in how many follow the trials.
    notes = hooks(on_train_batch_end=lambda trainer: epochs.append(trainer.current_epoch))
    logger = fit(Tunable(), callbacks=[CudaIterationTimer(), finder, notes], max_epochs=2)
    assert logger.values("train/iterations") == [epochs.count(0), 8]


def test_lightning_cli(cpu, monkeypatch):
    Path("config.yaml").write_text(
        """
        trainer:
          callbacks:
            - class_path: lightning_cudatime.CudaIterationTimer
              init_args:
                on_step: false
                reduce_fx: [max, mean]
                dirpath: run
                length_fn: torch.numel
        """
    )
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "config.yaml"])
    defaults = {"accelerator": "cpu", "max_epochs": 1, **QUIET}
    cli = LightningCLI(Tunable, trainer_defaults=defaults, seed_everything_default=0)
    assert cli.trainer.callback_metrics["train/iter_time_max"].item() == ms(10)
    train = json.loads(Path("run/summary.json").read_text())["stages"]["train"]
    assert train["throughput"]["tokens_per_second"] == pytest.approx(800)


@pytest.mark.parametrize(
    ("profiler", "reported"), [("simple", "run_training_batch"), ("pytorch", "Self CPU time total")]
)
def test_beside_a_profiler(either_clock, profiler, reported):
    trainer = make_trainer(profiler=profiler)
    trainer.profiler.dirpath, trainer.profiler.filename = ".", "report"
    trainer.fit(Model(10), Loader(6))
    assert trainer.logger.last["train/iter_time_sum"] == ms(60)
    assert reported in Path("fit-report.txt").read_text()


@pytest.mark.parametrize("order", [1, -1], ids=["after the timer", "before the timer"])
def test_another_tool_on_the_default_profiler_misses_no_action(cpu, order):
    def actions(callback):
        heard = []

        def listen(trainer):
            start = trainer.profiler.start
            trainer.profiler.start = lambda action: (heard.append(action), start(action))

        fit(Model(), Loader(2), callbacks=[callback, hooks(setup=listen)][::order])
        return [action for action in heard if not action.startswith("[Callback]")]

    heard = actions(CudaIterationTimer())
    assert "[LightningModule]Model.optimizer_step" in heard
    assert heard == actions(pl.Callback())


def test_unified_lightning_package(cpu):
    class Unified(Steps, lightning.pytorch.LightningModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return self.work(3)

    trainer = lightning.pytorch.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, callbacks=[CudaIterationTimer()], **QUIET
    )
    trainer.fit(Unified(10), Loader(2))
    assert trainer.callback_metrics["train/iter_time"].item() == ms(13)
    assert trainer.callback_metrics["train/augment_time"].item() == ms(3)


@pytest.mark.parametrize(
    ("installed", "missing"),
    [("pytorch_lightning", "lightning"), ("lightning.pytorch", "pytorch_lightning")],
)
def test_with_one_package_only(installed, missing):
    script = f"""
import sys; sys.modules["{missing}"] = None
import {installed} as pl
from {installed}.demos.boring_classes import BoringModel
from lightning_cudatime import CudaIterationTimer
trainer = pl.Trainer(accelerator="cpu", max_steps=3, logger=False, callbacks=[CudaIterationTimer()])
trainer.fit(BoringModel())
assert trainer.callback_metrics["train/iterations"] == 3
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
