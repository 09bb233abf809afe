"""The timers that are compared, each with its defaults. Each gives its arguments for a Trainer."""

import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.profilers import PassThroughProfiler

from host_timer import HostTimer
from lightning_cudatime import CudaIterationTimer

Settings = dict[str, Any]

NO_TIMER, OURS = "no timer", "CudaIterationTimer"
NO_PROFILER = "no timer or profiler"


class _Skipped(dict[str, nullcontext[str]]):
    def __missing__(self, action: str) -> nullcontext[str]:
        return self.setdefault(action, nullcontext(action))


def _without_profiler() -> AbstractContextManager[Settings]:
    """Skips Lightning's idle profiler as our timer does, so that the saving can be taken out."""
    profiler = PassThroughProfiler()
    profiler.profile = _Skipped().__getitem__
    return nullcontext({"profiler": profiler})


@contextmanager
def _traceml() -> Iterator[Settings]:
    """Its aggregator is a process of its own, on loopback, whose time is not counted."""
    import traceml_ai
    from traceml_ai.integrations.lightning import TraceMLCallback

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [Path(sys.executable).with_name("traceml"), "serve", "--mode=summary"]
    serve += ["--aggregator-bind-host=127.0.0.1", f"--aggregator-port={port}"]
    aggregator = subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        # As its own `init` for Lightning has it, but that one would train on untimed if it failed.
        traceml_ai.init(
            mode="selective",
            patch_dataloader=True,
            patch_h2d=True,
            aggregator_host="127.0.0.1",
            aggregator_port=port,
            connect_timeout_sec=300,
            on_missing_aggregator="raise",
        )
        yield {"callbacks": [TraceMLCallback()]}
    finally:
        aggregator.kill()
        aggregator.wait()


TIMERS: dict[str, Callable[[], AbstractContextManager[Settings]]] = {
    NO_TIMER: lambda: nullcontext({}),
    "no timer again": lambda: nullcontext({}),  # Shows what the method itself is off by.
    NO_PROFILER: _without_profiler,
    "empty callback": lambda: nullcontext({"callbacks": [Callback()]}),
    "host timer": lambda: nullcontext({"callbacks": [HostTimer()]}),
    "SimpleProfiler": lambda: nullcontext({"profiler": "simple"}),
    "TraceML": _traceml,
    OURS: lambda: nullcontext({"callbacks": [CudaIterationTimer()]}),
}
if not find_spec("traceml_ai"):
    del TIMERS["TraceML"]
