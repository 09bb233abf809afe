"""The timer for Hugging Face's Trainer."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from lightning_cudatime.imports import import_quietly

if not (find_spec("transformers") and find_spec("accelerate")):
    raise ImportError(
        "CudaIterationCallback needs transformers and accelerate: "
        "pip install 'lightning-cudatime[transformers]'"
    )

if TYPE_CHECKING:
    from lightning_cudatime.integrations.transformers.callback import CudaIterationCallback
else:
    CudaIterationCallback = import_quietly(f"{__name__}.callback").CudaIterationCallback

__all__ = ["CudaIterationCallback"]
