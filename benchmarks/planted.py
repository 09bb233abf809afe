"""A training job into which any cause of slowness can be planted. Delays are in milliseconds."""

import gc
import json
import logging
import time
import warnings
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import TorchCheckpointIO
from torch import Tensor, nn
from torch.distributed import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, Dataset

from lightning_cudatime import CudaIterationTimer


@dataclass(frozen=True)
class Delay:
    place: str  # One that `Job.delay_at` is asked for
    ms: float
    rank: int | None = None
    in_turn: bool = False  # One rank in each step
    first_step: int = 0
    last_step: int | None = None
    every: int = 1


@dataclass(frozen=True)
class Job:
    delays: tuple[Delay, ...] = ()
    ranks: int = 1
    steps: int = 80
    epochs: int = 1
    # The device's planted work in forward and backward. It needs no core, so ranks do not compete.
    step_ms: float = 30
    width: int = 16  # Of the real network
    depth: int = 1
    batch_size: int = 16
    varies_batch_size: bool = False
    batch_norm: bool = False
    workers: int = 0
    persistent_workers: bool = False
    validation_steps: int = 0
    checkpoint_every: int = 0
    collects_every: int = 0
    logs_synced: bool = False
    has_max_time: bool = False
    on_gpu: bool = False
    reads_loss_in: str | None = None
    cargo_bytes: int = 0  # Sent to the device with each batch
    pinned: bool = True
    prog_bar: bool = False
    precision: str = "32-true"
    is_graphed: bool = False
    # Small tensors for the optimizer, or for an EMA in a callback, to update
    spare_in: str | None = None
    spare_tensors: int = 0
    foreach: bool = True

    def as_toy(self) -> "Job":
        """The same code in a few small steps on the CPU."""
        limits = {"steps": 10, "step_ms": 3, "width": 64, "depth": 2, "batch_size": 64}
        limits |= {"cargo_bytes": 10**6, "spare_tensors": 8}
        toy = {name: min(getattr(self, name), most) for name, most in limits.items()}
        return replace(self, on_gpu=False, **toy)

    def delay_at(self, place: str, step: int = 0) -> None:
        rank = torch.distributed.get_rank() if self.ranks > 1 else 0
        for delay in self.delays:
            is_due = delay.first_step <= step and (step + 1) % delay.every == 0
            is_over = delay.last_step is not None and step > delay.last_step
            slow_rank = step % self.ranks if delay.in_turn else delay.rank
            if delay.place == place and is_due and not is_over and slow_rank in (None, rank):
                time.sleep(delay.ms / 1000)

    def keep_device_busy(self, ms: float) -> None:
        if self.on_gpu:
            spin(ms)
        elif ms:
            time.sleep(ms / 1000)


def spin(ms: float) -> None:
    """Queues one kernel that runs for `ms` on the current stream."""
    torch.cuda._sleep(int(ms * _gpu_cycles_per_ms()))


@cache
def _gpu_cycles_per_ms(cycles: int = 200_000_000) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(cycles)  # Brings the card's clock up to speed.
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return cycles / start.elapsed_time(end)


class Batches(Dataset):
    def __init__(self, job: Job, count: int) -> None:
        self.job, self.count = job, count
        self.features = torch.randn(job.batch_size, job.width)
        self.cargo = torch.zeros(job.cargo_bytes, dtype=torch.uint8)
        if job.on_gpu and job.pinned:
            self.features = self.features.pin_memory()
            self.cargo = self.cargo.pin_memory() if job.cargo_bytes else self.cargo

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, step: int) -> dict[str, Tensor]:
        self.job.delay_at("loader", step)
        size = self.job.batch_size // (1 + step % 2 * self.job.varies_batch_size)
        batch = {"features": self.features[:size]}
        return batch | {"cargo": self.cargo} if self.job.cargo_bytes else batch

    def start_worker(self, _: int) -> None:
        self.job.delay_at("worker start")

    def loader(self) -> DataLoader:
        return DataLoader(
            self,
            batch_size=None,
            num_workers=self.job.workers,
            persistent_workers=self.job.persistent_workers,
            worker_init_fn=self.start_worker,
        )


class SlowSGD(torch.optim.SGD):
    def __init__(self, module: "Model") -> None:
        super().__init__(module.parameters(), lr=1e-4)
        self.module = module

    def step(self, closure: Any = None) -> Any:
        loss = super().step(closure)
        self.module.delay_at("optimizer")
        return loss


class SpareAdam(torch.optim.Adam):
    """Updates the spare tensors too, from gradients that no backward has to make."""

    def __init__(self, module: "Model") -> None:
        super().__init__([*module.parameters(), *module.spare], foreach=module.job.foreach)
        self.module = module
        for tensor in module.spare:
            tensor.grad = torch.ones_like(tensor)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)


class Model(pl.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.step = -1
        norm = nn.BatchNorm1d if job.batch_norm else nn.Identity
        layers = [(nn.Linear(job.width, job.width), norm(job.width)) for _ in range(job.depth)]
        self.network = nn.Sequential(*(part for layer in layers for part in (*layer, nn.ReLU())))

    def delay_at(self, place: str) -> None:
        self.job.delay_at(place, self.step)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        self.step += self.training
        self.delay_at("transfer")
        return super().transfer_batch_to_device(batch, device, index)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        self.delay_at("forward")
        self.job.keep_device_busy(self.job.step_ms / 3)
        loss = self.network(batch["features"]).square().mean()
        loss.register_hook(self._work_in_backward)
        if self.job.reads_loss_in == "step":
            loss.item()
        if self.job.logs_synced:
            self.log("loss", loss, sync_dist=True)
        if self.job.prog_bar:
            self.log("loss", loss, prog_bar=True)
        return loss

    def _work_in_backward(self, _: Tensor) -> None:
        self.delay_at("backward")
        self.job.keep_device_busy(self.job.step_ms * 2 / 3)

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.job.keep_device_busy(self.job.step_ms / 3)

    def on_fit_start(self) -> None:
        def slow_all_reduce(group: Any, bucket: GradBucket) -> torch.futures.Future[Tensor]:
            self.delay_at("all-reduce")
            return allreduce_hook(group, bucket)

        if any(delay.place == "all-reduce" for delay in self.job.delays):
            self.trainer.model.register_comm_hook(None, slow_all_reduce)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        job = self.job
        self.spare = [torch.ones(64, device=self.device) for _ in range(job.spare_tensors)]
        if job.is_graphed and job.on_gpu:
            sample = torch.ones(job.batch_size, job.width, device=self.device)
            self.network = torch.cuda.make_graphed_callables(self.network, (sample,))
        return SpareAdam(self) if job.spare_in == "optimizer" else SlowSGD(self)


class Housekeeping(pl.Callback):
    def on_train_batch_end(self, trainer: pl.Trainer, model: Model, outputs: Any, *_: Any) -> None:
        model.delay_at("callback")
        if model.job.reads_loss_in == "callback":
            outputs["loss"].item()
        if model.job.spare_in == "callback" and model.job.foreach:
            torch._foreach_mul_(model.spare, 0.999)
        elif model.job.spare_in == "callback":
            for tensor in model.spare:
                tensor.mul_(0.999)
        if model.job.collects_every and (model.step + 1) % model.job.collects_every == 0:
            gc.collect()


class SlowLogger(CSVLogger):
    def __init__(self, folder: Path, job: Job) -> None:
        super().__init__(folder)
        self.job = job

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if self.job.ranks == 1 or torch.distributed.get_rank() == 0:
            self.job.delay_at("logger")


class SlowDisk(TorchCheckpointIO):
    def __init__(self, job: Job) -> None:
        self.job = job

    def save_checkpoint(self, *_: Any, **__: Any) -> None:
        self.job.delay_at("checkpoint")


class ReadsLastStep(pl.Callback):
    """Keeps summary.json as it was before the only epoch ended."""

    def __init__(self, file: Path) -> None:
        self.file, self.summary = file, None

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.is_last_batch and trainer.is_global_zero and self.file.exists():
            self.summary = json.loads(self.file.read_text())


def quieten() -> None:
    for package in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch"):
        logging.getLogger(package).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning|torch")


def warm_up(job: Job, folder: Path) -> None:
    """A process's first steps load kernels and libraries, which would be a finding."""
    run(replace(job, delays=(), steps=3, epochs=1), folder)


def run(job: Job, folder: Path) -> dict[str, Any]:
    """The summary at the end, and the one in the run folder during the last step."""
    timer = CudaIterationTimer(dirpath=folder, print_summary=False)
    reader = ReadsLastStep(folder / "summary.json")
    callbacks = [timer, Housekeeping(), reader]
    if job.checkpoint_every:
        callbacks.append(ModelCheckpoint(folder, every_n_train_steps=job.checkpoint_every))
    has_slow_logger = any(delay.place == "logger" for delay in job.delays)
    trainer = pl.Trainer(
        accelerator="cuda" if job.on_gpu else "cpu",
        devices=job.ranks,
        precision=job.precision,
        strategy="ddp" if job.ranks > 1 else "auto",
        use_distributed_sampler=False,
        max_epochs=job.epochs,
        max_time={"hours": 1} if job.has_max_time else None,
        limit_val_batches=job.validation_steps,
        num_sanity_val_steps=0,
        callbacks=callbacks,
        plugins=[SlowDisk(job)],
        logger=SlowLogger(folder, job) if has_slow_logger else CSVLogger(folder),
        log_every_n_steps=1 if has_slow_logger else 50,
        enable_checkpointing=bool(job.checkpoint_every),
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    loaders = (Batches(job, count).loader() for count in (job.steps, job.validation_steps or 1))
    trainer.fit(Model(job), *loaders)
    return {"final": timer.summary().to_dict(), "live": reader.summary}
