"""The things that an iteration could be rid of, and the segments of it that they take up."""

from collections.abc import Collection
from typing import Final, NamedTuple

from lightning_cudatime.model.phases import logged_name
from lightning_cudatime.model.schema import Hook


class Cause(NamedTuple):
    kind: str  # Of the rule that explains it
    subject: str | int | None = None  # A hook's name, a stall's culprit or a rank


INPUT: Final = Cause("input_bound")
TRANSFER: Final = Cause("transfer_bound")
PINNING: Final = Cause("transfer_bound", "pageable")
AUGMENTATION: Final = Cause("overhead_bound", "on_after_batch_transfer")
LOOP: Final = Cause("overhead_bound")  # What is outside the step, and in no hook that is named
SYNCS: Final = Cause("host_sync")  # All together, since any one that is left empties the queue
PAGEABLE_SYNC: Final = Cause("host_sync", "pageable")
LAUNCHES: Final = Cause("launch_bound")  # All of the host's time in the step's own work
UPDATE: Final = Cause("launch_bound", "optimizer")
IMBALANCE: Final = Cause("imbalance")
CROWDING: Final = Cause("imbalance", "cores")
COMMUNICATION: Final = Cause("communication_bound")

_PART_OF: Final[dict[Cause | None, tuple[Cause, ...]]] = {
    PINNING: (TRANSFER,),
    PAGEABLE_SYNC: (PINNING, TRANSFER, SYNCS),
    UPDATE: (LAUNCHES,),
}


Claim = tuple[str, Cause, float]  # So many seconds of a phase of the step are for that cause.


class Segment(NamedTuple):
    """Some of a phase's work, for the host and for the device."""

    phase: str
    cause: Cause | None  # None for what no finding would remove
    host: float = 0.0
    device: float = 0.0
    idle: float = 0.0  # How long the device was seen to wait for it
    drains: bool = False  # The host waits here for the device.
    hook: Hook | None = None

    @property
    def name(self) -> str:
        return self.hook.name if self.hook else logged_name(self.phase)

    def is_among(self, causes: Collection[Cause]) -> bool:
        """Whether its cause is, or what that is a part of."""
        return self.cause in causes or any(it in causes for it in _PART_OF.get(self.cause, ()))
