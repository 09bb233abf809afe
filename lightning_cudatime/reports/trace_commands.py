"""The commands that read or take a kernel trace. Each returns the exit status."""

from __future__ import annotations

import gc
import json
from collections import defaultdict
from collections.abc import Iterator

from lightning_cudatime.analysis.diagnose import RULES
from lightning_cudatime.analysis.traces.reading import sum_up
from lightning_cudatime.analysis.traces.traced import steps_of
from lightning_cudatime.analysis.traces.verdict import diagnose_traces, notes_on_tracing
from lightning_cudatime.errors import CommandError
from lightning_cudatime.model.traces import Order, Trace
from lightning_cudatime.reports import inspection
from lightning_cudatime.reports.asking import ask_for_a_trace
from lightning_cudatime.reports.outline import basis_of_shares
from lightning_cudatime.reports.terminal import say, with_bar
from lightning_cudatime.storage.files import File, ForeignFileError
from lightning_cudatime.storage.saved_run import open_run
from lightning_cudatime.storage.trace_file import find_traces, read_trace
from lightning_cudatime.words import counted


def inspect(locations: list[str], only_json: bool) -> int:
    files = [file for location in locations for file in find_traces(location)]
    traces, skipped = dict[File, Trace](), list[ForeignFileError]()
    for file in with_bar(files, "Reading traces"):
        try:
            traces[file] = _read(file)
        except ForeignFileError as error:
            if len(files) == len(locations):  # It was named, and not just found in a folder.
                raise
            skipped.append(error)
    if not traces:
        raise skipped[0]
    documents = []
    for title, job in _jobs(traces):
        findings = diagnose_traces(job, RULES.values())
        if only_json:
            documents.append(inspection.as_document(job, findings))
        else:
            inspection.print_traces(title, job, findings, of="the time")
    say(*(f"Skipped {error}" for error in skipped), aside=only_json)
    if only_json:
        print(json.dumps(documents if documents[1:] else documents[0], indent=1))
    return 0


def profile(location: str, steps: int, ranks: list[range] | None, only_json: bool) -> int:
    run = open_run(location)
    if run.summary.status == "running":
        say(
            *run.choices,
            f"Asking {run.summary.id} to trace {counted(steps, 'step')}...",
            aside=True,
        )
    summary = ask_for_a_trace(run, steps, ranks).summary
    order = summary.ranks[0].tracing and summary.ranks[0].tracing.order
    answers = [row.tracing for row in summary.ranks if row.tracing and row.tracing.order == order]
    traces = [it.trace for it in answers if it.trace and _is_of(it.order, it.trace)]
    notes = list(notes_on_tracing(summary))
    if not traces:
        raise CommandError(notes[0] if notes else "the job ended before its ranks had answered")
    if only_json:
        print(json.dumps(inspection.as_document(traces, summary.findings), indent=1))
    else:
        inspection.print_traces(summary.id, traces, summary.findings, of=basis_of_shares(summary))
    files = (f"The trace: {run.folder / it.file}" for it in answers if it.file)
    say(*notes, *files, aside=only_json)
    return 0


def _is_of(order: Order, trace: Trace) -> bool:
    return any(order.first <= step < order.end for step in steps_of(trace))


def _read(file: File) -> Trace:
    gc.disable()  # There are millions of objects and no cycle, so collecting only takes time.
    try:
        return sum_up(read_trace(file))
    finally:
        gc.enable()


def _jobs(traces: dict[File, Trace]) -> Iterator[tuple[str, list[Trace]]]:
    """Traces are of one job's ranks if they have the same steps, and no rank twice."""
    groups: dict[object, dict[File, Trace]] = defaultdict(dict)
    for file, trace in traces.items():
        groups[trace.world_size, bool(trace.card), tuple(steps_of(trace))][file] = trace
    for group in groups.values():
        ranks = {trace.rank for trace in group.values()} - {None}
        if len(ranks) == len(group) > 1:
            yield next(iter(group)).folder.name, sorted(group.values(), key=lambda it: it.rank or 0)
        else:
            yield from ((file.name, [trace]) for file, trace in group.items())
