"""The jobs that the cost of a timer is measured on. Their loaders cost next to nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from planted import quieten

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[bool], tuple[nn.Module, Batch]]  # Told whether to make a toy
    precision: str = "32-true"
    steps_in_an_epoch: int = 10**7
    is_large: bool = False  # Over 10 GiB on the GPU
    is_toy: bool = False


def _batch(inputs: torch.Tensor) -> Batch:
    return {"image": inputs, "label": torch.randint(10, (len(inputs),))}


def _mlp(_is_toy: bool) -> tuple[nn.Module, Batch]:
    network = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    return network, _batch(torch.randn(16, 32))


def _resnet(is_toy: bool) -> tuple[nn.Module, Batch]:
    from torchvision.models import resnet50

    torch.backends.cudnn.benchmark = True
    images = torch.randn((2, 3, 32, 32) if is_toy else (256, 3, 224, 224))
    return resnet50().to(memory_format=torch.channels_last), _batch(images)


def _transformer(is_toy: bool) -> tuple[nn.Module, Batch]:
    width, length, size = (24, 4, 2) if is_toy else (768, 512, 48)
    layer = nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True)
    network = nn.Sequential(
        nn.Embedding(32_768, width),
        nn.TransformerEncoder(layer, num_layers=12),
        nn.Flatten(),
        nn.Linear(width * length, 10),
    )
    return network, _batch(torch.randint(32_768, (size, length)))


MLP = Workload("Tiny MLP", _mlp)
SHORT_EPOCHS = Workload("Tiny MLP in epochs of 100 steps", _mlp, steps_in_an_epoch=100)
RESNET = Workload("ResNet-50", _resnet, "bf16-mixed", is_large=True)
TRANSFORMER = Workload("12-layer transformer", _transformer, "bf16-mixed", is_large=True)


class _Classifier(pl.LightningModule):
    def __init__(self, network: nn.Module, before_step: Callable[[], bool]) -> None:
        super().__init__()
        self.network = network
        self.before_step = before_step

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.network(inputs)

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        if not self.before_step():
            self.trainer.should_stop = True
        return nn.functional.cross_entropy(self(batch["image"]), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


@dataclass(frozen=True)
class _Repeated:
    batch: Batch
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Batch:
        return self.batch


def train(workload: Workload, before_step: Callable[[], bool], **settings: Any) -> None:
    """Logs to the current folder. The step for which `before_step` returns False is the last."""
    quieten()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network, batch = workload.make(workload.is_toy)
    if on_gpu := torch.cuda.is_available():
        batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
    trainer = pl.Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        precision="32-true" if workload.is_toy else workload.precision,
        max_epochs=-1,
        logger=CSVLogger("."),
        enable_checkpointing=False,
        enable_model_summary=False,
        **{"devices": 1, "enable_progress_bar": False, **settings},
    )
    batches = _Repeated(batch, workload.steps_in_an_epoch)
    loader = DataLoader(batches, batch_size=None, collate_fn=dict)
    trainer.fit(_Classifier(network, before_step), loader)
