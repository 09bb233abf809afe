"""A run as its folder has it: finished, still going or killed, and with any ranks' files."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from lightning_cudatime.errors import BadFileError
from lightning_cudatime.model.schema import Summary
from lightning_cudatime.storage import names
from lightning_cudatime.storage.files import File
from lightning_cudatime.storage.hang_file import with_later_hang
from lightning_cudatime.storage.rank_file import RankFile
from lightning_cudatime.storage.rebuilding import current_summary
from lightning_cudatime.storage.search import Found, find_run
from lightning_cudatime.storage.summary_file import checked
from lightning_cudatime.words import duration, rank_list, rank_ranges

# Shows the progress of a pass over the ranks' files.
Track = Callable[[Sequence[File]], Iterable[File]]

_REQUESTS_AT_ONCE = 32  # To an object store, where each takes tens of milliseconds


@dataclass(frozen=True)
class SavedRun:
    place: File
    summary: Summary
    ranks: list[RankFile]
    choices: list[str]  # Lines on which run was taken

    @property
    def folder(self) -> File:
        return self.place if self.place.is_folder() else self.place.folder

    def remarks(self) -> list[str]:
        """What a reader should know that the summary does not say."""
        return [*self.choices, *self.remarks_on_status(), *self.remarks_on_files()]

    def remarks_on_status(self) -> Iterator[str]:
        after = duration(self.summary.run["wall"])
        if self.summary.status == "running":
            yield f"The run is still going, or was killed. These figures are of its first {after}."
            if self.ranks:
                moment = max(rank.saved_at for rank in self.ranks)
                yield f"It was last saved at {moment:%Y-%m-%d %H:%M:%S} UTC."
        elif self.summary.status == "interrupted":
            cause = f": {self.summary.ended_by}" if self.summary.ended_by else ""
            yield f"An exception or a signal ended the run after {after}{cause}."

    def remarks_on_files(self) -> Iterator[str]:
        present = [file.rank for file in self.ranks]
        bounds = zip([-1, *present], [*present, self.summary.world_size], strict=True)
        if gaps := [range(low + 1, high) for low, high in bounds if high > low + 1]:
            yield (
                f"The folder lacks the files of {rank_ranges(gaps)}. Each rank writes its own, on "
                "its own node."
            )
        if self.summary.status == "finished":
            short = [it.rank for it in self.ranks if it.is_torn or it.snapshot.status == "running"]
            if short:
                yield f"The files of {rank_list(short)} end before the run did."


def open_run(location: str, track: Track = iter, methods: Collection[str] = ()) -> SavedRun:
    """The latest of those `methods`, or else the latest of all. Raises OSError, or BadFileError."""
    found = find_run(location, methods)
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        read = (map if found.place.is_local else pool.map)(RankFile.read, found.rank_files)
        ranks = [rank for _, rank in zip(track(found.rank_files), read, strict=True) if rank]
    finally:
        pool.shutdown(cancel_futures=True)
    return SavedRun(found.place, _summary_of(found, ranks), ranks, found.choices)


def _summary_of(found: Found, ranks: Sequence[RankFile]) -> Summary:
    if not (found.summary or ranks):
        raise BadFileError(found.rank_files[0], "it is empty, or ends before its first figures")
    snapshots, files = [], {*ranks[0].file.folder.names()} if ranks else set()
    for rank in ranks:
        name = names.hang_file(rank.header.id, rank.rank)
        if name in files:
            snapshots.append(with_later_hang(rank.snapshot, rank.file.folder / name))
        else:
            snapshots.append(rank.snapshot)
    try:
        return checked(current_summary(found.summary, snapshots))
    except (ArithmeticError, LookupError, ValueError) as error:
        cause = f"the figures in the ranks' files do not fit together ({error!r})"
        raise BadFileError(found.place, cause) from error
