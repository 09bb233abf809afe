"""What each timer adds to an iteration.

Each timer trains in a process of its own. The processes take short turns,
so that all meet the same machine. A timer's cost is the median, over the rounds, of its difference
from that round's turn without a timer, plus what its own threads use.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple

import pytorch_lightning as pl
import torch

import workloads
from on_gpu import LEFT_OUT
from timers import NO_PROFILER, NO_TIMER, OURS, TIMERS
from workloads import Workload

WORKLOADS = {
    "mlp": workloads.MLP,
    "epochs": workloads.SHORT_EPOCHS,
    "resnet": workloads.RESNET,
    "transformer": workloads.TRANSFORMER,
}
WARM_UP_ROUNDS = 2
# All processes hold their memory at once, and an 80 GB card has no room for more large ones.
ONLY_FOR_SMALL_JOBS = ("empty callback", "SimpleProfiler", NO_PROFILER)


class Turn(NamedTuple):
    step: float  # The mean
    rest: float  # How long the process had waited for this turn
    busy_at_rest: float  # The processor time of its other threads in that wait


class TurnTaker:
    def __init__(self, referee: Connection, steps: int) -> None:
        self._referee = referee
        self._steps = steps
        self._done = 0

    def before_step(self) -> bool:
        done, self._done = self._done, self._done + 1
        if done % self._steps:
            return True
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        stop, busy = perf_counter(), process_time()
        self._referee.send(done and Turn((stop - self._start) / self._steps, *self._rest))
        goes_on = self._referee.recv()
        self._rest = perf_counter() - stop, process_time() - busy
        self._start = perf_counter()
        return goes_on


def take_turns(workload: Workload, timer: str, referee: Connection, steps: int, bar: bool) -> None:
    with tempfile.TemporaryDirectory() as folder, Path(os.devnull).open("w") as nowhere:
        os.chdir(folder)
        with redirect_stdout(nowhere), TIMERS[timer]() as settings:
            before_step = TurnTaker(referee, steps).before_step
            workloads.train(workload, before_step, enable_progress_bar=bar, **settings)


def play(workload: Workload, rounds: int, steps: int, bar: bool) -> dict[str, list[Turn]]:
    fork = multiprocessing.get_context("fork")  # All get the same hash seed and memory layout.
    timers = [it for it in TIMERS if not (workload.is_large and it in ONLY_FOR_SMALL_JOBS)]
    players, processes = {}, []
    for timer in timers:
        players[timer], its_end = fork.Pipe()
        processes.append(
            fork.Process(target=take_turns, args=(workload, timer, its_end, steps, bar))
        )
        processes[-1].start()
        its_end.close()
    turns: dict[str, list[Turn]] = {timer: [] for timer in timers}
    try:
        for player in players.values():
            player.recv()
        shuffled = random.Random(0).sample
        for _ in range(WARM_UP_ROUNDS + rounds):
            for timer in shuffled(timers, len(timers)):
                players[timer].send(True)
                turns[timer].append(players[timer].recv())
    finally:
        for player, process in zip(players.values(), processes, strict=True):
            if process.is_alive():
                player.send(False)
                process.join()
    return {timer: its_turns[WARM_UP_ROUNDS:] for timer, its_turns in turns.items()}


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% bootstrap interval of the median."""
    choose = random.Random(0).choices
    medians = [statistics.median(choose(values, k=len(values))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(medians, n=40)
    return low, high


def busy_share(turns: Sequence[Turn]) -> float:
    return sum(turn.busy_at_rest for turn in turns) / sum(turn.rest for turn in turns)


def print_cost(name: str, turns: Sequence[Turn], baseline: Sequence[Turn]) -> float:
    untimed = statistics.median(turn.step for turn in baseline)
    differences = [it.step - base.step for it, base in zip(turns, baseline, strict=True)]
    in_loop, (low, high) = statistics.median(differences), median_interval(differences)
    # The median misses them, as they work in few of the turns. They work on between turns.
    in_threads = (busy_share(turns) - busy_share(baseline)) * (untimed + in_loop)
    added = in_loop + in_threads
    print(
        f"  {name:<28}{added * 1e6:+9.1f} us, {added / untimed:+8.2%}: "
        f"{in_loop * 1e6:+.1f} in the loop ({low * 1e6:+.1f} to {high * 1e6:+.1f}), "
        f"{in_threads * 1e6:+.1f} on threads"
    )
    return added


def report(turns: dict[str, list[Turn]]) -> None:
    baseline = turns.pop(NO_TIMER)
    untimed = statistics.median(turn.step for turn in baseline)
    print(f"  {NO_TIMER:<28}{untimed * 1e6:9.1f} us an iteration")
    added = {timer: print_cost(timer, its_turns, baseline) for timer, its_turns in turns.items()}
    ours = {"ours": added[OURS]}
    if NO_PROFILER in turns:
        ours["without"] = print_cost("ours, without that saving", turns[OURS], turns[NO_PROFILER])
    for other in ("host timer", "TraceML"):
        if other in added:
            net, *gross = (f"{cost / added[other]:.3f}" for cost in ours.values())
            without = "".join(f", and {ratio} without the saving" for ratio in gross)
            print(f"  {'ours / ' + other:<28}{net:>9}{without}")
    if "TraceML" not in added:
        print("  TraceML is left out, as it is not installed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="mlp")
    parser.add_argument("--sets", type=int, default=3, help="of processes, one after the other")
    parser.add_argument("--rounds", type=int, default=12, help="for each set")
    parser.add_argument("--steps", type=int, default=250, help="in a turn; a row comes each 50")
    parser.add_argument("--progress-bar", action="store_true", help="leave Lightning's bar on")
    parser.add_argument("--toy", action="store_true", help="a few small steps, to rehearse")
    arguments = parser.parse_args()
    if arguments.toy:
        arguments.sets, arguments.rounds, arguments.steps = 1, 2, 2
    for name in ("sets", "rounds", "steps"):
        if (count := getattr(arguments, name)) < 1:
            parser.error(f"--{name} must be at least 1, not {count}")

    workload = replace(WORKLOADS[arguments.workload], is_toy=arguments.toy)
    if arguments.workload == "resnet" and not find_spec("torchvision"):
        print("ResNet-50 is left out, as torchvision is not installed.")
        sys.exit(LEFT_OUT)
    try:
        # A process can be a percent faster than its twin for all its life.
        sets = [
            play(workload, arguments.rounds, arguments.steps, arguments.progress_bar)
            for _ in range(arguments.sets)
        ]
    except (EOFError, ConnectionError):
        sys.exit("A timer's process has failed; its error is above.")
    # Only now: a process that has started CUDA cannot fork one that uses it.
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    hardware += " at toy size" * arguments.toy
    print(f"{hardware}, torch {torch.__version__}, Lightning {pl.__version__}")
    print(
        f"{workload.name}: {arguments.sets} x {arguments.rounds} rounds of {arguments.steps} steps"
    )
    report({timer: [turn for turns in sets for turn in turns[timer]] for timer in sets[0]})


if __name__ == "__main__":
    main()
