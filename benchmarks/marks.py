"""What one mark costs the host, recorded from Python and read later, and one reading of NVML."""

import builtins
import statistics
import tempfile
from collections.abc import Callable
from time import perf_counter, sleep, thread_time

import torch

from lightning_cudatime import LoopTimer, _core
from lightning_cudatime.marks import clocks, gpu_gauge
from lightning_cudatime.phases import NAMES
from simulator import driver
from simulator.virtual_time import CudaWorld

ITERATIONS_IN_A_BURST = 40  # Few, so that the host never waits for room on the stream
READINGS = 8


def time_a_mark(device: torch.device) -> None:
    recorder = clocks.open_timebase(device).recorder
    marker = _core.Marker(recorder, NAMES)
    marker.enter_loop("train", augments=False)
    marks = [marker.start_fetch, marker.start_transfer, marker.stop_transfer, marker.start_step]
    marks += [marker.step.start_backward, marker.step.start_update, marker.stop_step]
    burst = [*marks, marker.finish_training_batch] * ITERATIONS_IN_A_BURST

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
    """The thread's processor time, which is more than it can hold the GIL for."""
    every, costs = gpu_gauge.every, []

    class Timed:
        def __init__(self, read: Callable[[], bool]) -> None:
            self._read = read

        def read(self) -> bool:
            start = thread_time()
            goes_on = self._read()
            costs.append(thread_time() - start)
            return goes_on

    kept: list[Timed] = []  # The thread does not keep it alive.
    gpu_gauge.every = lambda gap, read: kept.append(Timed(read)) or every(gap, kept[-1].read)
    with LoopTimer(torch.nn.Identity(), device=device, print_summary=False) as timer:
        for _ in timer.wrap(range(1000 * READINGS)):
            pause(0.001)
    if len(costs) < 2:
        raise SystemExit(f"No reading: {timer.summary().stages['train'].gpu_busy_reason}")
    seconds = statistics.median(costs[1:])  # The first opens NVML.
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
