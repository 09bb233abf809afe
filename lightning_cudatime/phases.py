"""The parts that an iteration is cut into, and the names that they are logged under."""

from enum import IntEnum
from typing import Final, Literal

Stage = Literal["train", "validation", "test", "predict"]

# The index of a loader, or None where Lightning gives none because the stage has only one.
Loader = int | None

SECONDS_PER_NANOSECOND: Final = 1e-9


class Phase(IntEnum):
    """The value is the phase's column in the core, whose column 0 is the sum of all phases."""

    DATA = 1  # The fetch, input conversion and on_before_batch_transfer
    TRANSFER = 2  # transfer_batch_to_device
    AUGMENT = 3  # on_after_batch_transfer, where the user overrides it
    COMPUTE = 4  # The step
    OTHER = 5  # All else inside the loop


ITERATION: Final = 0

# By column.
NAMES: Final = ("iter_time", *(f"{phase.name.lower()}_time" for phase in Phase))

# The columns that the progress bar shows, and that can be monitored in mid-epoch.
HEADLINE: Final = (ITERATION, int(Phase.DATA))


def key(stage: str, name: str, loader: Loader = None) -> str:
    return f"{stage}/{name}" if loader is None else f"{stage}/{name}/dataloader_idx_{loader}"
