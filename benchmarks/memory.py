"""How much a Trainer's process grows from 100,000 iterations to a million, with the timer on."""

import argparse
import gc
import os
import tempfile
from itertools import count

import psutil

import workloads
from lightning_cudatime import CudaIterationTimer, load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=1_000_000)
    last = parser.parse_args().iterations
    steps, sizes = count(1), []

    def before_step() -> bool:
        if (step := next(steps)) % (last // 10) == 0:
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 2**20)
            print(f"{step:>12,} iterations: {sizes[-1]:.2f} MiB", flush=True)
        return step < last

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        workloads.train(
            workloads.MLP, before_step, callbacks=[CudaIterationTimer(print_summary=False)]
        )
        run = load(folder)
        train, in_series = run.stages["train"], sum(run.series["iterations"])
    print(f"Growth after the first tenth: {sizes[-1] - sizes[0]:+.2f} MiB")
    print(f"Measured {train.iterations:,}, dropped {train.dropped:,}, in the series {in_series:,}")


if __name__ == "__main__":
    main()
