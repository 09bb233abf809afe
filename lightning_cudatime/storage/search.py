"""Finds the files of the run that a path means."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from lightning_cudatime.errors import BadFileError
from lightning_cudatime.model.schema import Summary
from lightning_cudatime.storage import names
from lightning_cudatime.storage.files import File, ForeignFileError
from lightning_cudatime.storage.summary_file import read_summary
from lightning_cudatime.words import counted

_MOST_OTHERS_NAMED = 3


class NoRunError(BadFileError):
    """The folder has none, or none yet."""


@dataclass(frozen=True)
class Found:
    place: File  # The summary's file or, without one, the folder
    summary: Summary | None
    rank_files: list[File]  # By rank
    choices: list[str]  # Lines on which run was taken


def find_run(location: str, methods: Collection[str] = ()) -> Found:
    """In a folder, the latest run of those `methods` if there is one, or else the latest."""
    path = File.at(location)
    if not path.is_folder():
        return _run_of(path)
    files, skipped = path.names(), list[BadFileError]()
    runs = dict(_runs_in([(path, files)], skipped))
    if not (is_run_folder := bool(runs)):  # A summary.json here may be another program's.
        below = ((folder, its) for folder, its in path.walk() if folder.path != path.path)
        runs = dict(_runs_in(below, skipped))
    elif names.SUMMARY in files:  # Its ranks' files may be gone.
        try:
            runs[read_summary(path / names.SUMMARY).id] = path / names.SUMMARY
        except ForeignFileError as error:
            skipped.append(error)
    if not runs:
        cause = f"there is no {names.SUMMARY} and no rank's file in it, or in a folder below it"
        raise skipped[0] if skipped else NoRunError(path, cause)

    latest_first = sorted(runs, reverse=True)
    wanted = (run_id for run_id in latest_first if names.method_of(run_id) in methods)
    chosen = next(wanted, latest_first[0])
    others = [runs[run_id] for run_id in latest_first if run_id != chosen]
    choices = [f"Skipped {error}" for error in skipped]
    if others or not is_run_folder:
        which = "latest" if chosen == latest_first[0] else f"latest {names.method_of(chosen)}"
        among = counted(len(runs), "run")
        choices.append(f"This is {chosen}, the {which} of {among}, in {runs[chosen].folder}")
        choices += (f"  Another: {file}" for file in others[:_MOST_OTHERS_NAMED])
    return replace(_run_of(runs[chosen]), choices=choices)


def _runs_in(
    folders: Iterable[tuple[File, list[str]]], skipped: list[BadFileError]
) -> Iterator[tuple[str, File]]:
    """Each run's id, and one of its files."""
    for folder, files in folders:
        runs = _rank_files(folder, files)
        yield from ((run_id, rank_files[0]) for run_id, rank_files in runs.items())
        if names.SUMMARY in files and not runs:
            try:
                yield read_summary(folder / names.SUMMARY).id, folder / names.SUMMARY
            except BadFileError as error:  # Other tools use that name too.
                skipped.append(error)


def _run_of(file: File) -> Found:
    folder, files = file.folder, file.folder.names()
    if rank_file := names.run_and_rank(file.name):
        run_id = rank_file[0]
        place, summary = _summary_of(run_id, folder, files) or (folder, None)
    else:
        place, summary = file, read_summary(file)
        run_id = summary.id
    return Found(place, summary, _rank_files(folder, files).get(run_id, []), [])


def _rank_files(folder: File, files: Iterable[str]) -> dict[str, list[File]]:
    """By run."""
    runs = defaultdict(list)
    for (run_id, _), name in sorted(
        (it, name) for name in files if (it := names.run_and_rank(name))
    ):
        runs[run_id].append(folder / name)
    return runs


def _summary_of(run_id: str, folder: File, files: list[str]) -> tuple[File, Summary] | None:
    latest = [names.SUMMARY] if names.SUMMARY in files else []
    for name in latest + names.earlier_summaries(files):
        # An earlier one may be whatever was called summary.json before a run came.
        with suppress(ForeignFileError if name == names.SUMMARY else BadFileError):
            if (summary := read_summary(folder / name)).id <= run_id:
                return (folder / name, summary) if summary.id == run_id else None
    return None
