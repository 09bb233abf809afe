"""GPU-accurate iteration timing for PyTorch Lightning, Fabric and plain loops."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_cudatime.imports import import_quietly

__all__ = ["CudaIterationTimer", "Finding", "LoopTimer", "Summary", "load", "region"]
__version__ = "0.2.0"

if find_spec(f"{__name__}._core") is None and Path(__file__).parent.with_name("csrc").exists():
    raise ImportError(
        f"{__path__[0]} is a source folder without the built core, and hides any installed copy. "
        "Start Python in another folder, or build this one with `pip install --editable .`"
    )

if TYPE_CHECKING:
    from lightning_cudatime.callback import CudaIterationTimer
    from lightning_cudatime.measure.regions import region
    from lightning_cudatime.model.schema import Finding, Summary
    from lightning_cudatime.storage.loading import load
    from lightning_cudatime.timer import LoopTimer
else:
    # On first use: torch takes seconds to import, and reading a run does not need it.
    _MODULE_OF = {
        "CudaIterationTimer": "callback",
        "Finding": "model.schema",
        "LoopTimer": "timer",
        "Summary": "model.schema",
        "load": "storage.loading",
        "region": "measure.regions",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_quietly(f"{__name__}.{_MODULE_OF[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
