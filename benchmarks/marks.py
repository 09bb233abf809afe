"""What one mark costs the host, recorded from Python and read later."""

import statistics
from time import perf_counter

import torch

from lightning_cudatime import _core
from lightning_cudatime.marks import clocks
from lightning_cudatime.phases import NAMES

ITERATIONS_IN_A_BURST = 40  # Few, so that the host never waits for room on the stream


def main() -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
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


if __name__ == "__main__":
    main()
