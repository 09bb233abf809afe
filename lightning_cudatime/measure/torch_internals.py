"""What the timer needs of torch beyond its public names."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.utils.data import _utils, dataloader

from lightning_cudatime.private_names import IF_PRESENT


def current_stream_getter(device_index: int) -> Callable[[], int]:
    """Returns a function that gives the handle of this thread's current stream on the device."""
    # 0.08 us a call on an H200, against 4.6 for the public way.
    if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        torch.cuda.init()  # type: ignore[no-untyped-call]
        return partial(raw_stream, device_index)
    return lambda: torch.cuda.current_stream(device_index).cuda_stream


class Prefetched(NamedTuple):
    """Whether each worker has a batch there. None pile up behind what cannot keep up."""

    is_ready: bool
    awaits_pinning: bool


def prefetched(iterators: Iterable[Any]) -> Prefetched | None:
    with IF_PRESENT:
        try:
            queues = [
                [
                    queue.qsize() >= it._num_workers
                    for queue in (it._data_queue, it._worker_result_queue)
                ]
                for it in iterators
                if isinstance(it, dataloader._MultiProcessingDataLoaderIter) and _is_in_flow(it)
            ]
        except NotImplementedError:  # On macOS
            return None
        if queues:  # Without pinning, the two queues are one.
            is_ready = all(ready for ready, _ in queues)
            return Prefetched(is_ready, not is_ready and all(map(any, queues)))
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


def flight_records() -> list[bytes]:
    """As JSON: gloo's, and NCCL's. A build or a release may lack either."""
    module = getattr(torch._C, "_distributed_c10d", None)
    dumps = (
        getattr(module, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")
    )
    return [dump() for dump in dumps if dump]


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


def is_profiling() -> bool:
    with IF_PRESENT:
        return torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
    return False


def is_profiler_warming_up() -> bool:
    """Whether a torch.profiler has been prepared and has not stopped. It is not on until later."""
    kind = torch.autograd.profiler.profile
    profilers = (it for it in gc.get_referrers(kind) if type(it) is kind)
    return any(
        vars(it).get("entered") and vars(it).get("kineto_results") is None for it in profilers
    )


def before_another_profiler(until: ExitStack, give_way: Callable[[], object]) -> None:
    """A process can have only one, and the second would raise or crash."""

    def wrap(kind: Any, name: str, start: Callable[[Any], Any]) -> None:
        def start_alone(profiler: object) -> Any:
            give_way()
            return start(profiler)

        setattr(kind, name, start_alone)
        until.callback(setattr, kind, name, start)

    module, legacy = torch.autograd.profiler, import_module("torch.autograd.profiler_legacy")
    for kind in (module.emit_nvtx, module.emit_itt, legacy.profile):
        wrap(kind, "__enter__", kind.__enter__)
    with IF_PRESENT:
        wrap(module.profile, "_prepare_trace", module.profile._prepare_trace)


def stop_profiler(profiler: Any, *, waits_for_device: bool) -> None:
    if not waits_for_device:
        profiler.profiler.use_cuda, profiler.profiler.use_device = False, None
    profiler.stop_trace()


def stop_recording_operators() -> None:
    """On this thread."""
    with IF_PRESENT:
        torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]


def operations_recorded() -> int:
    """By autograd, on this thread so far."""
    with IF_PRESENT:
        return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    return 0


def compilations() -> list[Any]:
    """torch.compile's last records. Its modules take a second to import, so that is left to it."""
    read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    return list(read())


def worker_loop() -> Any:
    """The function that each DataLoader worker runs."""
    with IF_PRESENT:
        return _utils.worker._worker_loop
    return None


def replace_worker_loop(old: object, new: Any) -> None:
    """Not if another library has put its own there since."""
    if worker_loop() is old:
        _utils.worker._worker_loop = new
