"""GPU-accurate iteration timing for PyTorch Lightning."""

from lightning_cudatime.callback import CudaIterationTimer

__all__ = ["CudaIterationTimer"]
