"""Lightning's hooks do not come in pairs. Every order that it produces gives the right figures."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from jobs import Loader, Model, Stream, WholeStep, fit, hooks, make_trainer, ms
from lightning_cudatime import CudaIterationTimer
from simulator.virtual_time import gpu

pytestmark = pytest.mark.usefixtures("either_clock")


def test_normal_step():
    assert fit(WholeStep(), Loader(3)).last["train/compute_time_epoch"] == ms(35)


def test_accumulating_gradients():
    trainer = make_trainer(accumulate_grad_batches=4)
    trainer.fit(WholeStep(), Loader(10))
    assert trainer.global_step == 3
    assert trainer.logger.last["train/iterations"] == 10
    assert trainer.logger.last["train/compute_time_sum"] == ms(10 * 30 + 3 * 5)


def test_step_returns_none():
    class Skips(WholeStep):
        def training_step(self, batch, batch_idx):
            gpu(10)

    assert fit(Skips(), Loader(3)).last["train/compute_time_epoch"] == ms(15)


def test_two_manual_optimizers():
    class Manual(WholeStep):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD([parameter], lr=0.01) for parameter in self.parameters()]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.manual_backward(self.work(10))
                optimizer.step()
            self.log("loss", 1.0)

    logger = fit(Manual(), Loader(4), log_every_n_steps=2)
    assert logger.last["train/iterations"] == 4
    assert logger.last["train/compute_time_epoch"] == ms(70)
    assert logger.steps("train/iter_time_step") == logger.steps("loss") == [1, 3]


def test_closure_that_runs_many_times():
    class Lbfgs(WholeStep):
        closures = 0

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=4)

        def on_after_backward(self):
            self.closures += 1

    model = Lbfgs()
    logged = fit(model, Loader(2)).last
    assert model.closures > 2
    assert logged["train/iterations"] == 2
    assert logged["train/compute_time_sum"] == ms(35 * model.closures)


def test_batch_start_ends_the_epoch():
    class Stops(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    callbacks = [CudaIterationTimer(reduce_fx=("sum", "min"))]
    logger = fit(Stops(10, waits=True), Loader(5, fetch_ms=1), max_epochs=2, callbacks=callbacks)
    assert logger.values("train/iterations") == [3, 3]
    assert logger.values("train/iter_time_sum") == [ms(23)] * 2
    assert logger.values("train/compute_time_min") == [0, 0]


def test_loader_yields_none():
    logged = fit(Model(12, waits=True), Loader([None, "batch", None, None], fetch_ms=1)).last
    assert logged["train/iterations"] == 4
    assert logged["train/compute_time_epoch"] == ms(3)
    assert logged["train/data_time_epoch"] == ms(1)


class FetchesItself(Model):
    def training_step(self, dataloader_iter):
        next(dataloader_iter)
        return self.work(10)

    validation_step = training_step


class OutlivesItsLoader(FetchesItself):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.automatic_optimization = False

    def training_step(self, dataloader_iter):
        with suppress(StopIteration):
            super().training_step(dataloader_iter)


@pytest.mark.parametrize("model_type", [FetchesItself, OutlivesItsLoader])
@pytest.mark.parametrize("loader_type", [Loader, Stream])
def test_step_takes_the_iterator(model_type, loader_type):
    logged = fit(model_type(waits=True), loader_type(3, 4), loader_type(2, 4), max_epochs=2).last
    assert logged["train/iterations"] == 3
    assert logged["train/data_time_epoch"] == ms(4)
    assert logged["train/compute_time_epoch"] == ms(10)
    assert logged["train/iter_time_epoch"] == ms(14)
    assert not [key for key in logged if "transfer" in key]


@pytest.mark.parametrize("loader_type", [Loader, Stream])
def test_evaluation_step_takes_the_iterator(loader_type):
    trainer = make_trainer()
    trainer.validate(FetchesItself(waits=True), [loader_type(2, 4), loader_type(3, 6)])
    assert trainer.logger.last["validation/iter_time_sum/dataloader_idx_0"] == ms(28)
    assert trainer.logger.last["validation/iter_time_sum/dataloader_idx_1"] == ms(48)


def test_fetch_on_another_thread_is_not_the_loops_time():
    class Prefetches(Model):
        def training_step(self, dataloader_iter):
            with ThreadPoolExecutor() as pool:  # The fetch's 10 ms pass while the step is at work.
                pool.submit(next, dataloader_iter).result()
            return self.work(0)

    logged = fit(Prefetches(), Loader(3, fetch_ms=10)).last
    assert (logged["train/data_time_epoch"], logged["train/compute_time_epoch"]) == (0, ms(10))


def test_sanity_check_leaves_no_trace():
    logger = fit(Model(), Loader(2), Loader(3), num_sanity_val_steps=2, log_every_n_steps=1)
    assert logger.values("validation/iterations") == [3]
    assert logger.steps("validation/iter_time_step") == [0, 1, 2]
    assert logger.values("train/iter_time_sum") == [ms(20)]


@pytest.mark.parametrize("saved_after", [2, 5])
def test_resume(tmp_path, saved_after):
    timer = CudaIterationTimer()
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    make_trainer(timer, saver, enable_checkpointing=True).fit(Model(99), Loader(5))

    batches = Counter()  # By epoch. Older releases run the saved batch again.
    counts = hooks(on_train_batch_end=lambda trainer: batches.update([trainer.current_epoch]))
    trainer = make_trainer(timer, counts, max_epochs=2)
    trainer.fit(Model(10), Loader(5), ckpt_path=tmp_path / f"step={saved_after}.ckpt")
    iterations = list(batches.values())
    assert sum(iterations) - (10 - saved_after) in (0, 1)
    assert trainer.logger.values("train/iterations") == iterations
    assert trainer.logger.values("train/iter_time_epoch") == [ms(10)] * len(iterations)
