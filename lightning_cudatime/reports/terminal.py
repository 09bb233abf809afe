"""Output for a terminal of 80 columns or a log file, in which users' names stay text."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from io import StringIO
from typing import Any, TypeVar

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from lightning_cudatime.model.schema import Finding
from lightning_cudatime.reports.outline import headline
from lightning_cudatime.words import printable

T = TypeVar("T")

WIDTH = 80
MANY_RANKS = 32


class Sheet:
    """Gathers what is then printed at once."""

    def __init__(self, console: Console | None = None, *, is_for_stderr: bool = False) -> None:
        self.console = console or Console(highlight=False, stderr=is_for_stderr)
        self.console.width = min(self.console.width, WIDTH)
        self._parts: list[RenderableType] = []

    def add_heading(self, heading: str) -> None:
        self._parts += ["", self.text(heading, "bold")]

    def add_table(self, title: str, name_width: int, *columns: Column) -> Table:
        names = Column(self.text(title), width=name_width, no_wrap=True, overflow="crop")
        table = Table(names, *columns, box=None, padding=(0, 1, 0, 0), pad_edge=False)
        self._parts += ["", table]
        return table

    def add_lines(self, lines: Iterable[str], indent: int, style: str = "") -> None:
        self._parts += [Padding.indent(self.text(line, style), indent) for line in lines]

    def add_paragraph(self, lines: Iterable[str]) -> None:
        if lines := list(lines):
            self._parts.append("")
            self.add_lines(lines, indent=0)

    def add_findings(self, title: str, findings: Iterable[Finding], of: str = "the run") -> None:
        self.add_heading(title)
        for finding in findings:
            self.add_lines([headline(finding, of)], indent=2, style="cyan")
            self.add_lines([finding.message], indent=4)

    def renderable(self) -> RenderableType:
        return Group(*self._parts)

    def rendered(self, *unwrapped: str) -> str:
        """`unwrapped` lines come last, and may hold paths that are to be copied."""
        # Not on the stream's own console, which ends the process if the stream is closed.
        page = StringIO()
        colours: Any = self.console.color_system
        look = {"width": self.console.width, "color_system": colours, "highlight": False}
        if self._parts:
            Console(file=page, force_jupyter=False, **look).print(*self._parts, sep="\n")
        lines = [line.rstrip() for line in page.getvalue().splitlines()]  # For a log file
        lines += (self.text(line).plain for line in unwrapped)
        return "\n".join(lines) + "\n"

    def print(self, *unwrapped: str) -> None:
        """For a command. A job must not wait for its reader, and uses `streams.write`."""
        stream = sys.stderr if self.console.stderr else sys.stdout
        print(self.rendered(*unwrapped), end="", file=stream, flush=True)

    def name(self, depth: int, name: str, width: int) -> Text:
        """Long names lose their middle, since hooks and layers differ at the end."""
        shown, room = self.text(name).plain, max(width - 2 * depth, 6)
        if len(shown) > room:
            shown = f"{shown[: room // 3]}..{shown[room // 3 + 2 - room :]}"
        return Text("  " * depth + shown)

    def text(self, text: str, style: str = "") -> Text:
        """Neither markup nor terminal codes, and it need not fit the encoding."""
        encoding = self.console.encoding
        return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)


def with_bar(items: Sequence[T], activity: str) -> Iterable[T]:
    console = Console(stderr=True)
    if len(items) <= MANY_RANKS or not console.is_terminal:
        return items
    return track(items, activity, console=console, transient=True)


def say(*lines: str, aside: bool = False) -> None:
    """`aside` is on stderr, where stdout has a document."""
    if lines:
        Sheet(is_for_stderr=aside).print(*lines)
