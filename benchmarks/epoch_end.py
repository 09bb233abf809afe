"""Rank 0's work at an epoch's end, and at the run's, among many ranks that do not exist.

The process group is torch's fake one, and each other rank's row is a copy of rank 0's. So the
figures have all of the work on the rows, and nothing of the network.
"""

import argparse
import tempfile
from collections.abc import Callable
from time import perf_counter
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_cudatime import LoopTimer, region

EPOCHS, STEPS = 3, 300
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
    for ranks, regions in ((8, 0), (1024, 0), (16_384, 0), (16_384, 256)):
        with tempfile.TemporaryDirectory() as folder:
            measure(ranks, regions, folder)


if __name__ == "__main__":
    main()
