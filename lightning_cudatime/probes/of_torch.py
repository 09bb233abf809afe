"""What the timer needs of torch beyond its public names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from lightning_cudatime.probes.removed import IF_PRESENT
from lightning_cudatime.probes.taps import CallTap, Tap, Watch


def current_stream_getter(device_index: int) -> Callable[[], int]:
    """Returns a function that gives the handle of this thread's current stream on the device."""
    # 0.08 us a call on an H200, against 4.6 for the public way.
    if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        torch.cuda.init()  # type: ignore[no-untyped-call]
        return partial(raw_stream, device_index)
    return lambda: torch.cuda.current_stream(device_index).cuda_stream


def ddp_wrappers(model: torch.nn.Module) -> list[DistributedDataParallel]:
    """Fabric and torch.compile put wrappers of their own around them."""
    return [part for part in model.modules() if isinstance(part, DistributedDataParallel)]


def tap_buffer_broadcast(model: DistributedDataParallel, watch: Watch) -> Iterator[Tap]:
    with IF_PRESENT:
        yield CallTap(model, "_sync_buffers", watch)


class Stock(NamedTuple):
    """Whether each worker has a batch there. Behind what cannot keep up, no stock builds up."""

    is_ready: bool
    awaits_pinning: bool


def stock_of(iterators: Iterable[Any]) -> Stock | None:
    with IF_PRESENT:
        try:
            stocks = [
                [
                    queue.qsize() >= it._num_workers
                    for queue in (it._data_queue, it._worker_result_queue)
                ]
                for it in iterators
                if isinstance(it, dataloader._MultiProcessingDataLoaderIter) and _is_in_flow(it)
            ]
        except NotImplementedError:  # On macOS
            return None
        if stocks:  # Without pinning, the two queues are one.
            is_ready = all(ready for ready, _ in stocks)
            return Stock(is_ready, not is_ready and all(map(any, stocks)))
    return None


def _is_in_flow(iterator: Any) -> bool:
    """Not while the first batches are made, nor once the last have been ordered."""
    received, ahead = iterator._rcvd_idx, iterator._prefetch_factor
    ordered = iterator._send_idx - received
    return bool(ahead > 1 and received >= ordered >= ahead * iterator._num_workers)


def own_store_connection() -> Any:
    """To the store that the ranks found each other through. Older torch can only share its own."""
    with IF_PRESENT:
        store = torch.distributed.distributed_c10d._get_default_store()
        return store.clone() if hasattr(store, "clone") else store
    return None


def is_batched(optimizer: torch.optim.Optimizer) -> bool | None:
    """Whether it updates many parameters in one kernel. On a GPU, torch's own do by default."""
    groups = optimizer.param_groups
    if not all("foreach" in group or group.get("fused") for group in groups):
        return None
    return all(group.get("fused") or group["foreach"] is not False for group in groups)


def scaler_syncs(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """It reads on the host whether a gradient has overflowed, unless the optimizer checks that."""
    is_on = scaler is not None and scaler.is_enabled()
    return is_on and not any(group.get("fused") for group in optimizer.param_groups)


def is_in_backward() -> bool:
    """Whether autograd is running this thread, as it does with one for each GPU."""
    with IF_PRESENT:
        return torch._C._current_graph_task_id() != -1
    return False


def keep_uncompiled(function: Callable[..., object]) -> None:
    """torch.compile would take it for new code to compile when it runs after a graph break.

    Unlike `torch.compiler.disable`, this breaks no graph where the function is traced through.
    """
    with IF_PRESENT:
        import_module("torch._dynamo.eval_frame").skip_code(function.__code__)
