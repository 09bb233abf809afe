"""The ranks of one run, and the few collectives that the timer runs over them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class Group:
    """Every rank must make the same calls. Tensors come and go on the CPU."""

    rank: int
    size: int
    device: torch.device
    process_group: dist.ProcessGroup | None = None  # None is torch's default group.

    @property
    def has_peers(self) -> bool:
        """Other ranks that can be reached. A strategy need not use torch.distributed."""
        return self.size > 1 and has_process_group()

    def backend(self) -> str | None:
        return dist.get_backend_config(self.process_group) if self.has_peers else None

    def broadcast(self, own: Any) -> Any:
        """Rank 0's."""
        objects, group = [own], self.process_group
        if self.has_peers:
            source = 0 if group is None else dist.get_global_rank(group, 0)
            dist.broadcast_object_list(objects, source, group, self._backends_device())
        return objects[0]

    def holds_on_any(self, condition: bool) -> bool:
        return bool(self.all_reduce(torch.tensor([int(condition)], device="cpu"), "MAX"))

    @torch.inference_mode(False)  # Gloo's threads cannot write to inference tensors.
    def all_reduce(self, tensor: torch.Tensor, operation: str) -> torch.Tensor:
        tensor = tensor.to(self._backends_device(), copy=True)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), self.process_group)
        return tensor.cpu()

    @torch.inference_mode(False)
    def all_gather(self, *parts: bytes) -> list[list[memoryview]]:
        """For each part, every rank's, padded with spaces, as JSON may be.

        `all_gather_object` makes two tensors a rank and unpickles each, which is slow for many.
        """
        lengths = torch.tensor([len(part) for part in parts], device="cpu")
        widths = self.all_reduce(lengths, "MAX").clamp(min=1).tolist()
        row = bytearray().join(map(bytes.ljust, parts, widths))
        own = torch.frombuffer(row, dtype=torch.uint8).to(self._backends_device())
        rows = own.new_empty(self.size * len(row))
        # Torch 2.13 has renamed it.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(rows, own, self.process_group)
        gathered, start, columns = rows.cpu().numpy().data, 0, []
        for width in widths:
            columns.append([gathered[at : at + width] for at in range(start, len(rows), len(row))])
            start += width
        return columns

    def _backends_device(self) -> torch.device:
        is_gloo = "gloo" in dist.get_backend(self.process_group)
        return torch.device("cpu") if is_gloo else self.device
