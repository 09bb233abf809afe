"""The command line's arguments. What does the work is imported later, so that --help is quick."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from importlib import import_module
from math import inf
from typing import NoReturn

from lightning_cudatime import __version__
from lightning_cudatime.errors import BadFileError, CommandError
from lightning_cudatime.model.schema import METHODS
from lightning_cudatime.model.traces import MOST_STEPS, USUAL_STEPS
from lightning_cudatime.words import printable

_PROGRAM = "lightning-cudatime"
_RUN = "a run folder, its summary.json, or a folder above runs"
_BAD_INPUT, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    module = "trace_commands" if command in ("inspect", "profile") else "commands"
    try:
        status: int = getattr(import_module(f"{__package__}.reports.{module}"), command)(
            **arguments
        )
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (CommandError, BadFileError, OSError) as error:
        has_parts = isinstance(error, OSError) and error.filename and error.strerror
        _complain(f"{error.filename}: {error.strerror}" if has_parts else str(error))  # type: ignore[union-attr]
        return _BAD_INPUT
    except MemoryError:
        _complain(f"there is not enough memory for {command} to read these files")
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(f"{message} (see {self.prog} --help)")
        sys.exit(_BAD_INPUT)


def _parser() -> ArgumentParser:
    parser = _Parser(_PROGRAM, description="Reads the timer's runs, and kernel traces.")
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, *, of_a_run: bool = True) -> ArgumentParser:
        # An abbreviation that works today would break with a later flag.
        its = subparsers.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if of_a_run:
            its.add_argument("--method", choices=METHODS, help="take the latest run of this method")
        return its

    report = command("report", "print where a run's time went, and why")
    report.add_argument("location", metavar="RUN", help=_RUN)
    form = report.add_mutually_exclusive_group()
    form.add_argument(
        "--json", action="store_true", dest="only_json", help="print only the summary"
    )
    form.add_argument("--html", metavar="FILE", help="write one page that works offline")

    trace = command("trace", "write a timeline of the kept iterations, for ui.perfetto.dev")
    trace.add_argument("location", metavar="RUN", help=_RUN)
    trace.add_argument("-o", "--output", metavar="FILE", required=True, help="Chrome trace JSON")
    trace.add_argument("--ranks", type=_ranks, metavar="LIST", help="only these, as in 0,8-15")

    compare = command("compare", "show how each phase has changed between two runs")
    compare.add_argument("before", metavar="BEFORE", help=_RUN)
    compare.add_argument("after", metavar="AFTER", help="another run")
    compare.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PERCENT",
        help="exit 1 if AFTER does its work slower by more than this, as in 10%% or 10, and by "
        "more than the noise; exit 3 if that cannot be judged",
    )

    compare.add_argument("--html", metavar="FILE", help="also write the comparison as a page")

    watch = command("watch", "follow a run in the terminal until it ends")
    watch.add_argument("location", metavar="RUN", help=_RUN)

    inspect = command("inspect", "say what a trace of torch.profiler shows", of_a_run=False)
    inspect.add_argument(
        "locations",
        nargs="+",
        metavar="TRACE",
        help="a file, plain or gzipped, or a folder of them",
    )
    profile = command("profile", "ask a running job for a trace, and read it", of_a_run=False)
    profile.add_argument("location", metavar="RUN", help=_RUN)
    profile.add_argument(
        "--steps", type=_steps, default=USUAL_STEPS, metavar="N", help="how many (%(default)s)"
    )
    profile.add_argument(
        "--ranks", type=_ranks, metavar="LIST", help="these, in place of 0 and those in findings"
    )
    for its in (inspect, profile):
        its.add_argument("--json", action="store_true", dest="only_json", help="print it as JSON")
    return parser


def _steps(text: str) -> int:
    if text.strip().isdecimal() and 1 <= int(text) <= MOST_STEPS:
        return int(text)
    raise ArgumentTypeError(f"{text!r} is not a number of steps from 1 to {MOST_STEPS}")


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.strip().removesuffix("%"))) < inf:
            return percent
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a percentage such as 10% or 2.5")


def _ranks(text: str) -> list[range]:
    try:
        bounds = [[int(bound) for bound in part.split("-", 1)] for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of ranks such as 0,8-15") from None
    return [range(min(pair), max(pair) + 1) for pair in bounds]


def _complain(message: str) -> None:
    print(f"{_PROGRAM}: {printable(message)}", file=sys.stderr)
