"""Lightning comes as two packages, and each rejects the other's callbacks. This serves both."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING


def _import_installed() -> list[ModuleType]:
    packages, errors = [], []
    for name in ("pytorch_lightning", "lightning.pytorch"):
        try:
            packages.append(import_module(name))
        except ImportError as error:
            errors.append(f"{name}: {error}")
    if not packages:
        raise ImportError(f"lightning-cudatime needs PyTorch Lightning ({'; '.join(errors)}).")
    return packages


_PACKAGES = _import_installed()

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
else:

    class Callback(*(package.Callback for package in _PACKAGES)):
        pass


def package_of(trainer: object) -> ModuleType:
    return next(package for package in _PACKAGES if isinstance(trainer, package.Trainer))
