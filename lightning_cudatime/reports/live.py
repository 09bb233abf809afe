"""Shows a run as it goes on: on a screen that is drawn anew, or in plain lines for a pipe."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from statistics import fmean
from time import time

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table

from lightning_cudatime.model.phases import ITERATION, PHASES, SYNC
from lightning_cudatime.model.schema import RankRow, Summary
from lightning_cudatime.reports import outline
from lightning_cudatime.reports.table import as_text
from lightning_cudatime.reports.terminal import Sheet, say
from lightning_cudatime.storage.following import Look
from lightning_cudatime.storage.saved_run import SavedRun
from lightning_cudatime.words import counted, duration, size

_MOST_RANKS, _NAME_WIDTH = 4, 26
_NOTICEABLE_SILENCE_SECONDS = 10.0


def show(looks: Iterable[Look], location: str) -> None:
    display = _on_a_screen if Console().is_terminal else _in_lines
    last = display(looks, location)
    if last and last.run:
        print(as_text(last.run.summary), end="", flush=True)
        silence = _silence(last) if last.run.summary.status == "running" else None
        if remarks := [*last.run.remarks_on_status(), *filter(None, [silence])]:
            say("", *remarks)


def _on_a_screen(looks: Iterable[Look], location: str) -> Look | None:
    look = None
    with Live(console=Console(), auto_refresh=False, transient=True) as live:
        for look in looks:
            screen = _Screen()
            if look.run:
                screen.add_run(look.run, _silence(look))
            else:
                screen.add_heading(_waiting(location))
            live.update(screen.renderable(), refresh=True)
    return look


def _in_lines(looks: Iterable[Look], location: str) -> Look | None:
    """A line for each save, and each finding once."""
    look, said, told = None, "", set[object]()
    for look in looks:
        summary = look.run.summary if look.run else None
        line = "; ".join(_status(summary)) if summary else _waiting(location)
        if line != said:
            say(said := line)
        if not summary or look.is_last:
            continue
        for finding in summary.findings:
            if (subject := (summary.id, finding.subject)) not in told:
                told.add(subject)
                headline = outline.headline(finding, outline.basis_of_shares(summary))
                say(f"{headline}. {finding.message}")
    return look


def _waiting(location: str) -> str:
    return f"Waiting for a run in {location}"


def _silence(look: Look) -> str | None:
    if look.run and look.run.summary.status == "interrupted":
        return "The run was interrupted. Waiting for a restart."
    if look.silence >= _NOTICEABLE_SILENCE_SECONDS:
        return f"No rank has saved for {look.silence:.0f} s, so the job may have been killed."
    return None


def _status(summary: Summary) -> Iterator[str]:
    yield f"{summary.id} {summary.status} at {duration(summary.run['wall'])}"
    yield from filter(None, [outline.progress(summary)])
    if stage := next(iter(outline.measured_stages(summary)), None):
        now, busy = _now(summary, stage), _busy_now(summary, stage)
        yield from [f"{ITERATION} {duration(now.get(ITERATION, 0))}"] * bool(now)
        yield from [f"gpu_busy {busy or 0:.0%}"] * (busy is not None)
    if remaining := outline.time_remaining(summary):
        yield f"{remaining} remaining"


def _times(row: RankRow, stage: str) -> dict[str, float]:
    """The rank's latest usual iteration. Each phase also counts for those that it is part of."""
    its, times = row.stages.get(stage), dict[str, float]()
    window = its and (its.recent or its.steady)
    for name, leg in window.legs.items() if window else ():
        while name in PHASES:
            times[name] = times.get(name, 0.0) + leg.device
            name = "" if name == ITERATION else PHASES[name].parent
    return times


def _now(summary: Summary, stage: str) -> dict[str, float]:
    ranks = [times for row in summary.ranks if (times := _times(row, stage))]
    return {name: fmean(it.get(name, 0.0) for it in ranks) for name in set().union(*ranks)}


def _busy_now(summary: Summary, stage: str) -> float | None:
    shares = []
    for row in summary.ranks:
        window = (its := row.stages.get(stage)) and (its.recent or its.steady)
        whole = _times(row, stage).get(ITERATION)
        if window and window.gpu and window.gpu.kernel_time is not None and whole:
            shares.append(outline.share(window.gpu.kernel_time, whole))
    return fmean(shares) if shares else None


class _Screen(Sheet):
    def add_run(self, run: SavedRun, warning: str | None) -> None:
        summary = run.summary
        self.add_heading(f"{summary.id}: {outline.setting(summary)}")
        self._add_progress(summary)
        self.add_lines(filter(None, [warning]), indent=2, style="red")
        # A hang comes before all else, as a small terminal shows only the top.
        if hangs := [it for it in summary.findings if it.kind == "hang"]:
            self.add_findings("the job hangs", hangs)
        if stage := next(iter(outline.measured_stages(summary)), None):
            self._add_phases(summary, stage)
            self._add_ranks(run, stage)
        if others := [it for it in summary.findings if it.kind != "hang"]:
            self.add_findings("findings", others, outline.basis_of_shares(summary))
        self.add_paragraph(summary.notes)

    def _add_progress(self, summary: Summary) -> None:
        wall, remaining = summary.run["wall"], outline.time_remaining(summary)
        parts = [
            outline.progress(summary),
            f"{duration(wall)} gone",
            remaining and f"{remaining} remaining",
        ]
        self.add_lines([", ".join(filter(None, parts))], indent=2)
        if summary.time_remaining is not None:
            self._parts.append(ProgressBar(wall + summary.time_remaining, wall, self.console.width))

    def _add_phases(self, summary: Summary, name: str) -> None:
        stage, now, busy = summary.stages[name], _now(summary, name), _busy_now(summary, name)
        table = self._add_figures(name, "now", "whole run")
        for phase, depth in outline.SHOWN_PHASES.items():
            if (times := stage.phases.get(phase)) and PHASES[phase].parent != SYNC:
                own = duration(now.get(phase, 0.0)) if now else ""
                table.add_row(self.name(depth + 1, phase, _NAME_WIDTH), own, duration(times.mean))
        if stage.gpu_busy is not None:
            table.add_row(
                "  gpu_busy", "" if busy is None else f"{busy:.0%}", f"{stage.gpu_busy:.0%}"
            )
        memories = [row.memory for row in summary.ranks if row.memory]
        for label, field in (("memory", "resident"), ("GPU memory", "allocated")):
            if peak := max((getattr(it, f"peak_{field}") or 0 for it in memories), default=0):
                own_size = max(getattr(it, field) or 0 for it in memories)
                table.add_row(f"  {label}, and its peak", size(own_size), size(peak))

    def _add_ranks(self, run: SavedRun, stage: str) -> None:
        summary, ages = run.summary, _ages(run)
        works = {}
        for row in summary.ranks:
            times = _times(row, stage)
            works[row.rank] = times.get(ITERATION, 0.0) - times.get(SYNC, 0.0), times.get(SYNC, 0.0)
        slowest = sorted(works, key=lambda rank: -works[rank][0])[:_MOST_RANKS]
        stalest = max(ages, key=ages.__getitem__, default=slowest[0])
        table = self._add_figures("slowest ranks", "own work", "waiting", "figures of")
        hosts = {row.rank: row.host for row in summary.ranks}
        for rank in dict.fromkeys([*slowest, stalest]):
            age = f"{ages[rank]:,.0f} s ago" if rank in ages else "unknown"
            name = self.name(1, f"{rank} on {hosts[rank]}", _NAME_WIDTH)
            table.add_row(name, *map(duration, works[rank]), age)
        if missing := summary.world_size - len(summary.ranks):
            self.add_lines([f"{counted(missing, 'rank')} not yet heard of."], indent=2)

    def _add_figures(self, title: str, *figures: str) -> Table:
        columns = (Column(figure, width=10, justify="right") for figure in figures)
        return self.add_table(title, _NAME_WIDTH, *columns)


def _ages(run: SavedRun) -> dict[int, float]:
    """Of each rank's figures, in seconds. Ranks start together, so one file's date serves all."""
    if not run.ranks:
        return {}
    now = time()
    began = {file.rank: file.header.began / 1e9 for file in run.ranks}
    rows = (row for row in run.summary.ranks if row.as_of is not None)
    first = next(iter(began.values()))
    return {row.rank: max(now - began.get(row.rank, first) - (row.as_of or 0), 0.0) for row in rows}
