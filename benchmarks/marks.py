"""What one mark costs the host, recorded from Python and read later, and one reading of NVML."""

import builtins
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter, sleep, thread_time

import torch

from lightning_cudatime import LoopTimer
from lightning_cudatime.failures import Failures
from lightning_cudatime.measure import clocks
from lightning_cudatime.measure.gpu import GpuGauge
from lightning_cudatime.measure.marker import Marker
from lightning_cudatime.model.phases import TRANSFER
from lightning_cudatime.running.reporter import Reporter
from simulator import driver
from simulator.virtual_time import CudaWorld

ITERATIONS_IN_A_BURST = 40  # Few, so that the host never waits for room on the stream
READINGS = 8


def time_a_mark(device: torch.device) -> None:
    recorder = clocks.open_timebase(device).recorder
    marker = Marker(recorder, Failures(0), Counter())
    marker.start_loop("train")
    marks = [marker.start_fetch, partial(marker.prepare, TRANSFER), marker.start_batch]
    marks += [marker.start_step, marker.start_backward, marker.start_update, marker.stop_step]
    burst = [*marks, marker.finish_batch] * ITERATIONS_IN_A_BURST

    def seconds_a_mark() -> float:
        start = perf_counter()
        for listener in burst:
            listener()
        recording = perf_counter() - start
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = perf_counter()
        recorder.poll()
        return (recording + perf_counter() - start) / (ITERATIONS_IN_A_BURST * len(marks))

    seconds = statistics.median(seconds_a_mark() for _ in range(2000))
    clock = torch.cuda.get_device_name() if device.type == "cuda" else "the host clock"
    print(f"One mark on {clock}, with its share of the statistics: {seconds * 1e6:.2f} us")
    recorder.close()


def time_a_reading(device: torch.device, pause: Callable[[float], object], source: str) -> None:
    """Processor time, of the monitor and its helper, which is more than they can hold the GIL."""
    costs: dict[str, list[float]] = defaultdict(list)

    def timed(method: Callable[[object], None]) -> Callable[[object], None]:
        def call(owner: object) -> None:
            start = thread_time()
            method(owner)
            costs[method.__name__].append(thread_time() - start)

        return call

    GpuGauge.read, Reporter.read_card = timed(GpuGauge.read), timed(Reporter.read_card)
    with LoopTimer(torch.nn.Identity(), device=device, print_summary=False) as timer:
        for _ in timer.wrap(range(1000 * READINGS)):
            pause(0.001)
    if not (summary := timer.summary()).ranks[0].card:  # NVML was not opened.
        raise SystemExit(f"No reading: {summary.stages['train'].gpu_busy_reason}")
    seconds = sum(statistics.median(it[1:]) for it in costs.values())  # The first opens NVML.
    print(
        f"One reading of {source}: {seconds * 1e6:.0f} us a second, or {seconds * 1e3:.2f} us in "
        "an iteration of 1 ms"
    )


def main() -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    time_a_mark(device)
    if device.type == "cuda":
        time_a_reading(device, sleep, "NVML")
        return
    with tempfile.TemporaryDirectory() as folder:
        world = CudaWorld(driver.build(folder)).install(builtins)
        time_a_reading(device, lambda seconds: world.host(1000 * seconds), "the simulated NVML")


if __name__ == "__main__":
    main()
