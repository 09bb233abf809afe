"""Several ranks, each a process with a virtual clock of its own, and NCCL between their cards."""

import os
import pickle
import tempfile
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from simulator.virtual_time import CudaWorld, Patcher

T = TypeVar("T")

_LATENCY_MS = 0.02


def on_ranks(size: int, job: Callable[[], T]) -> list[T]:
    """Runs it in so many forked processes, in a process group if there are several."""
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.start_processes(
            _be_rank, (size, job, Path(name)), nprocs=size, start_method="fork"
        )
        return [pickle.loads(Path(name, str(rank)).read_bytes()) for rank in range(size)]


def _be_rank(rank: int, size: int, job: Callable[[], object], folder: Path) -> None:
    torch.set_num_threads(1)  # The parent's pool of threads is gone.
    if size > 1:  # As torchrun would
        os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
        os.environ |= {"TORCHELASTIC_RUN_ID": "simulated", "GROUP_RANK": "0"}
        store = dist.FileStore(str(folder / "store"), size)
        patience = timedelta(minutes=2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
    (folder / str(rank)).write_bytes(pickle.dumps(job()))
    if size > 1:
        dist.barrier()


class Nccl:
    """A collective is a kernel on NCCL's stream that spins until the peers' kernels have begun.

    The host does not wait. Gloo tells the ranks one another's times, outside virtual time.
    """

    def __init__(self, world: CudaWorld) -> None:
        self._world = world
        self._stream = world.new_stream()

    def install(self, patch: Patcher) -> "Nccl":
        """The collectives that Lightning makes from Python."""
        for name in ("all_reduce", "barrier", "broadcast"):
            patch.setattr(dist, name, partial(_both, getattr(self, name), getattr(dist, name)))
        patch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
        return self

    def carry_gradients(self, model: DistributedDataParallel, ms: float) -> None:
        """The last bucket takes `ms`, and the optimizer's kernels wait for it."""

        def exchange(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            if bucket.is_last():
                self.all_reduce(ms)
            done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

        model.register_comm_hook(None, exchange)

    def all_reduce(self, ms: float = _LATENCY_MS) -> None:
        self.start_all_reduce(ms)
        self._wait()

    def start_all_reduce(self, ms: float) -> None:
        """It runs beside the training stream."""
        self._start(ms, dist.get_world_size())

    def broadcast(self) -> None:
        """It goes round a ring from rank 0, so a rank waits only for those before it."""
        self._start(_LATENCY_MS, dist.get_rank() + 1)
        self._wait()

    def barrier(self) -> None:
        self.all_reduce()
        self._world.sync_stream()

    def _start(self, ms: float, awaited_ranks: int) -> None:
        world = self._world
        world.wait_for(self._stream, world.stream)
        start = world.free_at(self._stream)
        starts = [torch.zeros((), dtype=torch.int64) for _ in range(dist.get_world_size())]
        dist.all_gather(starts, torch.tensor(start))
        last = max(torch.stack(starts).tolist()[:awaited_ranks])
        world.enqueue(self._stream, (last - start) / 1e6 + ms)

    def _wait(self) -> None:
        self._world.wait_for(self._world.stream, self._stream)


def _both(simulated: Callable[[], None], real: Callable[..., T], *args: Any, **named: Any) -> T:
    simulated()
    return real(*args, **named)
