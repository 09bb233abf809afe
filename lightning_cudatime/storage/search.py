"""Finds the files of the run that a path means."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from lightning_cudatime.storage import names
from lightning_cudatime.storage.files import BadFileError, File
from lightning_cudatime.storage.summary_file import read_summary
from lightning_cudatime.summary import Summary
from lightning_cudatime.words import counted


@dataclass(frozen=True)
class Found:
    place: File  # The summary's file or, without one, the folder
    summary: Summary | None
    rank_files: list[File]  # By rank
    choices: list[str]  # Sentences on which run was taken


def find_run(location: str) -> Found:
    path = File.at(location)
    if path.is_folder():
        return _in_run_folder(path) if _is_run_folder(path.names()) else _latest_below(path)
    if rank_file := names.run_and_rank(path.name):
        return _in_run_folder(path.folder, run_id=rank_file[0])
    summary = read_summary(path)
    return Found(path, summary, _rank_files(path.folder).get(summary.id, []), [])


def _is_run_folder(files: Iterable[str]) -> bool:
    return any(name == names.SUMMARY or names.run_and_rank(name) for name in files)


def _rank_files(folder: File) -> dict[str, list[File]]:
    """By run."""
    known = [(found, name) for name in folder.names() if (found := names.run_and_rank(name))]
    runs = defaultdict(list)
    for (run_id, _), name in sorted(known):
        runs[run_id].append(folder / name)
    return runs


def _in_run_folder(folder: File, run_id: str | None = None) -> Found:
    file, runs, choices = folder / names.SUMMARY, _rank_files(folder), []
    summary = read_summary(file) if names.SUMMARY in folder.names() else None
    if run_id is None:
        *earlier, run_id = sorted({*runs, *([summary.id] if summary else [])})
        if earlier:
            choices.append(
                f"This is the run {run_id}. For the {counted(len(earlier), 'earlier run')} in its "
                f"folder, name {names.earlier_summary(1)} and so on, or a rank's file."
            )
    if summary and summary.id == run_id:
        return Found(file, summary, runs.get(run_id, []), choices)
    return Found(folder, None, runs[run_id], choices)


def _latest_below(top: File) -> Found:
    latest: dict[File, str] = {}
    skipped: list[BadFileError] = []
    for folder, files in top.walk():
        if ids := [found[0] for found in map(names.run_and_rank, files) if found]:
            latest[folder] = max(ids)
        elif names.SUMMARY in files:
            try:
                latest[folder] = read_summary(folder / names.SUMMARY).id
            except BadFileError as error:  # Other tools use that name too.
                skipped.append(error)
    if not latest:
        cause = f"there is no {names.SUMMARY} and no rank's file in it or below it"
        raise skipped[0] if skipped else BadFileError(top, cause)

    folder = max(latest, key=latest.__getitem__)
    found = _in_run_folder(folder)
    which = "only one" if len(latest) == 1 else f"latest of {len(latest):,}"
    choices = [f"Of the run folders below {top}, this is the {which}: {folder}"]
    choices += (f"Skipped {error}" for error in skipped)
    return replace(found, choices=choices + found.choices)
