"""What can be read directly of how a job is set up: its switches, and its model's tensors."""

from __future__ import annotations

import os
import tracemalloc
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_cudatime.measure.sampler import another_profiler_is_on
from lightning_cudatime.model.schema import Parameters
from lightning_cudatime.words import as_unicode

_LONGEST_CHAIN = 1000


def switches(
    device: torch.device, parameters: Parameters | None, *, is_sampling: bool
) -> list[str]:
    """Those that slow a job down and are on. A Trainer sets its own only inside the loop."""
    on_gpu, is_distributed = device.type == "cuda", dist.is_available() and dist.is_initialized()
    found = {
        "detect_anomaly": torch.is_anomaly_enabled(),
        "CUDA_LAUNCH_BLOCKING": on_gpu and _is_set("CUDA_LAUNCH_BLOCKING"),
        "PYTORCH_NO_CUDA_MEMORY_CACHING": on_gpu and _is_set("PYTORCH_NO_CUDA_MEMORY_CACHING"),
        "TORCH_DISTRIBUTED_DEBUG": is_distributed
        and os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL",
        "tracemalloc": tracemalloc.is_tracing(),
        "float64": parameters and 2 * parameters.doubles > parameters.elements,
        "profiler": not is_sampling and another_profiler_is_on(),
    }
    return [name for name, is_on in found.items() if is_on]


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip() not in ("", "0")


def parameters_of(model: object, optimizers: Sequence[Optimizer]) -> Parameters | None:
    """Those that the optimizers have or, where those are not known, all that take a gradient."""
    if not isinstance(model, nn.Module):
        return None
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    tensors = [it for group in groups for it in group["params"]] or model.parameters()
    trained = {it: it.numel() for it in tensors if it.requires_grad and not is_lazy(it)}
    tables = {
        part.weight: name
        for name, part in model.named_modules()
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and not part.sparse
    }
    # A table that is also the output layer gets a gradient in every row.
    for part in model.modules():
        if isinstance(part, nn.Linear):
            tables.pop(getattr(part, "weight", None), None)  # type: ignore[arg-type]
    sizes = {name: trained.get(weight, 0) for weight, name in tables.items()}
    largest = max(sizes, key=sizes.__getitem__, default=None)
    return Parameters(
        tensors=len(trained),
        elements=sum(trained.values()),
        doubles=sum(count for it, count in trained.items() if it.dtype == torch.float64),
        embedded=sum(sizes.values()),
        largest_table=largest and as_unicode(largest),
    )


def container_lengths(model: object) -> dict[str, int]:
    """Of the lists and the like that the model or a child holds, and of their tensors' graphs."""
    lengths = {}
    for owner in [model, *model.children()] if isinstance(model, nn.Module) else []:
        for name, value in list(vars(owner).items()):
            label = as_unicode(f"{type(owner).__name__}.{name}")
            if type(value) in (list, dict, set, deque):
                lengths[label] = len(value)
            elif isinstance(value, torch.Tensor) and value.grad_fn:
                lengths[f"{label}.grad_fn"] = _chain_length(value.grad_fn)
    return lengths


def _chain_length(node: Any) -> int:
    """Of operations like the last, as in a running sum of losses that were not detached."""
    length, kind = 0, type(node)
    while node and length < _LONGEST_CHAIN:
        node = next((earlier for earlier, _ in node.next_functions if type(earlier) is kind), None)
        length += 1
    return length
