"""A small image classifier that waits for its loader. docs/guide.md finds that and mends it.

python examples/slow_loader.py runs/before
python examples/slow_loader.py runs/after --workers 1
"""

from argparse import ArgumentParser

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_cudatime import CudaIterationTimer

Batch = tuple[torch.Tensor, torch.Tensor]


class Photos(Dataset[tuple[torch.Tensor, int]]):
    """Each sample is made at full size and then shrunk, as a decoded photo is."""

    def __len__(self) -> int:
        return 6400

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        photo = torch.rand(1, 3, 192, 192) + (label := index % 10) / 10
        return nn.functional.interpolate(photo, 32, mode="bilinear", antialias=True)[0], label


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
        )

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("dirpath", help="the run folder")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--batches", type=int, default=200)
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # Which leaves a core for a worker, even on a small machine
    trainer = pl.Trainer(
        callbacks=[CudaIterationTimer(dirpath=arguments.dirpath)],
        devices=1,
        max_epochs=1,
        limit_train_batches=arguments.batches,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(), DataLoader(Photos(), batch_size=32, num_workers=arguments.workers))


if __name__ == "__main__":
    main()
