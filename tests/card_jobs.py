"""Jobs on the simulated card, under a real Trainer or LoopTimer. Times are in milliseconds.

They use only the package's public names. The syncs are Lightning's own calls of `.item()`.
"""

import random
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.plugins import MixedPrecision
from torch.nn.parallel import DistributedDataParallel

from jobs import Loader, Model, hooks, make_trainer, readable, slow_backward
from lightning_cudatime import CudaIterationTimer, LoopTimer
from simulator import tensors
from simulator.ranks import Nccl, on_ranks
from simulator.virtual_time import CudaWorld


class Kernels(NamedTuple):
    count: int
    gpu: float
    launch: float


@dataclass(frozen=True)
class Job:
    """By default, 54 ms on the GPU, which the host launches in 14."""

    forward: tuple[Kernels, ...] = (Kernels(200, 17, 4),)
    backward: tuple[Kernels, ...] = (Kernels(400, 34, 8),)
    update: tuple[Kernels, ...] = (Kernels(20, 3, 0.5),)
    in_callback: tuple[Kernels, ...] = ()
    fetch: float = 0
    batch_bytes: int = 32
    pinned: bool = True
    callback: float = 0
    in_forward: float = 0
    callback_syncs: bool = False
    prog_bar: bool = False
    bar: float | None = None  # The host's time in a refresh
    refresh_rate: int = 1
    scaler: bool = False
    optimizer: tuple = (("foreach", None),)
    reads_loss: bool = False
    steps: int = 150
    jitter: float = 0  # Of the launches. The kernels vary less.
    ranks: int = 1
    slow_rank: int | None = None  # If set, it alone has the delays and the `throttle`.
    throttle: tuple[int, int] | None = None
    exchange: float = 0.4
    buckets: float = 0  # NCCL's time beside backward, after each of its groups of kernels
    copying_back: tuple[Kernels, ...] = ()
    sync_dist: bool = False
    is_plain_loop: bool = False

    def run(self, library, prepare=lambda world: None):
        """Rank 0's summary."""
        play = partial(_play, self, library, prepare)
        return on_ranks(self.ranks, play)[0] if self.ranks > 1 else play()


def _play(job, library, prepare):
    with pytest.MonkeyPatch.context() as patch:
        world = CudaWorld(library).install(patch)
        tensors.sync_on_item(world, patch)
        rank = _Rank(job, world, Nccl(world).install(patch) if job.ranks > 1 else None)
        prepare(world)
        return readable(rank.in_plain_loop() if job.is_plain_loop else rank.under_trainer())


class _Rank:
    def __init__(self, job, world, nccl):
        self.job, self.world, self.nccl = job, world, nccl
        self.chance = random.Random(dist.get_rank() if nccl else 0)
        self.is_slow = job.slow_rank is None or job.slow_rank == dist.get_rank()
        if job.throttle and self.is_slow:
            world.nvml.throttle(*job.throttle)
        batch = tensors.batch_of(job.batch_bytes, pinned=job.pinned)
        self.loader = Loader([batch] * job.steps, job.fetch * self.is_slow)
        self.loader.pin_memory = job.pinned

    def launch(self, kernels):
        for each in kernels:
            self.world.kernels(each.count, each.gpu * self.vary(0.3), each.launch * self.vary(1))

    def vary(self, part):
        return 1 + part * self.job.jitter * self.chance.uniform(-1, 1)

    def copy(self):
        self.world.copy(self.job.batch_bytes, pinned=self.job.pinned)

    def loss(self, layer):
        self.world.host(self.job.in_forward * self.is_slow)
        self.launch(self.job.forward)
        loss = layer(torch.ones(2, 4)).sum() * 1e-6
        if self.job.reads_loss:
            loss.item()
        return slow_backward(loss, self.backward)

    def backward(self):
        for kernels in self.job.backward:
            self.launch([kernels])
            if self.job.buckets:
                self.nccl.start_all_reduce(self.job.buckets)

    def end_batch(self):
        if self.job.callback_syncs:
            self.world.sync_stream()
        self.world.host(self.job.callback * self.is_slow)
        self.launch(self.job.in_callback)

    def in_plain_loop(self):
        model = torch.nn.Linear(4, 1)
        if self.nccl:
            self.nccl.carry_gradients(model := DistributedDataParallel(model), self.job.exchange)
        with LoopTimer(model, print_summary=False) as timer:
            for _ in timer.wrap(self.loader):
                with timer.phase("transfer"):
                    self.copy()
                with timer.phase("forward"):
                    loss = self.loss(model)
                with timer.phase("backward"):
                    loss.backward()
                    self.launch(self.job.copying_back)
                with timer.phase("optimizer"):
                    self.launch(self.job.update)
                self.end_batch()
        return timer.summary()

    def under_trainer(self):
        job, rank = self.job, self

        class Optimizer(torch.optim.Optimizer):
            def step(self, closure=None):
                closure and closure()
                rank.launch(job.update)

        class Planted(Model):
            def transfer_batch_to_device(self, batch, *_):
                rank.copy()
                return batch

            def training_step(self, batch):
                loss = rank.loss(self.layer)
                self.log("loss", loss, prog_bar=job.prog_bar, sync_dist=job.sync_dist)
                return loss

            def configure_optimizers(self):
                return Optimizer(self.parameters(), dict(job.optimizer))

            def on_fit_start(self):
                if rank.nccl:
                    rank.nccl.carry_gradients(self.trainer.model, job.exchange)

        class Bar(TQDMProgressBar):
            def get_metrics(self, *arguments):
                metrics = super().get_metrics(*arguments)
                rank.world.host(job.bar)
                return metrics

        timer = CudaIterationTimer(print_summary=False)
        callbacks = [timer, hooks("Ema", on_train_batch_end=lambda _: self.end_batch())]
        arguments = {"strategy": "ddp", "devices": job.ranks} if self.nccl else {}
        if job.bar is not None:
            callbacks.append(Bar(job.refresh_rate))
            arguments["enable_progress_bar"] = True
        if job.scaler:
            arguments["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        make_trainer(*callbacks, **arguments).fit(Planted(), self.loader)
        return timer.summary()
