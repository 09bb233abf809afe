"""Lightning comes as two packages, and each rejects the other's callbacks. This serves both."""

import logging
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

_NAMES = "pytorch_lightning", "lightning.pytorch"
# Both packages send their messages through this module's `log`, and each import makes that its own.
_MESSAGES = "lightning_utilities.core.rank_zero"


def _import_installed() -> list[ModuleType]:
    is_chosen = any(name in sys.modules for name in _NAMES)
    users_log = getattr(sys.modules.get(_MESSAGES), "log", None) if is_chosen else None
    packages, errors = [], []
    for name in _NAMES:
        try:
            packages.append(import_module(name))
        except ImportError as error:
            errors.append(f"{name}: {error}")
    if not packages:
        raise ImportError(f"lightning-cudatime needs PyTorch Lightning ({'; '.join(errors)}).")
    messages = import_module(_MESSAGES)
    if users_log:
        messages.log = users_log  # type: ignore[attr-defined]
    elif len(packages) > 1:  # The job may yet use the first, and turn its messages off.
        first = logging.getLogger(_NAMES[0])
        messages.log.addFilter(lambda record: first.isEnabledFor(record.levelno))
    return packages


_PACKAGES = _import_installed()

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
else:

    class Callback(*(package.Callback for package in _PACKAGES)):
        pass


def package_of(trainer: object) -> ModuleType:
    return next(package for package in _PACKAGES if isinstance(trainer, package.Trainer))
