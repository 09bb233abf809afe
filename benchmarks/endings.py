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
from multiprocessing.synchronize import Event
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
STEP_SECONDS = 0.01
SECONDS_OF_TRAINING = 3.5  # Past a save
SECONDS_TO_CALL_A_HANG = 60


def train(rank: int, port: int, dirpath: str | None, has_started: Event) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2}
    place |= {"LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, TORCHELASTIC_RUN_ID="-")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for stream in (1, 2):
        os.dup2(os.open(f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def before_step() -> bool:
        has_started.set()
        sleep(STEP_SECONDS)
        return True

    callbacks = [CudaIterationTimer(dirpath=dirpath)] if dirpath else []
    workloads.train(workloads.MLP, before_step, devices=2, strategy="ddp", callbacks=callbacks)


def end_job(ending: str, dirpath: str | None) -> tuple[float, list[int | None]]:
    """The seconds from the signal to the last rank's exit, and each one's status."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    started = [fork.Event(), fork.Event()]
    ranks = [fork.Process(target=train, args=(it, port, dirpath, started[it])) for it in (0, 1)]
    try:
        for rank in ranks:
            rank.start()
        if not all(event.wait(SECONDS_TO_CALL_A_HANG) for event in started):
            raise RuntimeError(f"The job did not start:\n{Path('rank0.log').read_text()}")
        sleep(SECONDS_OF_TRAINING if dirpath else 0.3)
        number, targets = ENDINGS[ending]
        start = perf_counter()
        for target in targets:
            os.kill(ranks[target].pid, number)
        for rank in ranks:
            rank.join(SECONDS_TO_CALL_A_HANG)
        return perf_counter() - start, [rank.exitcode for rank in ranks]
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
