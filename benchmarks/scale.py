"""How the run folder and the commands fare with many iterations and many ranks.

The runs are made up by synthetic.py. Each command is timed as a whole process, three times.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

# Ranks, iterations, and how many saves a rank makes
SIZES = [(1, 1_000_000, 200), (8, 10_000, 20), (8, 100_000, 50), (256, 1500, 3), (1024, 1500, 3)]


def write(ranks: int, iterations: int, saves: int, folder: Path) -> None:
    # In a process of its own: a child's peak memory is never below that of its parent.
    import synthetic

    synthetic.write_run(synthetic.Plan(ranks, iterations, saves), folder)


def measure(*arguments: object) -> str:
    seconds, peaks = [], []
    for _ in range(3):
        start = perf_counter()
        command = [sys.executable, "-m", "lightning_cudatime", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} has failed.")
        seconds.append(perf_counter() - start)
        peaks.append(usage.ru_maxrss / 1024)
    return f"{statistics.median(seconds):6.2f} s {max(peaks):6.0f} MiB"


def report_on(run: Path) -> None:
    largest = max(file.stat().st_size for file in run.glob("*.gz"))
    print(f"  {'largest file of a rank':<26}{largest / 1e6:6.2f} MB")
    print(f"  {'report':<26}{measure('report', run)}")
    print(f"  {'report --html':<26}{measure('report', run, '--html', run / 'page.html')}")
    summary = (run / "summary.json").rename(run / "aside")
    print(f"  {'report, as after a kill':<26}{measure('report', run)}", flush=True)
    summary.rename(run / "summary.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs and pages here")
    arguments = parser.parse_args()
    print(f"{'--help':<28}{measure('--help')}")
    with tempfile.TemporaryDirectory() as scratch:
        runs = {size: Path(arguments.keep or scratch, f"{size[0]}x{size[1]}") for size in SIZES}
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            new = [(*size, run) for size, run in runs.items() if not run.exists()]
            for writing in [pool.submit(write, *each) for each in reversed(new)]:
                writing.result()
        for (ranks, iterations, _), run in runs.items():
            print(f"\n{ranks:,} x {iterations:,} iterations")
            report_on(run)


if __name__ == "__main__":
    main()
