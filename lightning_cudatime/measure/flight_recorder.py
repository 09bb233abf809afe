"""Reads a rank's last collectives from torch's Flight Recorder, where that is on."""

import msgspec

from lightning_cudatime.measure import torch_internals
from lightning_cudatime.model.hangs import Collective

_MOST_COLLECTIVES = 16


class _Entry(msgspec.Struct):
    profiling_name: str = ""
    process_group: tuple[str, ...] = ()
    collective_seq_id: int = 0
    input_sizes: list[list[int]] = []
    state: str = ""
    retired: bool = False
    is_p2p: bool = False
    time_created_ns: int = 0

    @property
    def has_ended(self) -> bool:
        return self.retired or self.state == "completed"


class _Dump(msgspec.Struct):
    entries: list[_Entry] = []


def last_collectives() -> list[Collective]:
    """They begin with the oldest that is not done, if that is further back."""
    dumps = (msgspec.json.decode(text, type=_Dump) for text in torch_internals.flight_records())
    entries = sorted(
        (entry for dump in dumps for entry in dump.entries), key=lambda entry: entry.time_created_ns
    )
    # A batched send or receive is never marked as done, but the entry that ends its batch is.
    last_ended = {entry.process_group: n for n, entry in enumerate(entries) if entry.has_ended}
    collectives = []
    for number, entry in enumerate(entries):
        is_overtaken = entry.is_p2p and number < last_ended.get(entry.process_group, 0)
        collective = Collective(
            name=entry.profiling_name.rpartition(":")[2].strip("_"),
            group=" ".join(entry.process_group),
            number=entry.collective_seq_id,
            sizes=entry.input_sizes[:4],
            is_done=entry.has_ended or is_overtaken,
        )
        collectives.append(collective)
    earlier = [old for old in collectives[:-_MOST_COLLECTIVES] if not old.is_done]
    return earlier[:1] + collectives[-_MOST_COLLECTIVES:]
