"""Lets tensors on the CPU stand for those on the card, and for batches of any size."""

from typing import Any

import torch

from simulator.virtual_time import CudaWorld, Patcher


def sync_on_item(world: CudaWorld, patch: Patcher) -> None:
    """Lightning's own code then waits where it really does: for values in the progress bar and in
    a logger's row, in the gradient scaler, and after its broadcast between steps."""
    item = torch.Tensor.item

    def read_from_device(tensor: torch.Tensor) -> Any:
        world.sync_stream()
        return item(tensor)

    patch.setattr(torch.Tensor, "item", read_from_device)


class Pinned(torch.Tensor):
    def is_pinned(self) -> bool:
        return True


def batch_of(size: int, *, pinned: bool) -> torch.Tensor:
    """It weighs `size` bytes, and takes no memory."""
    batch = torch.zeros((), dtype=torch.uint8).expand(1, size)
    return batch.as_subclass(Pinned) if pinned else batch
