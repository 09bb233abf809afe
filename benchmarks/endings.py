"""How long a job on two ranks takes to end after Ctrl-C, SIGTERM or a rank's death.

It prints one line of JSON for each, with and without the timer, and leaves the runs in the
current folder.
"""

import argparse
import json
import multiprocessing
import os
import signal
import socket
import statistics
from ctypes import c_double
from itertools import count
from pathlib import Path
from time import perf_counter, sleep

import torch._dynamo  # noqa: F401 (Each rank would take seconds over it.)

import workloads
from lightning_cudatime import CudaIterationTimer

# The signal, and the ranks that get it
ENDINGS = {
    "ctrl-c": (signal.SIGINT, [0, 1]),
    "sigterm": (signal.SIGTERM, [0, 1]),
    "rank 0 dies": (signal.SIGKILL, [0]),
    "rank 1 dies": (signal.SIGKILL, [1]),
}
STEP_SECONDS = 0.02
STEPS_TO_A_SAVE = 170
SECONDS_TO_CALL_A_HANG = 90


def train(rank: int, port: int, ending: str, dirpath: str | None, signalled_at: c_double) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2}
    place |= {"LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, TORCHELASTIC_RUN_ID="-")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for stream in (1, 2):
        os.dup2(os.open(f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    number, targets = ENDINGS[ending]
    steps_left = count(STEPS_TO_A_SAVE if dirpath else 20, -1)

    def before_step() -> bool:
        sleep(STEP_SECONDS)
        # At one place on both ranks: Lightning's handler of SIGTERM runs a collective, and can
        # hang a job whose ranks are in different places.
        if next(steps_left) == 0 and rank in targets:
            signalled_at.value = perf_counter()
            signal.raise_signal(number)
        return True

    callbacks = [CudaIterationTimer(dirpath=dirpath)] if dirpath else []
    workloads.train(workloads.MLP, before_step, devices=2, strategy="ddp", callbacks=callbacks)


def end_job(ending: str, dirpath: str | None) -> tuple[float, list[int | None]]:
    """The seconds from the signal to the last rank's exit, and each one's status."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    job = port, ending, dirpath, (signalled_at := fork.RawValue(c_double))
    ranks = [fork.Process(target=train, args=(rank, *job)) for rank in (0, 1)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(SECONDS_TO_CALL_A_HANG)
        if not signalled_at.value:
            raise RuntimeError(f"The job did not get so far:\n{Path('rank0.log').read_text()}")
        return perf_counter() - signalled_at.value, [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            if rank.is_alive():
                rank.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = range(parser.parse_args().repeats)
    for ending in ENDINGS:
        line: dict[str, object] = {"ending": ending}
        for name, dirpath in (("untimed", None), ("timed", ending)):
            seconds, statuses = zip(*(end_job(ending, dirpath) for _ in repeats), strict=True)
            line[name] = {"seconds": round(statistics.median(seconds), 3), "statuses": statuses}
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
