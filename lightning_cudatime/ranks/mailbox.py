"""Carries ranks' rows to rank 0 through torch.distributed's store: no collective, no file."""

import os
from functools import cached_property
from itertools import count
from typing import Any

from lightning_cudatime.probes import of_torch
from lightning_cudatime.statistics.rank_report import RankReport, pack_report, unpack_reports

_runs = count()


class Mailbox:
    """Every rank makes one for each run. Only its methods use the network."""

    def __init__(self, world_size: int) -> None:
        # torchrun's store outlives a restart, and so do the rows in it.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"lightning_cudatime/{attempt}/{next(_runs)}"
        self._keys = [f"{prefix}/{rank}" for rank in range(world_size)]

    def post(self, report: RankReport) -> None:
        if self._store is not None:
            self._store.set(self._keys[report.rank], pack_report(report))

    def collect(self) -> list[RankReport]:
        """The latest row of each other rank that has posted one."""
        if self._store is None:
            return []
        keys = self._keys[1:]
        if not self._store.check(keys):  # To get a missing key is to wait for it.
            keys = [key for key in keys if self._store.check([key])]
        return list(unpack_reports(self._store.multi_get(keys))) if keys else []

    @cached_property
    def _store(self) -> Any:
        return of_torch.own_store_connection()
