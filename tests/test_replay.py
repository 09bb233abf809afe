"""benchmarks/replay.py, on small traces that are written here in torch.profiler's format."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

import playback
import replay
from kineto import Trace


class Timeline:
    """A host that launches onto one stream, in milliseconds."""

    def __init__(self, categories=("cpu_op", "cuda_runtime", "kernel")):
        self.operator, self.runtime, self.kernel = categories
        self.events, self.now, self.free = [], 0, 0

    def add(self, name, category, start, end, thread=1, **args):
        times = {"ts": 1e12 + 1000 * start, "dur": 1000 * (end - start)}
        where = {"pid": 1, "tid": thread, "args": args}
        self.events.append({"ph": "X", "name": name, "cat": category, **times, **where})

    def span(self, name, work, thread=1):
        start = self.now
        work()
        self.add(name, self.operator, start, self.now, thread)

    def wait(self, ms):
        self.now += ms

    def launch(self, count, gpu, host, name="gemm", stream=7, category=None, **args):
        for _ in range(count):
            tie = {"correlation": len(self.events)}
            self.add("cudaLaunchKernel", self.runtime, self.now, self.now + host / count, **tie)
            self.now += host / count
            start = max(self.now, self.free)
            self.free = start + gpu / count
            self.add(name, category or self.kernel, start, self.free, stream, **tie, **args)

    def sync(self):
        start, self.now = self.now, max(self.now, self.free)
        self.add("cudaStreamSynchronize", self.runtime, start, self.now)

    def step(self, fetch=0.1, launch=5, copy=0, exchange=0, syncs=False, after=0):
        """The kernels take 51."""
        self.span("enumerate(DataLoader)#_SingleProcessDataLoaderIter", lambda: self.wait(fetch))
        if copy:
            name = "Memcpy HtoD (Pageable -> Device)"
            self.launch(1, copy, 0.01, name, category="gpu_memcpy", bytes=copy * 10**7)
            self.sync()
        self.launch(10, 20, launch)
        self.span("autograd::engine::evaluate_function: Mm", lambda: self.launch(10, 30, launch), 2)
        self.span("torch::autograd::AccumulateGrad", lambda: self.wait(0.01), 2)
        if exchange:
            self.span("allreduce", lambda: self.launch(1, exchange, 0.01, "ncclDevKernel", 20), 2)
        self.span("Optimizer.step#SGD.step", lambda: self.launch(1, 1, 0.1))
        if syncs:
            self.sync()
        self.wait(after)

    def write(self, name, **step):
        for _ in range(5):
            self.step(**step)
        Path(name).write_text(json.dumps({"traceEvents": self.events}))
        return Path(name)


@pytest.mark.parametrize(
    ("step", "iteration", "kind", "predicted"),
    [
        ({}, 51, "compute_bound", None),
        ({"fetch": 80}, 90.1, "input_bound", 51),
        ({"launch": 60}, 120.2, "launch_bound", 51),
        ({"copy": 20}, 71.5, "transfer_bound", 59),
        ({"launch": 15, "fetch": 9, "syncs": True, "after": 0.1}, 61.6, "host_sync", 51),
        ({"exchange": 25}, 76, "communication_bound", 51),
    ],
)
def test_verdict_and_truth(driver_library, step, iteration, kind, predicted):
    trace = Trace(Timeline().write("trace.json", **step))
    summary = playback.summary_of(trace, driver_library, None)
    train, first = summary["stages"]["train"], summary["findings"][0]
    assert 1000 * train["phases"]["iter_time"]["steady_mean"] == pytest.approx(iteration, rel=0.01)
    assert train["gpu_busy"] == pytest.approx((51 + step.get("exchange", 0)) / iteration, abs=0.01)
    assert first["kind"] == replay.truth_of(trace).first_cause == kind
    assert first["predicted_iter_time"] == (predicted and pytest.approx(predicted / 1000, rel=0.04))


def test_kernels_without_a_launch_and_an_optimizer_without_a_name(driver_library):
    timeline = Timeline()
    timeline.write("whole.json", launch=60)
    launches = [event for event in timeline.events if event["name"] == "cudaLaunchKernel"]
    lost = [*launches[1::3], *(it for it in timeline.events if it["name"].startswith("Optimizer"))]
    Path("part.json").write_text(json.dumps([it for it in timeline.events if it not in lost]))
    (finding,) = playback.summary_of(Trace(Path("part.json")), driver_library, None)["findings"]
    assert finding["predicted_iter_time"] == pytest.approx(0.051, rel=0.02)


def test_command_with_an_old_trace_and_with_files_that_are_none():
    old = Timeline(("Operator", "Runtime", "Kernel"))
    old.write("new.json", launch=60)
    Path("old.json.gz").write_bytes(gzip.compress(json.dumps(old.events).encode()))
    Path("cut.json.gz").write_bytes(Path("old.json.gz").read_bytes()[:-20])
    Path("other.json").write_text('{"a": 1}')
    Path("cpu.json").write_text(json.dumps([it for it in old.events if it["cat"] == "Operator"]))
    names = ["./old.json.gz", "cut.json.gz", "other.json", "cpu.json", "missing.json"]
    command = [sys.executable, replay.__file__, *names, "--json"]
    result = subprocess.run(command, capture_output=True, text=True)

    ((name, summary),) = json.loads(result.stdout).items()
    assert (result.returncode, name) == (2, "./old.json.gz")
    assert (summary["clock"], summary["findings"][0]["kind"]) == ("cuda", "launch_bound")
    causes = ["cut short", "not a trace", "no GPU kernels", "No such file"]
    for line, name, cause in zip(result.stderr.splitlines(), names[1:], causes, strict=True):
        assert (line.startswith(name), cause in line) == (True, True)
