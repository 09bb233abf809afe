"""Compares the timer's phases and `gpu_busy` with a torch.profiler trace of the same steps.

It exits with 1 if a phase or the busy share is further off than the limits below.
"""

import argparse
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from torch.profiler import profile

import planted
from kineto import Trace
from lightning_cudatime import load
from planted import Delay, Job

# Of an iteration. The trace has no event at a hook, so its phases end at the nearest operator.
MOST_PHASE_ERROR = 0.05
MOST_BUSY_ERROR = 0.05

BUSY = Job(on_gpu=True, step_ms=0, width=4096, depth=8, batch_size=2048, steps=260)
JOBS = {
    "large matrices": BUSY,
    "the same, starved by a loader and a pageable copy": replace(
        BUSY, delays=(Delay("loader", 60),), pinned=False, steps=130
    ),
    "small matrices, and Python in forward": Job(
        (Delay("forward", 20),),
        on_gpu=True,
        step_ms=0,
        width=1024,
        depth=12,
        batch_size=1024,
        steps=350,
    ),
}
OURS = {"data": "data_time", "transfer": "transfer_time", "forward": "forward_time"}
OURS |= {"backward": "backward_time", "optimizer": "optimizer_time", "other": "other_time"}


def compare(job: Job, folder: Path) -> bool:
    """Prints both. Says whether they agree."""
    planted.warm_up(job, folder / "warm-up")
    with profile() as profiler:
        planted.run(job, folder / "run")
    profiler.export_chrome_trace(str(folder / "trace.json"))
    trace, run = Trace(folder / "trace.json"), load(folder / "run")

    theirs: Counter[str] = Counter()
    for name, start, end in (phase for step in trace.steps for phase in step):
        ms = (trace.reached(end) - trace.reached(start)) / len(trace.steps)
        theirs.update({OURS[name]: ms, "iter_time": ms})
    same_steps = slice(trace.first_step, trace.first_step + len(trace.steps))
    print(f"  {f'{len(trace.steps)} steps':<16}{'ours':>11}{'the trace':>11}")
    errors = []
    for name in ("iter_time", *OURS.values()):
        ours = 1000 * fmean(run.series[name][same_steps])
        errors.append((ours - theirs[name]) / theirs["iter_time"])
        print(f"  {name:<16}{ours:8.2f} ms{theirs[name]:8.2f} ms{errors[-1]:+8.1%} of an iteration")

    span = trace.reached(trace.steps[0][0].start), trace.reached(trace.steps[-1][-1].end)
    busy, train = trace.kernels.within(*span) / (span[1] - span[0]), run.stages["train"]
    if train.gpu_busy is None:
        print(f"  {'gpu_busy':<16}{'unknown':>11}{busy:11.1%}  {train.gpu_busy_reason}")
        return not job.on_gpu  # On a CPU, phases this short are mostly Lightning's own loop.
    print(f"  {'gpu_busy':<16}{train.gpu_busy:11.1%}{busy:11.1%}")
    return (
        max(map(abs, errors)) <= MOST_PHASE_ERROR and abs(train.gpu_busy - busy) <= MOST_BUSY_ERROR
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a few small steps on the CPU")
    is_toy = parser.parse_args().toy
    if not (is_toy or torch.cuda.is_available()):
        parser.error("there is no GPU; --toy rehearses without one")
    planted.quieten()
    agree = []
    for name, job in JOBS.items():
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            agree.append(compare(job.as_toy() if is_toy else job, Path(folder)))
    sys.exit(not all(agree))


if __name__ == "__main__":
    main()
