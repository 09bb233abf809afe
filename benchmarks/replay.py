"""Plays torch.profiler traces of training jobs through the timer, and prints truth beside verdict.

The recorder, the gauge and the diagnosis are the real ones. The driver and NVML are simulated, and
NVML gets its readings from the trace. So this shows the reasoning, and not the reading of a card.
"""

import argparse
import json
import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import playback
from kineto import Trace
from lightning_cudatime.analysis.rule import LEAST_SHARE
from simulator import driver

_CAUSE_OF_PHASE = {"data": "input_bound", "transfer": "transfer_bound", "other": "overhead_bound"}


class Truth(NamedTuple):
    """From the trace alone, in milliseconds a step."""

    iteration: float
    kernels: float
    computing: float  # Without NCCL's kernels
    losses: Counter[str]  # By the kind of finding that should name each

    @property
    def idle_share(self) -> float:
        return 1 - self.kernels / self.iteration

    @property
    def first_cause(self) -> str:
        ((kind, lost),) = self.losses.most_common(1)
        return kind if lost >= LEAST_SHARE * self.iteration else "compute_bound"


def truth_of(trace: Trace) -> Truth:
    """Idle time goes to the phase that the device was in. A host that had not waited for the
    device would have made up as much of it as it waited, which then goes to the syncs."""
    losses: Counter[str] = Counter()
    blocked = 0.0
    for name, start, end in (phase for step in trace.steps for phase in step):
        span = trace.reached(start), trace.reached(end)
        kernels = trace.kernels.within(*span)
        losses[_CAUSE_OF_PHASE.get(name, "launch_bound")] += span[1] - span[0] - kernels
        if name == "gradient_sync":
            losses["communication_bound"] += kernels - trace.computing.within(*span)
        if name not in ("data", "transfer"):
            blocked += trace.blocked(start, end)
    for kind in ("overhead_bound", "launch_bound", "input_bound"):
        regained = min(blocked - losses["host_sync"], losses[kind])
        losses.update({"host_sync": regained, kind: -regained})
    span = trace.reached(trace.steps[0][0].start), trace.reached(trace.steps[-1][-1].end)
    count = len(trace.steps)
    return Truth(
        iteration=(span[1] - span[0]) / count,
        kernels=trace.kernels.within(*span) / count,
        computing=trace.computing.within(*span) / count,
        losses=Counter({kind: lost / count for kind, lost in losses.items()}),
    )


def print_both(name: str, trace: Trace, summary: dict[str, Any], *, explains: bool) -> None:
    truth, train, findings = truth_of(trace), summary["stages"]["train"], summary["findings"]
    busy = "unknown" if train["gpu_busy"] is None else f"{train['gpu_busy']:.1%}"
    rows = [
        (f"{len(trace.steps)} steps", "truth", "verdict"),
        (
            "iteration",
            f"{truth.iteration:.1f} ms",
            f"{1000 * train['phases']['iter_time']['steady_mean']:.1f} ms",
        ),
        ("kernels", f"{1 - truth.idle_share:.1%}", busy),
        ("  without NCCL's", f"{truth.computing / truth.iteration:.1%}", ""),
        ("idle, and all shares", f"{truth.idle_share:.1%}", f"{_share(findings):.1%}"),
        ("first cause", truth.first_cause, findings[0]["kind"] if findings else "none"),
    ]
    kinds = [kind for kind, lost in truth.losses.most_common() if lost > 0.01 * truth.iteration]
    for kind in dict.fromkeys([*kinds, *(it["kind"] for it in findings)]):
        found = [it for it in findings if it["kind"] == kind]
        predicted = next(filter(None, (it["predicted_iter_time"] for it in found)), None)
        verdict = f"{_share(found):.1%}" + (
            f", predicts {1000 * predicted:.1f} ms" if predicted else ""
        )
        rows.append(
            (f"  {kind}", f"{truth.losses[kind] / truth.iteration:.1%}", verdict * bool(found))
        )
    print(name)
    for row in rows:
        print("  {:<24}{:<22}{}".format(*row).rstrip())
    for finding in findings * explains:
        print(
            textwrap.indent(textwrap.fill(f"{finding['kind']}: {finding['message']}", 94), " " * 6)
        )


def _share(findings: list[dict[str, Any]]) -> float:
    return sum(finding["share"] for finding in findings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", metavar="TRACE", help="JSON, or .json.gz")
    parser.add_argument("--json", action="store_true", help="print each file's summary document")
    parser.add_argument("--explain", action="store_true", help="print each finding's message")
    parser.add_argument("--workers", type=int, help="of the loaders, which a trace does not tell")
    arguments = parser.parse_args()
    summaries, has_failed = {}, False
    with tempfile.TemporaryDirectory() as folder:
        library = driver.build(folder)
        for name in arguments.traces:
            try:
                if not (trace := Trace(Path(name))).queue:
                    raise ValueError("it has no GPU kernels")
            except (OSError, ValueError) as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
                has_failed = True
                continue
            summaries[name] = playback.summary_of(trace, library, arguments.workers)
            if not arguments.json:
                print_both(name, trace, summaries[name], explains=arguments.explain)
    print(json.dumps(summaries, indent=1) if arguments.json else __doc__.split("\n\n")[1].strip())
    sys.exit(2 * has_failed)


if __name__ == "__main__":
    main()
