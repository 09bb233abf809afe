"""Lightning comes as two packages, and each rejects the other's callbacks. This serves both."""

import logging
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from lightning_cudatime.imports import MESSAGES

_NAMES = "pytorch_lightning", "lightning.pytorch"


def _import_installed() -> list[ModuleType]:
    is_chosen = any(name in sys.modules for name in _NAMES)
    packages, errors = [], []
    for name in _NAMES:
        try:
            packages.append(import_module(name))
        except ImportError as error:
            errors.append(f"{name}: {error}")
    if not packages:
        raise ImportError(f"lightning-cudatime needs PyTorch Lightning ({'; '.join(errors)}).")
    if len(packages) > 1 and not is_chosen:  # The job may yet use the first, and silence it.
        first = logging.getLogger(_NAMES[0])
        import_module(MESSAGES).log.addFilter(lambda record: first.isEnabledFor(record.levelno))
    return packages


_PACKAGES = _import_installed()

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
else:

    class Callback(*(package.Callback for package in _PACKAGES)):
        pass


def package_of(trainer: object) -> ModuleType:
    return next(package for package in _PACKAGES if isinstance(trainer, package.Trainer))
