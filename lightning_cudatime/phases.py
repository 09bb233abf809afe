"""The parts that an iteration is cut into, and the names that they are logged under."""

from enum import Enum, auto
from typing import Final, Literal, NamedTuple

Stage = Literal["train", "validation", "test", "predict"]

# The index of a loader, or None where Lightning gives none because the stage has only one.
Loader = int | None

SeriesKey = tuple[str, Loader]  # A stage and one of its loaders

Quantity = Literal["samples", "tokens", "flops"]  # Of work

SECONDS_PER_NANOSECOND: Final = 1e-9


class Logged(Enum):
    IN_FULL = auto()
    AS_MEAN = auto()
    NEVER = auto()  # Only the summary has it.


class Phase(NamedTuple):
    name: str
    parent: int  # The column that it is part of
    logged: Logged


PHASES: Final[list[Phase]] = []  # By column


def _column(name: str, parent: int, logged: Logged = Logged.IN_FULL) -> int:
    PHASES.append(Phase(name, parent, logged))
    return len(PHASES) - 1


ITERATION: Final = _column("iter_time", 0)
DATA: Final = _column("data_time", ITERATION)
LOADER_START: Final = _column("loader_start_time", DATA, Logged.NEVER)
TRANSFER: Final = _column("transfer_time", ITERATION)
AUGMENT: Final = _column("augment_time", ITERATION)
COMPUTE: Final = _column("compute_time", ITERATION)
FORWARD: Final = _column("forward_time", COMPUTE, Logged.AS_MEAN)
BACKWARD: Final = _column("backward_time", COMPUTE, Logged.AS_MEAN)
OPTIMIZER: Final = _column("optimizer_time", COMPUTE, Logged.AS_MEAN)
SYNC: Final = _column("sync_time", ITERATION)
GRADIENT_SYNC: Final = _column("gradient_sync_time", SYNC, Logged.NEVER)
BUFFER_SYNC: Final = _column("buffer_sync_time", SYNC, Logged.NEVER)
STEP_SYNC: Final = _column("step_sync_time", SYNC, Logged.NEVER)
OTHER: Final = _column("other_time", ITERATION)
BEFORE_STEP: Final = _column("before_step_time", OTHER, Logged.NEVER)
AFTER_STEP: Final = _column("after_step_time", OTHER, Logged.NEVER)

NAMES: Final = tuple(phase.name for phase in PHASES)
PARENTS: Final = tuple(phase.parent for phase in PHASES)
WHOLE: Final = NAMES[ITERATION]

# The columns that the progress bar shows, and that can be monitored in mid-epoch.
HEADLINE: Final = (ITERATION, DATA)

# Users' regions take the columns after the phases', under names with this prefix.
REGION_PREFIX: Final = "region/"
MOST_REGIONS: Final = 256

_LOGGED: Final = {phase.name: phase.logged for phase in PHASES}


def is_logged(name: str, reduction: str) -> bool:
    logged = _LOGGED.get(name, Logged.IN_FULL)
    return logged is Logged.IN_FULL or (logged is Logged.AS_MEAN and reduction == "mean")


def logged_name(name: str) -> str:
    """For a phase that only the summary has, that of the one which it is part of."""
    if _LOGGED.get(name) is not Logged.NEVER:
        return name
    return NAMES[PARENTS[NAMES.index(name)]]


def key(stage: str, name: str, loader: Loader = None) -> str:
    return f"{stage}/{name}" if loader is None else f"{stage}/{name}/dataloader_idx_{loader}"
