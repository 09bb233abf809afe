"""GPU-accurate iteration timing for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING

from lightning_cudatime.summary import Summary

__all__ = ["CudaIterationTimer", "Summary", "region"]

if TYPE_CHECKING:
    from lightning_cudatime.callback import CudaIterationTimer
    from lightning_cudatime.regions import region
else:
    # These import torch, which takes seconds and is not needed for reading a summary.
    _MODULE_OF = {"CudaIterationTimer": "callback", "region": "regions"}

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
