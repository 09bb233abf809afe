"""Trains a small transformer on the bytes of Python's standard library, and prints its timings.

torchrun --standalone --nproc-per-node 2 examples/byte_transformer.py
"""

import os
import sysconfig
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_cudatime import CudaIterationTimer, region

CONTEXT = 64
WIDTH = 96
BYTE_VALUES = 256


class ByteTransformer(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(WIDTH, BYTE_VALUES)

    def next_byte_loss(self, text: torch.Tensor) -> torch.Tensor:
        text = text.long()
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, self.device)
        hidden = self.embedding(text[:, :-1]) + self.positions
        with region("blocks"):
            hidden = self.blocks(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).mT, text[:, 1:])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.next_byte_loss(batch)

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("validation/loss", self.next_byte_loss(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def standard_library_loaders() -> tuple[DataLoader, DataLoader]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    samples = text.unfold(0, CONTEXT + 1, CONTEXT)
    held_out = len(samples) // 10
    settings = {"batch_size": 16, "pin_memory": torch.cuda.is_available()}
    return (
        DataLoader(samples[held_out:], shuffle=True, **settings),
        DataLoader(samples[:held_out], **settings),
    )


def main() -> None:
    pl.seed_everything(0)
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    trainer = pl.Trainer(
        callbacks=[CudaIterationTimer(length_fn=lambda batch: len(batch) * CONTEXT)],
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=devices,
        num_nodes=int(os.environ.get("WORLD_SIZE", "1")) // devices,
        strategy="ddp",
        max_epochs=2,
        limit_train_batches=150,
        limit_val_batches=20,
        logger=CSVLogger("."),
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(ByteTransformer(), *standard_library_loaders())


if __name__ == "__main__":
    main()
