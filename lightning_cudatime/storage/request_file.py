"""The files through which `lightning-cudatime profile` asks a running job for a trace."""

from __future__ import annotations

from secrets import token_hex
from time import time

import msgspec

from lightning_cudatime.model.traces import MOST_RANKS, MOST_STEPS, Request
from lightning_cudatime.storage import documents, names
from lightning_cudatime.storage.run_folder import RunFolder

_MOST_AGE_SECONDS = 600  # With room for two machines' clocks to differ
_MOST_BYTES = 1 << 16


def leave_request(folder: RunFolder, run_id: str, steps: int, ranks: list[int] | None) -> Request:
    request = Request(token_hex(4), run_id, time(), steps, ranks)
    folder.replace(names.request_file(request.id), msgspec.json.encode(request))
    return request


def take_request(folder: RunFolder, run_id: str, world_size: int) -> Request | None:
    """Removes one, which tells the command that the job has it. Raises ValueError."""
    files = (name for name in folder.names_in(names.REQUESTS) if name.endswith(".json"))
    name = next(files, None)
    if not name or (data := folder.take(name, _MOST_BYTES)) is None:
        return None
    request = documents.convert(documents.parse(data), Request)
    if request.run != run_id:
        raise ValueError("it was meant for another run")
    if time() - request.made > _MOST_AGE_SECONDS:
        raise ValueError(f"it is over {_MOST_AGE_SECONDS // 60} minutes old")
    if not 1 <= request.steps <= MOST_STEPS:
        raise ValueError(f"it asks for {request.steps} steps, and not for 1 to {MOST_STEPS}")
    ranks = request.ranks or []
    if len(ranks) > MOST_RANKS or not all(0 <= rank < world_size for rank in ranks):
        raise ValueError(f"it asks for ranks that the job lacks, or for over {MOST_RANKS}")
    return request
