"""The parts that an iteration is cut into."""

from enum import Enum, auto
from typing import Final, Literal, NamedTuple, get_args

Stage = Literal["train", "validation", "test", "predict"]
STAGES: Final[tuple[Stage, ...]] = get_args(Stage)
EVALUATIONS: Final = {"validate": "validation", "test": "test", "predict": "predict"}  # By method

# The index of a loader, or None where Lightning gives none because the stage has only one.
Loader = int | None
SeriesKey = tuple[str, Loader]  # A stage and one of its loaders

SECONDS: Final = 1e-9  # In a nanosecond


class Shown(Enum):
    """Where a phase appears. Each has it in the places below it, too."""

    ALL_KEYS = auto()
    MEAN_KEY = auto()
    TABLE = auto()
    SUMMARY = auto()


class Phase(NamedTuple):
    parent: str
    shown: Shown
    order: int | None  # In which an iteration passes through it. None if it is only a sum.
    colour: str | None  # On the page, where work is blue and what holds it up is not


PHASES: Final[dict[str, Phase]] = {}


def _phase(
    name: str, parent: str, shown: Shown, order: int | None = None, colour: str | None = None
) -> str:
    PHASES[name] = Phase(parent, shown, order, colour)
    return name


ITERATION: Final = _phase("iter_time", "iter_time", Shown.ALL_KEYS)
DATA: Final = _phase("data_time", ITERATION, Shown.ALL_KEYS, 20, "#e69f00")
LOADER_START: Final = _phase("loader_start_time", DATA, Shown.SUMMARY)
TRANSFER: Final = _phase("transfer_time", ITERATION, Shown.ALL_KEYS, 30, "#d55e00")
AUGMENT: Final = _phase("augment_time", ITERATION, Shown.ALL_KEYS, 40, "#f0e442")
COMPUTE: Final = _phase("compute_time", ITERATION, Shown.ALL_KEYS, 70, "#2f8fc7")
FORWARD: Final = _phase("forward_time", COMPUTE, Shown.MEAN_KEY, 80, "#56b4e9")
BACKWARD: Final = _phase("backward_time", COMPUTE, Shown.MEAN_KEY, 90, "#0072b2")
OPTIMIZER: Final = _phase("optimizer_time", COMPUTE, Shown.MEAN_KEY, 110, "#17456b")
SYNC: Final = _phase("sync_time", ITERATION, Shown.ALL_KEYS, colour="#cc79a7")
GRADIENT_SYNC: Final = _phase("gradient_sync_time", SYNC, Shown.TABLE, 100)
BUFFER_SYNC: Final = _phase("buffer_sync_time", SYNC, Shown.TABLE, 60)
STEP_SYNC: Final = _phase("step_sync_time", SYNC, Shown.TABLE, 10)
OTHER: Final = _phase("other_time", ITERATION, Shown.ALL_KEYS, colour="#8a929c")
BEFORE_STEP: Final = _phase("before_step_time", OTHER, Shown.SUMMARY, 50)
AFTER_STEP: Final = _phase("after_step_time", OTHER, Shown.SUMMARY, 120)

# The core knows each phase by its column. Users' regions take the columns after them.
COLUMNS: Final = {name: column for column, name in enumerate(PHASES)}
PARENTS: Final = [COLUMNS[phase.parent] for phase in PHASES.values()]
REGION_PREFIX: Final = "region/"
MOST_REGIONS: Final = 256

# The groups that the analysis treats alike
IN_ORDER: Final = [
    name for _, name in sorted((it.order, n) for n, it in PHASES.items() if it.order)
]
WAITS: Final = [name for name in IN_ORDER if PHASES[name].parent == SYNC]
WORK: Final = [name for name in IN_ORDER if name not in WAITS]
TRAINING_STEP: Final = [name for name in IN_ORDER if PHASES[name].parent == COMPUTE]
STEP: Final = [COMPUTE, *TRAINING_STEP]
PASSES: Final = [COMPUTE, FORWARD, BACKWARD]
INPUT: Final = [DATA, TRANSFER, AUGMENT]
HOST_ONLY: Final = [DATA, BEFORE_STEP, AFTER_STEP]  # As a rule, these queue no kernels.


def is_logged(name: str, reduction: str = "mean") -> bool:
    shown = PHASES[name].shown if name in PHASES else Shown.ALL_KEYS
    return shown is Shown.ALL_KEYS or (shown is Shown.MEAN_KEY and reduction == "mean")


def logged_name(name: str) -> str:
    """For a phase that has no key, the name of the one which it is part of."""
    return name if is_logged(name) else PHASES[name].parent
