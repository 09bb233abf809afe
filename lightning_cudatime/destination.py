"""What a run is called and where it is saved, which all ranks must agree on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_cudatime import probes
from lightning_cudatime.failures import Fuse
from lightning_cudatime.storage.names import new_run_id

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def agree_on_destination(
    trainer: Trainer, method: str, dirpath: str | None
) -> tuple[str, str | None]:
    """The run's id and folder. It is one broadcast, so every rank must call it.

    Only rank 0's logger knows its directory. A `dirpath` is each rank's own, and may differ.
    """
    rank = trainer.global_rank
    directory = None
    if rank == 0 and not dirpath:
        directory = Fuse("finding the logger's directory", rank).run(
            probes.logger_directory, trainer
        )
    own = new_run_id(method), directory
    agreed = Fuse("agreeing on the run folder", rank).run(trainer.strategy.broadcast, own)
    run_id, directory = agreed or own
    return run_id, dirpath or (directory and f"{directory}/cudatime/{run_id}")
