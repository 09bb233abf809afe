"""Saved runs for Python programs."""

from __future__ import annotations

import os
from dataclasses import fields
from functools import cached_property
from typing import Any

from lightning_cudatime.model.phases import SECONDS
from lightning_cudatime.model.schema import Summary
from lightning_cudatime.storage.rank_file import RankFile
from lightning_cudatime.storage.saved_run import open_run


class SavedSummary(Summary):
    """The run's summary, equal to the timer's own, with its series."""

    _rank_files: list[RankFile]

    @cached_property
    def series(self) -> dict[str, list[Any]]:
        """By column, as ``pandas.DataFrame`` takes it. The ranks' files are read on first use."""
        rows = [
            (file.rank, stage, block)
            for file in self._rank_files
            for stage, blocks in file.blocks().items()
            for block in blocks
        ]
        blocks = [block for _, _, block in rows]
        return {
            "rank": [rank for rank, _, _ in rows],
            "stage": [stage for _, stage, _ in rows],
            "iteration": [block.first for block in blocks],
            "step": [block.step for block in blocks],
            "start": [block.start * SECONDS for block in blocks],
            "iterations": [block.iterations for block in blocks],
            "iter_time_max": [block.longest * SECONDS for block in blocks],
            **{
                name: [block.sums.get(name, 0) / block.iterations * SECONDS for block in blocks]
                for name in dict.fromkeys(name for block in blocks for name in block.sums)
            },
        }

    def __eq__(self, other: object) -> bool:
        names = (field.name for field in fields(Summary))
        return isinstance(other, Summary) and all(vars(self)[it] == vars(other)[it] for it in names)


def load(path: str | os.PathLike[str]) -> SavedSummary:
    """Opens a saved run, also one that is still going or was killed. It imports no torch.

    Args:
        path: A run folder, a file in it, or a folder above runs, of which the latest is taken. It
            may be an fsspec URL.

    Returns:
        The run's :class:`Summary`, with one more attribute: ``series``, its phases over time.

    Raises:
        OSError: If the path does not exist or cannot be read.
        ValueError: If a file is damaged, foreign or of a newer format. The message names it.

    Example::

        run = lightning_cudatime.load("lightning_logs")
        frame = pandas.DataFrame(run.series)
    """
    run = open_run(os.fspath(path))
    summary = SavedSummary(**vars(run.summary))
    summary._rank_files = run.ranks  # noqa: SLF001
    return summary
