"""Run under torchrun by test_live.py. One endless epoch, in which a step takes a second."""

import json
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from faults import AMONG_RANKS, remove_name
from jobs import Stream, hooks
from lightning_cudatime import CudaIterationTimer
from lightning_cudatime.distributed.exchange import Exchange
from lightning_cudatime.measure import torch_internals
from rank_scenarios import RANK, ddp_trainer, play_all
from simulator.virtual_time import gpu
from wait_scenarios import Network, in_lockstep

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def endless(world, name, steps, slow_from, after_step=lambda: None):
    """Logs the verdicts that rank 0's file held after each step."""
    file, seen = Path(name, "summary.json"), []

    def late(place):
        if place == "forward":
            gpu(965 + 1000 * (RANK == 1 and trainer.global_step >= slow_from))

    def look(trainer):
        after_step()
        if RANK == 0:
            summary = json.loads(file.read_text()) if file.exists() else None
            findings = summary and [[it["kind"], it["rank"]] for it in summary["findings"]]
            seen.append(summary and {"findings": findings, "notes": summary["notes"]})

    with in_lockstep(world) as align:
        callbacks = [CudaIterationTimer(dirpath=name), align, hooks(on_train_batch_end=look)]
        trainer = ddp_trainer(*callbacks, max_steps=steps)
        trainer.fit(Network(late), Stream(None))
    trainer.logger.log_metrics({"seen": seen})
    return trainer


@scenario
def slow_from_the_start(world):
    return endless(world, "start", steps=40, slow_from=0)


@scenario
def turns_slow(world):
    return endless(world, "later", steps=420, slow_from=400)


@scenario
def row_never_comes(world):
    released = threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Exchange, "send", lambda *_: released.wait())
        world.waits_for_blocking_calls = RANK == 0
        trainer = endless(world, "never", steps=40, slow_from=0)
    released.set()
    return trainer


@scenario
def store_fails(world):
    def refuse():
        raise dist.DistNetworkError("connection reset")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_internals, "own_store_connection", refuse)
        return endless(world, "fails", steps=40, slow_from=0)


@scenario
def notes_threads(world):
    threads = set()

    def noted(method):
        return lambda *args: (threads.add(threading.current_thread().name), method(*args))[1]

    with pytest.MonkeyPatch.context() as patch:
        connect = noted(torch_internals.own_store_connection)
        patch.setattr(torch_internals, "own_store_connection", connect)
        for name in ("send", "receive"):
            patch.setattr(Exchange, name, noted(getattr(Exchange, name)))
        trainer = endless(world, "threads", steps=25, slow_from=99)
    trainer.logger.log_metrics({"threads": list(threads)})
    return trainer


def without_a_name(name, world):
    with pytest.MonkeyPatch.context() as patch:
        remove_name(patch, name)
        return endless(world, name, steps=15, slow_from=99)


SCENARIOS |= {name: partial(without_a_name, name) for name in AMONG_RANKS}


@scenario
def notes_ports(world):
    def listening():
        sockets = psutil.Process().net_connections()
        ports.append(sorted(it.laddr.port for it in sockets if not it.raddr))

    ports = []
    listening()
    trainer = endless(world, "ports", steps=25, slow_from=99, after_step=listening)
    trainer.logger.log_metrics({"ports": ports})
    return trainer


if __name__ == "__main__":
    play_all(SCENARIOS)
