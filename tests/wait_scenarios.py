"""Run under torchrun by test_waits.py. Rank 1 is 45 ms late in one place.

Each rank has a virtual clock of its own. Here every collective of DDP and Lightning brings them to
the same time, so a rank waits exactly as long as it would on a real one.
"""

import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from jobs import Loader, MemoryLogger, Model, hooks, make_trainer, slow_backward
from lightning_cudatime import CudaIterationTimer, LoopTimer, _core
from lightning_cudatime.measure import clocks
from rank_scenarios import RANK, ddp_trainer, play_all
from simulator.virtual_time import HostWorld, gpu, host

LATE_MS = 45
PLACES = ("nowhere", "loader", "forward", "backward", "optimizer", "callback")
SCENARIOS = {}


class Network(Model):
    """Forward takes 10 ms, backward 20 between its two layers, and the optimizer 5."""

    def __init__(self, late=lambda place: None, norm=False):
        super().__init__()
        self.late = late
        self.first = torch.nn.Linear(4, 4)
        self.norm = torch.nn.BatchNorm1d(4) if norm else torch.nn.Identity()

    def forward(self, batch):
        self.late("forward")
        gpu(10)
        hidden = slow_backward(self.first(batch), lambda: (self.late("backward"), gpu(20))[1])
        return self.layer(self.norm(hidden)).sum()

    def training_step(self, batch, batch_idx):
        return self(batch)

    def on_before_optimizer_step(self, optimizer):
        self.late("optimizer")
        gpu(5)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.late("loader")
        return batch

    def on_train_batch_end(self, *_):
        self.late("callback")


def with_comm_hook(before):
    def hook(group, bucket):
        before()
        return allreduce_hook(group, bucket)

    return hooks(on_fit_start=lambda trainer: trainer.model.register_comm_hook(None, hook))


@contextmanager
def in_lockstep(world):
    """Gives a callback that the trainer must have."""

    def align_clocks():
        world.sync()
        latest = torch.tensor(world.now())
        dist.all_reduce(latest, dist.ReduceOp.MAX)
        host((latest.item() - world.now()) / 1e6)

    def aligned(collective):
        return lambda *args, **kwargs: (align_clocks(), collective(*args, **kwargs))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("broadcast", "broadcast_object_list", "barrier"):
            patch.setattr(dist, name, aligned(getattr(dist, name)))
        broadcast_buffers = aligned(DistributedDataParallel._default_broadcast_coalesced)
        patch.setattr(DistributedDataParallel, "_default_broadcast_coalesced", broadcast_buffers)
        yield with_comm_hook(align_clocks)


def one_rank_is_late(place, norm, on_host, world, **arguments):
    def late(here):
        if here == place and RANK == 1:
            gpu(LATE_MS)

    with pytest.MonkeyPatch.context() as patch:
        if on_host:
            patch.setattr(clocks, "open_timebase", lambda _: clocks.open_host_timebase())
            world = HostWorld().install(patch)
        with in_lockstep(world) as align:
            trainer = ddp_trainer(CudaIterationTimer(), align, **arguments)
            trainer.fit(Network(late, norm), Loader(12))
    return trainer


for _place in PLACES:
    for _norm in (False, True):
        for _on_host in (False, True):
            _name = f"{_place} {_norm} {_on_host}"
            SCENARIOS[_name] = partial(one_rank_is_late, _place, _norm, _on_host)


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


@scenario
def has_max_time(world):
    return one_rank_is_late("optimizer", False, False, world, max_time={"days": 1})


@scenario
def loader_after_lightnings_broadcast(world):
    trainer = ddp_trainer()
    with in_lockstep(world):
        trainer.fit(Network(), Loader(12, fetch_ms=20))
    return trainer


@scenario
def wait_hides_a_callback(world):
    """The peer's host is through its callback while its device still waits for gradients."""
    slow = hooks(on_train_batch_end=lambda _: host(60))

    def late(place):
        gpu(LATE_MS * (place == "backward" and RANK == 1))

    with in_lockstep(world):
        exchange = with_comm_hook(lambda: gpu(LATE_MS * (RANK == 0)))
        trainer = ddp_trainer(CudaIterationTimer(), slow, exchange)
        trainer.fit(Network(late), Loader(12))
    return trainer


def with_slow_gradients(model, batches=12, strategy=None, **arguments):
    """The exchange of gradients takes the device 7 ms, and the host does not wait for it."""
    callbacks = [CudaIterationTimer(), with_comm_hook(lambda: gpu(7))]
    trainer = make_trainer(*callbacks, strategy=strategy or "ddp", devices=2, **arguments)
    trainer.fit(model, Loader(batches))
    return trainer


@scenario
def accumulates(world):
    return with_slow_gradients(Network(), 60, accumulate_grad_batches=4)


@scenario
def static_graph(world):
    return with_slow_gradients(Network(), strategy=DDPStrategy(static_graph=True))


class Manual(Network):
    # Virtual time cannot pass inside a graph.
    forward = torch.compiler.disable(Network.forward)
    on_before_optimizer_step = torch.compiler.disable(Network.on_before_optimizer_step)

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self(batch))
        self.optimizers().step()


@scenario
def manual(world):
    return with_slow_gradients(Manual())


@scenario
def manual_and_compiled(world):
    return with_slow_gradients(torch.compile(Manual(), backend="eager"))


@scenario
def reentrant_checkpointing(world):
    class Checkpoints(Network):
        def training_step(self, batch, batch_idx):
            gpu(10)
            hidden = checkpoint(self.first, batch.clone().requires_grad_(), use_reentrant=True)
            return self.layer(slow_backward(hidden, lambda: gpu(20))).sum()

    return with_slow_gradients(Checkpoints())


@scenario
def compiled(world):
    model = Network()
    model.first = torch.compile(model.first, backend="aot_eager")
    return with_slow_gradients(model)


@scenario
def last_gradient_changes(world):
    class Unfreezes(Network):
        """Its first layer comes into use long after the timer has learnt that the other is last."""

        def training_step(self, batch, batch_idx):
            if batch_idx >= 20:
                return self(batch)
            return slow_backward(self.layer(batch), lambda: gpu(20)).sum()

    strategy = DDPStrategy(find_unused_parameters=True)
    return with_slow_gradients(Unfreezes(), 40, strategy, log_every_n_steps=1)


@scenario
def counts_hooks(world):
    class CountsHooks(Network):
        def count_hooks(self):
            return sum(len(each._post_accumulate_grad_hooks) for each in self.parameters())

        def on_after_backward(self):
            counts.append(self.count_hooks())

    counts, model = [], CountsHooks()
    trainer = with_slow_gradients(model, 260)
    trainer.logger.log_metrics({"hooks": counts, "hooks left": model.count_hooks()})
    return trainer


def waits_in_forward_for_a_loader(place):
    if place == ("loader" if RANK == 1 else "forward"):
        gpu(LATE_MS)


@scenario
def syncs_its_logs(world):
    class Syncs(Network):
        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0, sync_dist=True)
            return self(batch)

    trainer = ddp_trainer()
    trainer.fit(Syncs(waits_in_forward_for_a_loader), Loader(12))
    return trainer


@scenario
def unseen_waits(world):
    class Shards(DDPStrategy):
        """Like FSDP, it has no DDP wrapper, and ranks meet inside the module's own passes."""

        def configure_ddp(self):
            pass

    trainer = make_trainer(strategy=Shards(), devices=2)
    trainer.fit(Network(waits_in_forward_for_a_loader), Loader(12))
    return trainer


@scenario
def fully_sharded(world):
    class Sharded(Network):
        def configure_model(self):
            fully_shard(self.first, mesh=self.device_mesh["data_parallel"])

    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = make_trainer(strategy=strategy, devices=2)
    trainer.fit(Sharded(), Loader(4))
    return trainer


def plain_loop(place, world, marks_backward=True):
    def late(here):
        gpu(LATE_MS * (here == place and RANK == 1))

    with in_lockstep(world) as align:
        model = DistributedDataParallel(Network(late, norm=place == "optimizer"))
        align.on_fit_start(SimpleNamespace(model=model))
        with LoopTimer(model) as timer:
            batches = (late("loader") or batch for batch in Loader(24))
            for batch in timer.wrap(batches):
                with timer.phase("forward"):
                    loss = model(batch)
                with timer.phase("backward" if marks_backward else "forward"):
                    loss.backward()
                with timer.phase("optimizer"):
                    model.module.on_before_optimizer_step(None)
            values = {key: torch.tensor(it) for key, it in timer.finish_epoch().items()}
    return SimpleNamespace(callbacks=[timer], callback_metrics=values, logger=MemoryLogger())


SCENARIOS |= {f"plain {place}": partial(plain_loop, place) for place in PLACES[:-1]}
SCENARIOS["plain unmarked"] = partial(plain_loop, "forward", marks_backward=False)


@scenario
def real_time(world):
    def late(place):
        if place == "backward" and RANK == 1:
            time.sleep(LATE_MS / 1000)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clocks, "open_timebase", lambda _: clocks.open_host_timebase())
        patch.setattr(clocks, "_core", _core)
        trainer = ddp_trainer(log_every_n_steps=1)
        trainer.fit(Network(late), Loader(20))
    return trainer


if __name__ == "__main__":
    play_all(SCENARIOS)
