"""Asks a running job for a trace through its run folder, and waits for the answer."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic, sleep

from lightning_cudatime.analysis.traces.traced import is_answered
from lightning_cudatime.errors import CommandError
from lightning_cudatime.model.traces import MOST_RANKS
from lightning_cudatime.storage import names
from lightning_cudatime.storage.request_file import leave_request
from lightning_cudatime.storage.run_folder import LONGEST_GAP_SECONDS, RunFolder
from lightning_cudatime.storage.saved_run import SavedRun, open_run
from lightning_cudatime.words import rank_ranges

_POLL_SECONDS = 0.5
_SECONDS_TO_TAKE_IT, _MOST_SILENT_SECONDS = 15, LONGEST_GAP_SECONDS + 15
_INSTEAD = 'To trace its next run, give the timer profile="auto".'


def ask_for_a_trace(run: SavedRun, steps: int, ranks: Sequence[range] | None) -> SavedRun:
    """Gives the run once it has the answer."""
    summary, place = run.summary, run.folder
    if summary.status != "running":
        raise CommandError(f"{place}: the job has ended. {_INSTEAD}")
    if ranks and max(it[-1] for it in ranks) >= summary.world_size:
        raise CommandError(f"{place}: the job has only {rank_ranges([range(summary.world_size)])}")
    chosen = sorted(set().union(*ranks)) if ranks else None
    if chosen and len(chosen) > MOST_RANKS:
        raise CommandError(f"at most {MOST_RANKS} ranks can be traced at once")
    if not run.ranks or run.ranks[0].rank:
        raise CommandError(f"{place}: only rank 0 takes requests, and its file is not here")

    folder = RunFolder(str(place))
    request = leave_request(folder, summary.id, steps, chosen)
    try:
        return _await_answer(run, folder, request.id, str(place / names.rank_file(summary.id, 0)))
    except BaseException:
        folder.take(names.request_file(request.id), 1)
        raise


def _await_answer(run: SavedRun, folder: RunFolder, order: str, location: str) -> SavedRun:
    start = heard = monotonic()
    while not is_answered(run.summary, order):
        wall, now = run.summary.run["wall"], monotonic()
        has_ended = run.summary.status != "running"
        hangs = any(finding.kind == "hang" for finding in run.summary.findings)
        is_stuck = hangs or now - heard > _MOST_SILENT_SECONDS
        tracing = run.summary.ranks[0].tracing
        if (has_ended or is_stuck) and tracing and tracing.order.id == order:
            break  # Rank 0's answer must do, as the others' will not come.
        if has_ended:
            raise CommandError(f"the job ended before it could be traced. {_INSTEAD}")
        is_late = now - start > _SECONDS_TO_TAKE_IT
        if is_late and names.request_file(order) in folder.names_in(names.REQUESTS):
            raise CommandError(
                f"the job has not taken the request in {_SECONDS_TO_TAKE_IT} s. It may have been "
                "killed, or run a release that takes none."
            )
        if is_stuck:
            raise CommandError("the job has taken the request, but has since hung or been killed")
        sleep(_POLL_SECONDS)
        run = open_run(location)
        heard = heard if run.summary.run["wall"] == wall else monotonic()
    return run
