"""Imports other libraries so that the job notices nothing."""

import logging
import random
from importlib import import_module
from types import ModuleType


def import_quietly(name: str) -> ModuleType:
    """As they are imported, rich draws from `random`, and Lightning sets its loggers' levels."""
    loggers = list(logging.root.manager.loggerDict.values())
    levels = {log: log.level for log in loggers if isinstance(log, logging.Logger) and log.level}
    state = random.getstate()
    try:
        return import_module(name)
    finally:
        random.setstate(state)
        for log, level in levels.items():
            if log.level != level:
                log.setLevel(level)
