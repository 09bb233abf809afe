"""A card's peak FLOP/s, from the table that Lightning's `ThroughputMonitor` uses."""

import re
from collections.abc import Callable

import torch

# Lightning matches parts of names, and takes an L40 for an L4. Its H100 NVL is a pair of cards.
_MISTAKEN_CARDS = re.compile(r"\b(L40|A1000|A400|T400|H100 NVL|MIG|Laptop)")


def look_up(
    table: Callable[[torch.device, torch.dtype], int | None],
    device: torch.device,
    dtype: torch.dtype,
) -> int | None:
    if device.type == "cuda" and _MISTAKEN_CARDS.search(name := torch.cuda.get_device_name(device)):
        raise LookupError(f"Lightning's table gives the {name} the peak of other hardware")
    return table(device, dtype)
