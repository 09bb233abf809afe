"""What a kernel trace costs a launch-bound job afterwards, while CUPTI stays attached.

One process takes turns of a loop of tiny kernels: before any trace, after one, and after a second
with TEARDOWN_CUPTI=1.
"""

import argparse
import os
import statistics
from time import perf_counter

import torch
from torch import nn

from lightning_cudatime import LoopTimer


def median_step(model: nn.Module, steps: int, profile: range | None = None) -> float:
    batch, lengths = torch.ones(16, 16, device=next(model.parameters()).device), []
    with LoopTimer(model, print_summary=False, profile=profile) as timer:
        for _ in timer.wrap(range(steps)):
            start = perf_counter()
            model(batch).sum().backward()
            lengths.append(perf_counter() - start)
    tracing = timer.summary().ranks[0].tracing
    if profile and not (tracing and tracing.trace):
        raise SystemExit(f"No trace was taken: {tracing and tracing.problem}")
    return statistics.median(lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a few steps on the CPU")
    device, steps = ("cpu", 8) if parser.parse_args().toy else ("cuda", 150)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(50))).to(device)
    median_step(model, steps)  # Loads the kernels

    def report(title: str) -> None:
        turns = [1000 * median_step(model, steps) for _ in range(3)]
        print(f"  {title:<36}{', '.join(f'{turn:.2f}' for turn in turns)} ms", flush=True)

    print(f"The median step of 50 tiny layers, in three turns of {steps} steps")
    report("Before any trace")
    median_step(model, 8, profile=range(3, 5))
    report("After a trace")
    os.environ["TEARDOWN_CUPTI"] = "1"
    median_step(model, 8, profile=range(3, 5))
    report("After one with TEARDOWN_CUPTI=1")


if __name__ == "__main__":
    main()
