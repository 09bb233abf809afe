"""The things that an iteration could be rid of."""

from collections.abc import Collection
from typing import Final, NamedTuple

from lightning_cudatime.summary import FindingKind


class Cause(NamedTuple):
    kind: FindingKind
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
THROTTLING: Final = Cause("throttled")
IMBALANCE: Final = Cause("imbalance")
CROWDING: Final = Cause("imbalance", "cores")
COMMUNICATION: Final = Cause("communication_bound")

_PART_OF: Final[dict[Cause | None, tuple[Cause, ...]]] = {
    PINNING: (TRANSFER,),
    PAGEABLE_SYNC: (PINNING, TRANSFER, SYNCS),
    UPDATE: (LAUNCHES,),
}


def is_among(cause: Cause | None, others: Collection[Cause]) -> bool:
    """Itself, or what it is a part of."""
    return cause in others or any(whole in others for whole in _PART_OF.get(cause, ()))
