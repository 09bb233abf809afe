"""Prints a summary as one table, for a terminal of 80 columns or a log file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rich.bar import Bar
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from lightning_cudatime.outliers import Outlier, find_outliers
from lightning_cudatime.phases import ITERATION, LOADER_START, NAMES, PHASES
from lightning_cudatime.summary import HostCost, StageSummary, Summary

_WHOLE = NAMES[ITERATION]
_NAME_WIDTH, _BAR_WIDTH = 32, 18
_MOST_COSTS, _MOST_REGIONS, _MOST_RANKS = 4, 6, 3
# Details below this share of an iteration, or of the run, are left to summary.json.
_LEAST_SHARE = 0.01


def print_summary(summary: Summary, path: str | None = None) -> None:
    console = Console(highlight=False)
    console.width = min(console.width, 80)
    _Printer(console).print(summary, path)


class _Printer:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._parts: list[RenderableType] = []

    def print(self, summary: Summary, path: str | None) -> None:
        ranks = "1 rank" if summary.world_size == 1 else f"{summary.world_size:,} ranks"
        clock = "GPU clock" if summary.clock == "cuda" else "host clock"
        self._parts += ["", Text(f"CudaIterationTimer: {ranks}, {clock}", "bold")]
        for name, stage in summary.stages.items():
            if stage.iterations:
                self._add_phases(name, stage)
                self._add_remarks(_remarks(summary, name, stage), indent=2)
        self._add_run(summary)
        self._add_remarks(summary.notes, indent=0)
        with self._console.capture() as capture:
            self._console.print(*self._parts, sep="\n")
        # One write, so that other ranks' output cannot cut in, and no padding for a log file.
        lines = [line.rstrip() for line in capture.get().splitlines()]
        if path:  # Never wrapped, so that it can be copied.
            lines.append(self._text(f"All figures: {path}").plain)
        # Not to the console's own file, which would bypass a live progress bar.
        print("\n".join(lines), flush=True)

    def _add_phases(self, name: str, stage: StageSummary) -> None:
        whole = stage.phases[_WHOLE].mean
        table = self._add_table(f"{name}, {stage.iterations:,} iterations", "mean", "p95")
        for column, phase in enumerate(PHASES):
            times = stage.phases.get(phase.name)
            if times and column != LOADER_START:
                depth = 1 + (column != ITERATION) + (phase.parent != ITERATION)
                self._add_row(table, depth, phase.name, times.mean, whole, p95=times.p95)

        iterations = stage.iterations + stage.dropped
        in_other = [cost for cost in stage.host_costs if cost.during == "other_time"]
        for cost in _notable(in_other, whole * iterations):
            self._add_row(table, 3, _label(cost), cost.sum / iterations, None)

        regions = sorted(stage.regions.items(), key=lambda region: -region[1].mean)
        for region, times in regions[:_MOST_REGIONS]:
            self._add_row(table, 1, f"region/{region}", times.mean, whole, p95=times.p95)

    def _add_run(self, summary: Summary) -> None:
        wall = summary.run["wall"]
        table = self._add_table("whole run", "total", "")
        for name, seconds in summary.run.items():
            self._add_row(table, 1 + (name != "wall"), name, seconds, wall)
            costs = [cost for cost in summary.outside_iterations if cost.during == name]
            for cost in _notable(costs, wall):
                self._add_row(table, 3, _label(cost), cost.sum, None)

    def _add_table(self, title: str, *figures: str) -> Table:
        overflow = "crop" if self._console.options.ascii_only else "ellipsis"
        table = Table(
            Column(title, width=_NAME_WIDTH, no_wrap=True, overflow=overflow),  # type: ignore[arg-type]
            *(Column(figure, width=9, justify="right", no_wrap=True) for figure in figures),
            Column("share", width=5, justify="right"),
            Column(max_width=_BAR_WIDTH, no_wrap=True, overflow="crop"),
            box=None,
            padding=(0, 1, 0, 0),
        )
        self._parts += ["", table]
        return table

    def _add_row(
        self,
        table: Table,
        depth: int,
        name: str,
        seconds: float,
        whole: float | None,
        p95: float | None = None,
    ) -> None:
        """With no `whole`, it is host time, which may be hidden behind the device's work."""
        cells: list[RenderableType] = [self._text("  " * depth + name), duration(seconds)]
        cells.append("" if p95 is None else duration(p95))
        if whole is None:
            table.add_row(*cells, "", "on the host", style="dim")
            return
        share = min(seconds / whole, 1) if whole else 0
        bar: RenderableType = Bar(1, 0, share, width=_BAR_WIDTH, color="cyan")
        if self._console.options.ascii_only:
            bar = "#" * round(share * _BAR_WIDTH)
        table.add_row(*cells, f"{share:.0%}", bar)

    def _add_remarks(self, remarks: Iterable[str], indent: int) -> None:
        self._parts += [Padding.indent(self._text(remark), indent) for remark in remarks]

    def _text(self, text: str) -> Text:
        """Users' names are neither markup nor terminal codes, and need not fit the encoding."""
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
        encoding = self._console.encoding
        return Text(shown.encode(encoding, "backslashreplace").decode(encoding))


def _remarks(summary: Summary, name: str, stage: StageSummary) -> Iterator[str]:
    if len(stage.regions) > _MOST_REGIONS:
        yield f"{len(stage.regions) - _MOST_REGIONS} shorter regions are not shown."

    rates = stage.steady_throughput
    amounts = [
        (rates.samples_per_second, "{:,.1f} samples/s"),
        (rates.tokens_per_second, "{:,.0f} tokens/s"),
        (rates.flops_per_second and rates.flops_per_second / 1e12, "{:,.3g} TFLOP/s"),
        (rates.mfu, "MFU {:.1%}"),
    ]
    steady = [form.format(amount) for amount, form in amounts if amount is not None]
    if stage.warm_up.iterations:
        steady.insert(0, f"iter_time {duration(stage.phases[_WHOLE].steady_mean)}")
        yield f"Warm-up added {duration(stage.warm_up.excess)}. After it: {', '.join(steady)}."
    elif steady:
        yield f"{', '.join(steady)}."

    inside, outside = stage.loader_start.inside_iterations, stage.loader_start.outside_iterations
    if inside + outside > _LEAST_SHARE * summary.run["wall"]:
        yield (
            f"Starting loaders took {duration(inside + outside)}, "
            f"{duration(inside)} of it in data_time."
        )

    outliers = find_outliers(summary, name)
    yield from map(_describe, outliers[:_MOST_RANKS])
    if len(outliers) > _MOST_RANKS:
        yield f"{len(outliers) - _MOST_RANKS:,} more ranks stand out."


def _describe(outlier: Outlier) -> str:
    row = outlier.row
    return (
        f"Rank {row.rank} ({row.host}, {row.device}) stands out: its {outlier.phase} is "
        f"{duration(outlier.seconds)}, the others' {duration(outlier.usual)}."
    )


def _notable(costs: Sequence[HostCost], whole: float) -> list[HostCost]:
    return [cost for cost in costs[:_MOST_COSTS] if cost.sum > _LEAST_SHARE * whole]


def _label(cost: HostCost) -> str:
    return f"{cost.name} loader start" if cost.kind == "loader_start" else cost.name


def duration(seconds: float) -> str:
    """At most nine characters."""
    if abs(seconds) < 1:
        return f"{seconds * 1000:.2f} ms"
    if seconds < 600:
        return f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
