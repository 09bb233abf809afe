"""The commands that read a saved run. Each returns the exit status."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO

from lightning_cudatime.errors import CommandError
from lightning_cudatime.model.schema import TRAINING_METHODS
from lightning_cudatime.reports import outline
from lightning_cudatime.reports.comparison import Comparison
from lightning_cudatime.reports.live import show
from lightning_cudatime.reports.table import as_text
from lightning_cudatime.reports.terminal import MANY_RANKS, say, with_bar
from lightning_cudatime.reports.trace import write_trace
from lightning_cudatime.storage import names
from lightning_cudatime.storage.following import follow
from lightning_cudatime.storage.saved_run import SavedRun, open_run
from lightning_cudatime.storage.summary_file import as_json
from lightning_cudatime.words import counted, listed

_SLOWER, _NOT_JUDGED = 1, 3


def report(location: str, method: str | None, only_json: bool, html: str | None) -> int:
    run = _open(location, method)
    if only_json:
        say(*run.remarks(), aside=True)
        print(as_json(run.summary))
    elif html is not None:
        page = _pages().render_report(run)
        with _created(html) as file:
            file.write(page)
        _say_of(html, run, f"Wrote {html}")
    else:
        print(as_text(run.summary), end="", flush=True)
        if remarks := run.remarks():
            say("", *remarks)
    return 0


def watch(location: str, method: str | None) -> int:
    show(follow(location, method), location)
    return 0


def trace(location: str, method: str | None, output: str, ranks: list[range] | None) -> int:
    run = _open(location, method)
    chosen = [it for it in run.ranks if ranks is None or any(it.rank in part for part in ranks)]
    if not chosen:
        which = "those ranks" if run.ranks else "the ranks"
        raise CommandError(f"{run.place}: a timeline needs the files of {which}, and there is none")
    origin = min(rank.header.began for rank in run.ranks)
    with _created(output) as file:
        iterations = write_trace(with_bar(chosen, "Writing ranks"), origin, file)
    what = f"{counted(iterations, 'iteration')} of {counted(len(chosen), 'rank')}"
    hint = "A smaller one, with --ranks, opens faster."
    _say_of(
        output,
        run,
        f"Wrote {what} to {output}. Open it at https://ui.perfetto.dev",
        *[hint] * (len(chosen) > MANY_RANKS),
    )
    return 0


def compare(
    before: str, after: str, method: str | None, fail_above: float | None, html: str | None
) -> int:
    locations = {"before": before, "after": after}
    runs = {name: _open(location, method) for name, location in locations.items()}
    comparison = Comparison(runs["before"].summary, runs["after"].summary)
    if not comparison.stages:
        stages = ((run.place, [*outline.measured_stages(run.summary)]) for run in runs.values())
        sides = (f"{place} has {listed(its or ['no'])} iterations" for place, its in stages)
        raise CommandError(f"{listed(sides)}, so there is no stage to compare")
    if html is not None:
        page = _pages().render_comparison(comparison, runs, fail_above)
        with _created(html) as file:
            file.write(page)
    for name, run in runs.items():
        remarks = [*run.choices, *run.remarks_on_status()]
        say(f"{name}: {run.place}", *(f"  {remark}" for remark in remarks))
    comparison.print(fail_above)
    if html is not None:
        say(f"Wrote {html}")
    if fail_above is None:
        return 0
    if obstacle := comparison.obstacle:
        print(f"lightning-cudatime: --fail-above cannot judge, as {obstacle}", file=sys.stderr)
        return _NOT_JUDGED
    return _SLOWER if comparison.is_slower_by(fail_above) else 0


def _open(location: str, method: str | None) -> SavedRun:
    """A folder's latest run is often the test or the prediction that followed the training."""
    methods = [method] if method else TRAINING_METHODS
    run = open_run(location, lambda files: with_bar(files, "Reading ranks"), methods)
    if method not in (None, run.summary.method):
        raise CommandError(f"{location}: there is no {method} run, but a {run.summary.method} run")
    return run


def _pages() -> ModuleType:
    try:
        return import_module("lightning_cudatime.reports.page.render")
    except ImportError as error:
        cure = 'install lightning-cudatime with its extra, as in pip install ".[report]"'
        raise CommandError(f"--html needs {error.name}: {cure}") from error


@contextmanager
def _created(name: str) -> Iterator[IO[str]]:
    """A failure leaves an earlier file of that name as it was."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)
    if names.belongs_to_a_run(path.name):
        raise CommandError(f"{name}: that is the name of a run's own file; choose another")
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which is not to be replaced
        with path.open("w", encoding="utf-8") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("w", encoding="utf-8") as file:
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _say_of(output: str, run: SavedRun, *lines: str) -> None:
    say(*run.remarks(), *lines, aside=output == "/dev/stdout")
