"""Imports other libraries so that the job notices nothing."""

import logging
import random
import sys
from importlib import import_module
from types import ModuleType

# Each of Lightning's packages, once imported, has all their messages go through its own logger.
MESSAGES = "lightning_utilities.core.rank_zero"


def import_quietly(name: str) -> ModuleType:
    """As they are imported, rich draws from `random`, and Lightning sets its loggers' levels."""
    loggers = list(logging.root.manager.loggerDict.values())
    levels = {log: log.level for log in loggers if isinstance(log, logging.Logger) and log.level}
    state, messages = random.getstate(), getattr(sys.modules.get(MESSAGES), "log", None)
    try:
        return import_module(name)
    finally:
        random.setstate(state)
        if messages and messages.name != MESSAGES:
            sys.modules[MESSAGES].log = messages  # type: ignore[attr-defined]
        for log, level in levels.items():
            if log.level != level:
                log.setLevel(level)
