"""How much a Trainer's process grows from 100,000 iterations to a million, with the timer on."""

import argparse
import gc
import os
import tempfile

import psutil
import pytorch_lightning as pl
from pytorch_lightning.loggers import CSVLogger

from lightning_cudatime import CudaIterationTimer, load, region


class Idle(pl.LightningModule):
    """Its step does nothing, so that a million take minutes."""

    def __init__(self, iterations: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.tenth = iterations // 10
        self.sizes: list[float] = []

    def training_step(self, batch: int, batch_idx: int) -> None:
        with region("step"):
            if (batch_idx + 1) % self.tenth == 0:
                gc.collect()
                self.sizes.append(psutil.Process().memory_info().rss / 2**20)
                print(f"{batch_idx + 1:>12,} iterations: {self.sizes[-1]:.2f} MiB", flush=True)

    def configure_optimizers(self) -> None:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=1_000_000)
    if (iterations := parser.parse_args().iterations) < 10:
        parser.error(f"--iterations must be at least 10, not {iterations}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        trainer = pl.Trainer(
            devices=1,
            max_epochs=1,
            callbacks=[CudaIterationTimer(print_summary=False)],
            logger=CSVLogger(folder),
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(model := Idle(iterations), range(iterations))
        run = load(folder)
        train, in_series = run.stages["train"], sum(run.series["iterations"])
    print(f"Growth after the first tenth: {model.sizes[-1] - model.sizes[0]:+.2f} MiB")
    print(f"Measured {train.iterations:,}, dropped {train.dropped:,}, in the series {in_series:,}")


if __name__ == "__main__":
    main()
