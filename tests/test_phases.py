"""Each planted delay lands in its phase."""

from dataclasses import dataclass

import pytest
import pytorch_lightning as pl
import torch

from jobs import Loader, Model, Stream, fit, hooks, make_trainer, ms
from lightning_cudatime import CudaIterationTimer
from simulator.virtual_time import gpu, host, sync

either_order = pytest.mark.parametrize("order", [1, -1], ids=["timer first", "timer last"])


@either_order
def test_loader_and_callback_are_told_apart(either_clock, order):
    slow = hooks(on_train_batch_start=lambda _: host(10), on_train_batch_end=lambda _: host(20))
    callbacks = [CudaIterationTimer(), slow][::order]
    logged = fit(Model(7, waits=True), Loader(4, fetch_ms=50), callbacks=callbacks).last
    assert logged["train/data_time_epoch"] == ms(50)
    assert logged["train/other_time_epoch"] == ms(30)
    assert logged["train/compute_time_epoch"] == ms(7)
    assert logged["train/iter_time_epoch"] == ms(87)


@either_order
@pytest.mark.parametrize("stage", ["train", "validation", "test", "predict"])
def test_last_batch_hook_counts_and_epoch_hooks_do_not(either_clock, order, stage):
    delays = iter([0, 0, 300])
    slow = hooks(
        **{
            f"on_{stage}_epoch_start": lambda _: host(1000),
            f"on_{stage}_batch_end": lambda _: host(next(delays)),
            f"on_{stage}_epoch_end": lambda _: host(1000),
        }
    )
    trainer = make_trainer(*[CudaIterationTimer(), slow][::order])
    method = {"train": "fit", "validation": "validate"}.get(stage, stage)
    getattr(trainer, method)(Model(5, 5, waits=True), Loader(3, fetch_ms=2))
    assert trainer.logger.last[f"{stage}/other_time_sum"] == ms(300)
    assert trainer.logger.last[f"{stage}/iter_time_sum"] == ms(321)


@pytest.mark.parametrize("fetch_ms", [0, 30])
def test_loader_behind_queued_work_costs_nothing(cuda, fetch_ms):
    logger = fit(Model(100), Loader(10, fetch_ms), log_every_n_steps=1)
    assert logger.last["train/compute_time_epoch"] == ms(100)
    assert logger.values("train/data_time_step") == [ms(fetch_ms)] + [ms(0)] * 9


def test_loader_slower_than_the_gpu_costs_the_difference(cuda):
    logger = fit(Model(20), Loader(5, fetch_ms=50), log_every_n_steps=1)
    assert logger.values("train/data_time_step")[1:] == [ms(30)] * 4
    assert logger.values("train/iter_time_step")[1:] == [ms(50)] * 4


@pytest.mark.parametrize("pinned", [True, False])
def test_transfer_never_holds_the_previous_step(cuda, pinned):
    class Copies(Model):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            gpu(3)
            if not pinned:
                sync()
            return batch

    logged = fit(Copies(100), Loader(5)).last
    assert logged["train/transfer_time_epoch"] == ms(3)
    assert logged["train/compute_time_epoch"] == ms(100)


class TransferHooks:
    def _run(self, hook, planted_ms, batch):
        self.calls.append((type(self).__name__, hook))
        gpu(planted_ms)
        return batch

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return self._run("before", 1, batch)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return self._run("transfer", 2, batch)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self._run("after", 4, batch)


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return Loader(3)

    val_dataloader = train_dataloader


class HookedData(TransferHooks, Data):
    pass


class HookedModel(TransferHooks, Model):
    pass


@pytest.mark.parametrize(
    ("model_type", "data_type"),
    [(HookedModel, Data), (Model, HookedData), (HookedModel, HookedData)],
)
def test_three_transfer_hooks(either_clock, model_type, data_type):
    def run(callback):
        model, data = model_type(), data_type()
        model.calls = data.calls = []
        return fit(model, data, callbacks=[callback], num_sanity_val_steps=0).last, model.calls

    logged, calls = run(CudaIterationTimer())
    assert len(calls) == 18
    assert calls == run(pl.Callback())[1]
    for stage in ("train", "validation"):
        assert logged[f"{stage}/data_time_epoch"] == ms(1)
        assert logged[f"{stage}/transfer_time_epoch"] == ms(2)
        assert logged[f"{stage}/augment_time_epoch"] == ms(4)


def test_augment_is_left_out_unless_overridden(cpu):
    logged = fit(Model(), Loader(2), log_every_n_steps=1).last
    assert "train/transfer_time_epoch" in logged
    assert not [key for key in logged if "augment" in key]


@dataclass
class Sample:
    pixels: torch.Tensor


@pytest.mark.parametrize(
    "batch",
    [(torch.ones(2), torch.ones(3)), {"x": torch.ones(2)}, Sample(torch.ones(2)), "text", None],
    ids=lambda batch: type(batch).__name__,
)
def test_any_batch_type(cpu, recwarn, batch):
    logged = fit(Model(), Loader([batch] * 3, 2), Loader([batch] * 3, 2)).last
    for stage in ("train", "validation"):
        assert logged[f"{stage}/iterations"] == 3
        assert logged[f"{stage}/data_time_epoch"] == ms(2)
    assert not [warning for warning in recwarn if "batch_size" in str(warning.message)]


@pytest.mark.parametrize(("loader_type", "fetches"), [(Loader, [3, 3]), (Stream, [2, 3])])
def test_loader_start_counts_where_it_falls_inside_the_loop(either_clock, loader_type, fetches):
    # In the first epoch Lightning starts the loader, and any prefetch, ahead of the loop.
    logger = fit(Model(waits=True), loader_type(3, fetch_ms=10, start_ms=500), max_epochs=2)
    assert logger.values("train/iterations") == [3, 3]
    assert logger.values("train/data_time_sum") == [ms(10 * fetches[0]), ms(500 + 10 * fetches[1])]


@pytest.mark.parametrize("accumulate", [1, 3])
def test_validation_in_mid_epoch_leaves_training_figures_alone(either_clock, accumulate):
    class SlowToPrepare(Model):
        def on_validation_model_zero_grad(self):
            host(70)

    validation = [Loader(2, fetch_ms=1, start_ms=200), Loader(3, fetch_ms=2)]
    logger = fit(
        SlowToPrepare(10, eval_ms=200, waits=True),
        Loader(10, fetch_ms=4),
        validation,
        val_check_interval=5,
        log_every_n_steps=2,
        accumulate_grad_batches=accumulate,
    )
    assert logger.last["train/iterations"] == 10
    assert logger.last["train/iter_time_sum"] == ms(140)
    assert logger.values("validation/iterations/dataloader_idx_0") == [2, 2]
    assert logger.values("validation/iterations/dataloader_idx_1") == [3, 3]
    assert logger.values("validation/iter_time_epoch/dataloader_idx_0") == [ms(201)] * 2
    assert logger.values("validation/iter_time_epoch/dataloader_idx_1") == [ms(202)] * 2
    assert logger.steps("validation/iter_time_step/dataloader_idx_0") == [1, 3]
    assert logger.steps("validation/iter_time_step/dataloader_idx_1") == [1, 2, 3, 5]
    for key in logger.last:
        assert logger.steps(key) == sorted(logger.steps(key)), key
