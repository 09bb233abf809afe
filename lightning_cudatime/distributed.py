"""Reduces an epoch over all ranks, in three collectives whatever each rank has seen."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from lightning_cudatime import _core
from lightning_cudatime.phases import Loader
from lightning_cudatime.statistics import EpochTable


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def reduce_epoch(epochs: Mapping[Loader, _core.Epoch], device: torch.device) -> EpochTable:
    """Every rank must call this, also one without iterations. All get the same result."""
    carrier = torch.device("cpu") if "gloo" in dist.get_backend() else device

    def reduced(tensor: torch.Tensor, operation: dist.ReduceOp.RedOpType) -> torch.Tensor:
        tensor = tensor.to(carrier)
        dist.all_reduce(tensor, operation)
        return tensor.cpu()

    # A rank does not know of a loader that gave it no batch, so first agree on the table's size.
    slots = int(reduced(torch.tensor([EpochTable.slots_for(epochs)]), dist.ReduceOp.MAX))
    own = EpochTable.of(epochs, slots)
    if slots == 0:
        return own
    return EpochTable(
        reduced(own.additive, dist.ReduceOp.SUM), reduced(own.extreme, dist.ReduceOp.MAX)
    )
