"""What an epoch's end costs: under a Trainer on one rank, and among many ranks that do not exist.

For those, the process group is torch's fake one, and each other rank's snapshot is a copy of rank
0's. So the figures have all of the work on the snapshots, and nothing of the network.
"""

import argparse
import tempfile
from collections.abc import Callable
from itertools import pairwise
from statistics import mean
from time import perf_counter
from unittest.mock import patch

import torch
import torch.distributed as dist
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.loggers import CSVLogger
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_cudatime import CudaIterationTimer, LoopTimer, region
from lightning_cudatime.running import reporter
from planted import quieten

EPOCHS, STEPS, TINY_EPOCHS = 3, 300, 200
ROOM_FOR_RANKS = 64  # Bytes, since the others' numbers are longer than 0


class Peers:
    """Counts the collectives, and the time that goes into making the others' rows up."""

    def __init__(self) -> None:
        self.collectives, self.seconds = 0, 0.0

    def all_reduce(self, tensor: torch.Tensor, *_: object) -> None:
        self.collectives += 1
        if tensor.shape == (2,):  # The widths of a row's parts
            tensor[-1] += ROOM_FOR_RANKS

    def all_gather_single(self, rows: torch.Tensor, own: torch.Tensor, _group: object) -> None:
        self.collectives += 1
        start, template = perf_counter(), own.numpy().tobytes()
        for rank, row in enumerate(rows.view(-1, len(own)).numpy()):
            row.data[:] = template.replace(b'"rank":0,', b'"rank":%d,' % rank)[: len(own)]
        self.seconds += perf_counter() - start

    def time(self, work: Callable[[], object]) -> str:
        self.collectives, self.seconds, start = 0, 0.0, perf_counter()
        work()
        return f"{perf_counter() - start - self.seconds:6.2f} s, {self.collectives} collectives"


class EpochStarts(BoringModel):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def on_train_epoch_start(self) -> None:
        self.times.append(perf_counter())


def tiny_epochs(callback: Callback, folder: str) -> list[float]:
    """The length of each, with one batch in it."""
    trainer = Trainer(
        accelerator="cpu",
        callbacks=[callback],
        logger=CSVLogger(folder),
        max_epochs=TINY_EPOCHS,
        limit_train_batches=1,
        limit_val_batches=0,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := EpochStarts())
    return [later - earlier for earlier, later in pairwise(model.times)]


def measure_one_rank(folder: str) -> None:
    def cost() -> str:
        timed = mean(tiny_epochs(CudaIterationTimer(print_summary=False), folder))
        return f"{(timed - mean(tiny_epochs(Callback(), folder))) * 1e3:.1f}"

    cost()  # Which imports what is left
    print("1 rank, under a Trainer: ms that the timer adds to an epoch of one batch")
    print("  as it runs:", *(cost() for _ in range(5)))
    with patch.object(reporter, "_FREE_EPOCHS", TINY_EPOCHS):
        print("  with a summary at each epoch's end:", *(cost() for _ in range(5)))


def measure(ranks: int, regions: int, folder: str) -> None:
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    model, peers = DistributedDataParallel(torch.nn.Linear(4, 1), init_sync=False), Peers()
    timer = LoopTimer(model, dirpath=folder, print_summary=False)
    print(f"{ranks:,} ranks, {regions} regions")
    with patch.multiple(
        dist, all_reduce=peers.all_reduce, all_gather_single=peers.all_gather_single
    ):
        for epoch in range(EPOCHS):
            for batch in timer.wrap(torch.ones(STEPS, 2, 4)):
                for number in range(regions):
                    with region(f"part {number}"):
                        pass
                for name in ("transfer", "forward", "backward", "optimizer"):
                    with timer.phase(name):
                        model.module(batch)
            print(f"  end of epoch {epoch}: {peers.time(timer.finish_epoch)}")
        print(f"  end of the run: {peers.time(timer.close)}")
    assert len(timer.summary().ranks) == ranks
    dist.destroy_process_group()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    quieten()
    with tempfile.TemporaryDirectory() as folder:
        measure_one_rank(folder)
    for ranks, regions in ((8, 0), (1024, 0), (16_384, 0), (16_384, 256)):
        with tempfile.TemporaryDirectory() as folder:
            measure(ranks, regions, folder)


if __name__ == "__main__":
    main()
