"""Where the time that our timer adds to the tiny MLP's iteration goes, by sampling the loop.

The timed run is scaled to the untimed one by the functions that they share. That takes out the
machine's changes of speed, and with them what the timer costs other code by using the caches.
Python takes a sample at its next call, so the core's time counts for the code around it.
"""

import argparse
import os
import signal
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from traceback import walk_stack
from types import FrameType

import workloads
from timers import NO_TIMER, OURS, TIMERS

INTERVAL_SECONDS = 370e-6
WARM_UP_STEPS = 1500
LEAST_SHARED_MICROSECONDS = 3

POLLS = ("_write_rows", "show_live")
PARTS_BY_PATH = {
    "measure/work.py": "Counting a batch's samples",
    "measure/marker.py": "The state machine, and the core's marks",
    "lightning_cudatime/": "Listening to Lightning",
    "/contextlib.py": "Lightning's idle profiler",
    "/profilers/": "Lightning's idle profiler",
    "pytorch_lightning/": "Lightning's calls of one more callback",
}

Profile = Counter[tuple[str, str]]  # Microseconds an iteration, by part and function


def place_of(frame: FrameType) -> tuple[str, str]:
    path, name = frame.f_code.co_filename, frame.f_code.co_name
    if any(caller.f_code.co_name in POLLS for caller, _ in walk_stack(frame)):
        return "Reading marks, live values and the logger's rows", ""
    part = next((it for piece, it in PARTS_BY_PATH.items() if piece in path), "All else")
    return part, f"{path}:{name}"


def sample(timer: str, steps: int) -> Profile:
    samples: Profile = Counter()
    signal.signal(signal.SIGALRM, lambda _, frame: samples.update([place_of(frame)]))
    done = count(-WARM_UP_STEPS)

    def before_step() -> bool:
        if (step := next(done)) in (0, steps):
            signal.setitimer(signal.ITIMER_REAL, INTERVAL_SECONDS * (step == 0), INTERVAL_SECONDS)
        return step < steps

    with tempfile.TemporaryDirectory() as folder, TIMERS[timer]() as settings:
        os.chdir(folder)
        workloads.train(workloads.MLP, before_step, **settings)
    return Counter({place: n * INTERVAL_SECONDS * 1e6 / steps for place, n in samples.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60_000)
    steps = parser.parse_args().steps
    with ProcessPoolExecutor(2) as pool:
        untimed, timed = pool.map(sample, (NO_TIMER, OURS), (steps, steps))
    shared = (place for place, spent in untimed.items() if spent > LEAST_SHARED_MICROSECONDS)
    scale = statistics.median(timed[place] / untimed[place] for place in shared)
    added: Counter[str] = Counter()
    for place in untimed.keys() | timed.keys():
        added[place[0]] += timed[place] / scale - untimed[place]
    print(f"{untimed.total():8.1f} us an untimed iteration, with the sampling")
    for part, spent in [*added.most_common(), ("In all", added.total())]:
        print(f"{spent:+8.1f} {part}")


if __name__ == "__main__":
    main()
