"""Counts the instructions that each timer adds to the tiny MLP's iteration, under callgrind.

A busy machine does not move these counts. They leave out the kernel and cache misses. Callgrind
makes a step some fifty times slower, so our timer's intervals are stretched by as much.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

import workloads
from lightning_cudatime.integrations.lightning import adapter, loggers
from lightning_cudatime.measure import session
from timers import NO_TIMER, OURS, TIMERS

WARM_UP_STEPS = 300
STEPS = 200
SLOWDOWN = 50


def train_counted(timer: str) -> None:
    session._POLL_INTERVAL_NANOSECONDS *= SLOWDOWN
    loggers._SECONDS_BETWEEN_SAVES *= SLOWDOWN
    adapter._NANOSECONDS_BETWEEN_SETTINGS *= SLOWDOWN
    steps = count(-WARM_UP_STEPS)

    def before_step() -> bool:
        if (step := next(steps)) in (0, STEPS):
            switch = ["callgrind_control", f"--instr={'off' if step else 'on'}", str(os.getpid())]
            subprocess.run(switch, check=True, capture_output=True)
        return step < STEPS

    with TIMERS[timer]() as settings:
        workloads.train(workloads.MLP, before_step, **settings)


def instructions_a_step(timer: str, keep: Path | None) -> float:
    """On the training thread."""
    with tempfile.TemporaryDirectory() as folder:
        counts = Path(keep or folder, timer.replace(" ", "-")).resolve()
        command = ["valgrind", "--quiet", "--tool=callgrind", "--instr-atstart=no"]
        command += ["--separate-threads=yes", f"--callgrind-out-file={counts}"]
        command += [sys.executable, Path(__file__).resolve(), "--under-callgrind", timer]
        environment = os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
        subprocess.run(command, check=True, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        (total,) = re.findall(r"^totals: (\d+)", Path(f"{counts}-01").read_text(), re.MULTILINE)
    return int(total) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timers", nargs="*", help=f"any of {list(TIMERS)}; by default ours")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for callgrind_annotate")
    parser.add_argument("--under-callgrind", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.under_callgrind:
        train_counted(arguments.under_callgrind)
        return
    if unknown := set(arguments.timers) - TIMERS.keys():
        parser.error(f"there is no timer {unknown.pop()!r}")
    untimed = instructions_a_step(NO_TIMER, arguments.keep)
    print(f"{NO_TIMER:<20}{untimed:12,.0f} instructions an iteration", flush=True)
    for timer in arguments.timers or [OURS]:
        print(
            f"{timer:<20}{instructions_a_step(timer, arguments.keep) - untimed:+12,.0f}", flush=True
        )


if __name__ == "__main__":
    main()
