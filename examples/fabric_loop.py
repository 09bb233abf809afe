"""Times a Fabric loop with validation, and logs each epoch's figures.

torchrun --standalone --nproc-per-node 2 examples/fabric_loop.py
"""

import os

import torch
from lightning_fabric import Fabric  # Or lightning.fabric
from lightning_fabric.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudatime import LoopTimer


def loader_of(samples: int) -> DataLoader:
    points = torch.randn(samples, 256)
    return DataLoader(TensorDataset(points, points[:, :10].argmax(1)), batch_size=128)


def main() -> None:
    fabric = Fabric(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        loggers=CSVLogger("lightning_logs", name="fabric", flush_logs_every_n_steps=1),
    )
    fabric.launch()
    fabric.seed_everything(0)
    network = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))
    model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters()))
    # If the loaders moved their batches, the transfer would be part of data_time.
    loaders = fabric.setup_dataloaders(loader_of(8192), loader_of(1024), move_to_device=False)

    with LoopTimer(model, dirpath="lightning_logs/fabric") as timer:
        training, validation = timer.wrap(loaders[0]), timer.wrap(loaders[1], "validation")
        for epoch in range(2):
            for batch in training:
                with timer.phase("transfer"):
                    inputs, labels = fabric.to_device(batch)
                with timer.phase("forward"):
                    loss = nn.functional.cross_entropy(model(inputs), labels)
                with timer.phase("backward"):
                    fabric.backward(loss)
                with timer.phase("optimizer"):
                    optimizer.step()
                    optimizer.zero_grad()

            correct = 0
            for batch in validation:
                with timer.phase("transfer"):
                    inputs, labels = fabric.to_device(batch)
                with timer.phase("forward"), torch.no_grad():
                    correct += (model(inputs).argmax(1) == labels).sum()
            correct = fabric.all_reduce(correct, reduce_op="sum")
            fabric.log_dict({"correct": correct, **timer.finish_epoch()}, step=epoch)


if __name__ == "__main__":
    main()
