"""Run under torchrun by test_every_fault.py: each fault on rank 1 alone, and then on both ranks."""

import itertools
import json
import sys
import warnings
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import pytest
import pytorch_lightning as pl
import torch
from fsspec.implementations.local import LocalFileSystem
from torch.nn.parallel import DistributedDataParallel

import faults
import loops
from jobs import Loader, MemoryLogger, Model, timer_warnings
from lightning_cudatime import CudaIterationTimer, LoopTimer
from lightning_cudatime.distributed import exchange, reduction
from lightning_cudatime.integrations.lightning.adapter import TrainerAdapter
from lightning_cudatime.measure import clocks
from lightning_cudatime.measure.session import Session
from lightning_cudatime.measure.snapshot import take_snapshot
from lightning_cudatime.running.reporter import Reporter
from rank_scenarios import RANK, ddp_trainer
from simulator.virtual_time import CudaWorld

BATCHES = [torch.full((2, 4), RANK + 1.0)] * 2

# What a rank does around a collective. If one of these kept it away, its peers would wait for ever.
NEAR_A_COLLECTIVE = [
    *(Session.__init__, TrainerAdapter.__init__, Session.wait_for_device, Session.take_epoch),
    *(Reporter.snapshot, take_snapshot, exchange.encode),
    *(reduction.flatten, reduction.pack, reduction.unpack),
]


class NoTimer(nullcontext):
    wrap = staticmethod(iter)
    phase = staticmethod(nullcontext)

    def __enter__(self):
        return self

    def finish_epoch(self):
        pass


def under_a_trainer(is_timed, dirpath=None):
    model = Model(60, waits=True)
    timer = CudaIterationTimer(dirpath=dirpath, print_summary=False)
    callback = timer if is_timed else pl.Callback()
    ddp_trainer(callback, max_epochs=2).fit(model, Loader(2))
    return model.layer.weight


@cache
def shared_model():
    return DistributedDataParallel(torch.nn.Linear(4, 1))


def in_a_plain_loop(is_timed):
    """Far quicker to start than a Trainer, so this one gets every error."""
    model = shared_model()
    model.module.reset_parameters()
    with LoopTimer(model, print_summary=False) if is_timed else NoTimer() as timer:
        for batch in timer.wrap(BATCHES):
            loops.step(timer, model, loops.sgd(model), batch)
        timer.finish_epoch()
    return model.module.weight


def outcome_of(job, is_timed=True):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as record:
        warnings.simplefilter("always")
        return job(is_timed).tolist(), timer_warnings(record)


def refuse(*_, **__):
    raise OSError("planted")


def faults_on_the_host():
    for function in NEAR_A_COLLECTIVE:
        yield function.__qualname__, faults.raising_once(function.__code__), under_a_trainer
    for owner, name in ((LocalFileSystem, "pipe_file"), (MemoryLogger, "log_metrics")):
        yield name, patch.object(owner, name, refuse), partial(under_a_trainer, dirpath="run")


def verdicts(world):
    torch.distributed.init_process_group("gloo")
    shared_model()
    untimed = {job: outcome_of(job, False)[0] for job in (under_a_trainer, in_a_plain_loop)}
    cases = [(in_a_plain_loop, *case) for case in itertools.product(faults.CALLS, faults.CODES)]
    cases += [
        (under_a_trainer, *case) for case in zip(faults.CALLS, faults.CODES[::-1], strict=False)
    ]
    for is_hit in (RANK == 1, True):
        for job, call, code in cases:
            world.driver.sim_reset()
            if is_hit:
                faults.plant(world, call, code)
            weights, told = outcome_of(job)
            is_told = faults.is_told_once(told, call, code) if is_hit else told == []
            yield weights == untimed[job] and is_told, (job.__name__, call, code, told)

        world.driver.sim_reset()
        for name, fault, job in faults_on_the_host():
            with fault if is_hit else nullcontext():
                weights, told = outcome_of(job)
            is_told = ["planted" in message for message in told] == [True] * is_hit
            yield weights == untimed[under_a_trainer] and is_told, (name, told)


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(clocks, "RING_CAPACITY", 128)
        played = list(verdicts(CudaWorld(sys.argv[1]).install(monkeypatch)))
    wrong = [case for is_right, case in played if not is_right]
    Path(f"rank{RANK}.json").write_text(json.dumps({"played": len(played), "wrong": wrong}))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
