"""Lays a summary out as one table and its findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from io import StringIO

from rich.bar import Bar
from rich.console import Console, RenderableType
from rich.table import Column, Table

from lightning_cudatime.model.phases import ITERATION, REGION_PREFIX
from lightning_cudatime.model.schema import Finding, HostCost, StageSummary, Summary
from lightning_cudatime.reports import outline
from lightning_cudatime.reports.terminal import WIDTH, Sheet
from lightning_cudatime.words import duration

_NAME_WIDTH, _FIGURES_WIDTH, _BAR_WIDTH = 38, 28, 14
_MOST_REGIONS = 6
_FRAGMENT = '<pre style="line-height: 1.3">{code}</pre>'
# Details below this share of an iteration, or of the run, are left to summary.json.
_LEAST_SHARE = 0.01


def as_text(summary: Summary, *last_lines: str) -> str:
    sheet = _SummarySheet()
    sheet.add_summary(summary)
    return sheet.rendered(*last_lines)


def as_html(summary: Summary) -> str:
    """What the terminal shows, for a notebook."""
    sheet = _SummarySheet(Console(file=StringIO(), record=True, width=WIDTH, force_jupyter=False))
    sheet.add_summary(summary)
    sheet.console.print(sheet.renderable())
    return sheet.console.export_html(inline_styles=True, code_format=_FRAGMENT)


def news_as_text(summary: Summary, findings: Iterable[Finding], *last_lines: str) -> str:
    sheet, basis = Sheet(), outline.basis_of_shares(summary)
    sheet.add_findings("lightning-cudatime has found, so far", findings, basis)
    return sheet.rendered(*last_lines)


class _SummarySheet(Sheet):
    def __init__(self, console: Console | None = None) -> None:
        super().__init__(console)
        self._name_width = max(min(_NAME_WIDTH, self.console.width - _FIGURES_WIDTH), 12)
        self._has_bars = self.console.width == WIDTH

    def add_summary(self, summary: Summary) -> None:
        self.add_heading(f"lightning-cudatime: {outline.setting(summary)}")
        for name, stage in outline.measured_stages(summary).items():
            self._add_phases(summary, name, stage)
            remarks = [*_remarks(summary, stage), outline.gpu_busy_remark(summary, name)]
            remarks.append(outline.workers_remark(summary, name))
            self.add_lines(filter(None, remarks), indent=2)
        self._add_run(summary)
        self.add_lines(outline.progress_remarks(summary), indent=2)
        self.add_lines(outline.memory_remarks(summary), indent=2)
        self.add_lines(outline.trace_remarks(summary), indent=2)
        if summary.findings:
            self.add_findings("findings", summary.findings, outline.basis_of_shares(summary))
        self.add_paragraph(summary.notes)

    def _add_phases(self, summary: Summary, name: str, stage: StageSummary) -> None:
        whole = stage.phases[ITERATION].mean
        table = self._add_table(f"{name}, {outline.iterations(summary, name)}", "mean", "p95")
        rows = {row.rank: row.stages[name] for row in summary.ranks if name in row.stages}
        for phase, depth in outline.SHOWN_PHASES.items():
            if times := stage.phases.get(phase):
                self._add_row(table, depth + 1, phase, times.mean, whole, p95=times.p95)
            for cost in stage.host_costs:
                mean = cost.sum / (rows[cost.rank].iterations + rows[cost.rank].dropped)
                if cost.during == phase and mean > _LEAST_SHARE * whole:
                    where = f"rank {cost.rank}" if summary.world_size > 1 else ""
                    self._add_cost(table, depth + 2, cost, mean, where)

        regions = sorted(stage.regions.items(), key=lambda region: -region[1].mean)
        for region, times in regions[:_MOST_REGIONS]:
            self._add_row(table, 1, REGION_PREFIX + region, times.mean, whole, p95=times.p95)

    def _add_run(self, summary: Summary) -> None:
        wall = summary.run["wall"]
        table = self._add_table("whole run", "total", "")
        self._add_row(table, 1, "wall", wall, wall)
        for name, seconds in outline.run_parts(summary).items():
            self._add_row(table, 2, name, seconds, wall)
            for cost in summary.outside_iterations:
                if cost.during == name and cost.sum > _LEAST_SHARE * wall:
                    self._add_cost(table, 3, cost, cost.sum, where="")

    def _add_table(self, title: str, *figures: str) -> Table:
        return self.add_table(
            title,
            self._name_width,
            *(Column(figure, width=9, justify="right", no_wrap=True) for figure in figures),
            Column("share", width=5, justify="right"),
            *[Column(width=_BAR_WIDTH)] * self._has_bars,
        )

    def _add_row(
        self,
        table: Table,
        depth: int,
        name: str,
        seconds: float,
        whole: float,
        p95: float | None = None,
    ) -> None:
        share = outline.share(seconds, whole)
        bar: RenderableType = Bar(1, 0, share, width=_BAR_WIDTH, color="cyan")
        if self.console.options.ascii_only:
            bar = "#" * round(share * _BAR_WIDTH)
        figures = duration(seconds), "" if p95 is None else duration(p95), f"{share:.0%}"
        table.add_row(self.name(depth, name, self._name_width), *figures, *[bar] * self._has_bars)

    def _add_cost(
        self, table: Table, depth: int, cost: HostCost, seconds: float, where: str
    ) -> None:
        """It gets no share, since the device's work may hide it."""
        name = f"{cost.name} loader start" if cost.kind == "loader_start" else cost.name
        shown = self.name(depth, name, self._name_width)
        table.add_row(shown, duration(seconds), where, "host", style="dim")


def _remarks(summary: Summary, stage: StageSummary) -> Iterator[str]:
    if len(stage.regions) > _MOST_REGIONS:
        yield f"{len(stage.regions) - _MOST_REGIONS} shorter regions are not shown."

    noticeable = _LEAST_SHARE * summary.run["wall"]
    if stage.warm_up.excess > noticeable:
        yield f"Warm-up added {duration(stage.warm_up.excess)}."
    start = stage.loader_start
    if (seconds := start.inside_iterations + start.outside_iterations) > noticeable:
        where = f" on rank {start.rank}" if summary.world_size > 1 else ""
        inside = duration(start.inside_iterations)
        yield f"Starting loaders took {duration(seconds)}{where}, {inside} of it in data_time."
    yield f"Steady: {', '.join(outline.steady_rates(stage))}."
