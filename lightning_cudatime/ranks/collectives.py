"""The few collectives that the timer runs, over torch.distributed's default group."""

from typing import Any

import torch
import torch.distributed as dist


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def backend() -> str | None:
    return dist.get_backend_config() if has_process_group() else None


class Collectives:
    """Every rank must make the same calls. Tensors come and go on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def broadcast(self, own: Any) -> Any:
        """Rank 0's."""
        objects = [own]
        dist.broadcast_object_list(objects, device=self._backends_device())
        return objects[0]

    def holds_on_any(self, condition: bool) -> bool:
        return bool(self.all_reduce(torch.tensor([int(condition)], device="cpu"), "MAX"))

    @torch.inference_mode(False)  # Gloo's threads cannot write to inference tensors.
    def all_reduce(self, tensor: torch.Tensor, operation: str) -> torch.Tensor:
        tensor = tensor.to(self._backends_device(), copy=True)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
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
        rows = own.new_empty(dist.get_world_size() * len(row))
        # Torch 2.13 has renamed it.
        (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(rows, own)
        gathered, start, columns = rows.cpu().numpy().data, 0, []
        for width in widths:
            columns.append([gathered[at : at + width] for at in range(start, len(rows), len(row))])
            start += width
        return columns

    def _backends_device(self) -> torch.device:
        return torch.device("cpu") if "gloo" in dist.get_backend() else self._device
