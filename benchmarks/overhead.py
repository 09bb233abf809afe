"""What a timer adds to an iteration: no timer, the host timer and ours, interleaved in one run.

Each round trains once under each timer, in rotating order. A timer's cost is the median, over the
rounds, of its difference from that round's run without a timer.
"""

import argparse
import contextlib
import io
import logging
import random
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from time import perf_counter, thread_time
from unittest.mock import patch

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from torch import nn

from host_timer import HostTimer
from lightning_cudatime import CudaIterationTimer, clocks
from lightning_cudatime.phases import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, TRANSFER
from lightning_cudatime.run import Run

TIMERS: dict[str, Callable[[], list[pl.Callback]]] = {
    "no timer": list,
    "host timer": lambda: [HostTimer()],
    "CudaIterationTimer": lambda: [CudaIterationTimer()],
}
WARM_UP_STEPS = 10
STEPS_WITH_SAVES = 15_000


@dataclass(frozen=True)
class Job:
    name: str
    network: nn.Module
    batch: dict[str, torch.Tensor]
    steps: int
    rounds: int
    precision: str = "32-true"


class Classifier(pl.LightningModule):
    """Times its own steady iterations, and what follows the last of them."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.network = job.network
        self.stamps: list[float] = []
        self._stamped_steps = (WARM_UP_STEPS, WARM_UP_STEPS + job.steps)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        if batch_idx in self._stamped_steps:
            self._stamp()
        return nn.functional.cross_entropy(self.network(batch["image"]), batch["label"])

    def on_train_end(self) -> None:
        self._stamp()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def _stamp(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.stamps.append(perf_counter())


def train(job: Job, timer: str, device: torch.device, progress_bar: bool) -> tuple[float, float]:
    """Seconds for a steady iteration, and for the last one with the epoch's end."""
    model = Classifier(job)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = pl.Trainer(
            accelerator=device.type,
            devices=1,
            precision=job.precision,
            max_epochs=1,
            callbacks=TIMERS[timer](),
            logger=CSVLogger(folder),
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=progress_bar,
        )
        trainer.fit(model, Repeated(job.batch, WARM_UP_STEPS + job.steps + 1))
    start, stop, end = model.stamps
    return (stop - start) / job.steps, end - stop


@dataclass(frozen=True)
class Repeated:
    """A loader that costs nothing."""

    batch: dict[str, torch.Tensor]
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        return iter([self.batch] * self.count)


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% bootstrap interval of the median."""
    choose = random.Random(0).choices
    medians = [statistics.median(choose(values, k=len(values))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(medians, n=40)
    return low, high


def compare(job: Job, device: torch.device, progress_bar: bool) -> None:
    names = list(TIMERS)
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    train(job, "no timer", device, progress_bar)
    for round_ in range(job.rounds):
        for place in range(len(names)):
            name = names[(round_ + place) % len(names)]
            runs[name].append(train(job, name, device, progress_bar))

    baseline = runs.pop("no timer")
    untimed = statistics.median(iteration for iteration, _ in baseline)
    print(f"\n{job.name}: {job.rounds} rounds of {job.steps} steps")
    print(f"  {'no timer':<20}{untimed * 1e6:9.1f} us an iteration")
    added = {}
    for name, timed in runs.items():
        pairs = list(zip(timed, baseline, strict=True))
        differences = [ours[0] - theirs[0] for ours, theirs in pairs]
        epoch_end = statistics.median(ours[1] - theirs[1] for ours, theirs in pairs)
        added[name] = statistics.median(differences)
        low, high = median_interval(differences)
        print(
            f"  {name:<20}{added[name] * 1e6:+9.1f} us ({low * 1e6:+.1f} to {high * 1e6:+.1f}), "
            f"{added[name] / untimed:+.2%}; {epoch_end * 1e3:+.1f} ms at an epoch's end"
        )
    print(f"  ours / host timer's {added['CudaIterationTimer'] / added['host timer']:9.3f}")


def time_saves(job: Job, device: torch.device, progress_bar: bool) -> None:
    """A round is over before its second save, so a long run counts the saving thread's own time."""
    seconds, save = [], Run._save_own_file

    def timed(run: Run) -> None:
        start = thread_time()
        save(run)
        seconds.append(thread_time() - start)

    with patch.object(Run, "_save_own_file", timed):
        train(replace(job, steps=STEPS_WITH_SAVES), "CudaIterationTimer", device, progress_bar)
    print(
        f"  {'saving':<20}{sum(seconds) / STEPS_WITH_SAVES * 1e6:+9.1f} us on its own thread, in "
        f"{len(seconds)} saves of {statistics.fmean(seconds) * 1e3:.1f} ms"
    )


def time_marks(device: torch.device, burst: int = 40) -> None:
    """The host's time only: bursts are short, and the wait for the stream is left out."""
    recorder = clocks.open_timebase(device).recorder
    first, *others = phases = [DATA, TRANSFER, OTHER, FORWARD, BACKWARD, OPTIMIZER, OTHER]

    def seconds_a_mark() -> float:
        start = perf_counter()
        for _ in range(burst):
            recorder.begin(first)
            for phase in others:
                recorder.mark(phase)
        recording = perf_counter() - start
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = perf_counter()
        recorder.poll()
        return (recording + perf_counter() - start) / (burst * len(phases))

    seconds = statistics.median(seconds_a_mark() for _ in range(2000))
    recorder.close()
    clock = "CUDA" if device.type == "cuda" else "host"
    print(f"\nOne mark, recorded and read from Python on the {clock} clock: {seconds * 1e6:.2f} us")


def batch_of(size: int, *shape: int, pinned: bool) -> dict[str, torch.Tensor]:
    batch = {"image": torch.randn(size, *shape), "label": torch.randint(10, (size,))}
    return {name: value.pin_memory() if pinned else value for name, value in batch.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="of the MLP; ResNet-50 gets a fifth")
    parser.add_argument("--steps", type=int, default=200, help="in a round of the MLP")
    parser.add_argument("--progress-bar", action="store_true", help="leave Lightning's bar on")
    arguments = parser.parse_args()
    for name in ("rounds", "steps"):
        if (count := getattr(arguments, name)) < 1:
            parser.error(f"--{name} must be at least 1, not {count}")

    for package in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch"):
        logging.getLogger(package).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    torch.set_num_threads(1)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda:0" if on_gpu else "cpu")
    hardware = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{hardware}, torch {torch.__version__}, Lightning {pl.__version__}")

    time_marks(device)
    mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    job = Job("Tiny MLP", mlp, batch_of(16, 32, pinned=on_gpu), arguments.steps, arguments.rounds)
    compare(job, device, arguments.progress_bar)
    time_saves(job, device, arguments.progress_bar)

    if not on_gpu or not find_spec("torchvision"):
        print("\nResNet-50: not run, as it needs a GPU and torchvision.")
        return
    from torchvision.models import resnet50

    torch.backends.cudnn.benchmark = True
    network = resnet50().to(memory_format=torch.channels_last)
    batch = batch_of(256, 3, 224, 224, pinned=True)
    job = Job("ResNet-50", network, batch, 50, max(arguments.rounds // 5, 1), "bf16-mixed")
    compare(job, device, arguments.progress_bar)


if __name__ == "__main__":
    main()
