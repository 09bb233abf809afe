"""Has each trace read by another process, saves it, and keeps the answer for the snapshot."""

from __future__ import annotations

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from lightning_cudatime.failures import SAVING, TRACING, warn
from lightning_cudatime.measure.session import Session
from lightning_cudatime.measure.tracer import Folder
from lightning_cudatime.model.kineto import PACKED_FILE
from lightning_cudatime.model.traces import Trace, Tracing
from lightning_cudatime.running.monitor import BlockingCall
from lightning_cudatime.storage import names
from lightning_cudatime.storage.run_folder import RunFolder

_MOST_SECONDS_TO_READ, _MOST_SECONDS_TO_WAIT = 600, 60
_MOST_SAVED_MIB = 128
_UNREAD = "it could not be read, as a warning has said."
_NO_DEVICE_EVENTS = (
    "it has no device events. CUPTI may be missing, or held by another profiler such as Nsight "
    "Systems."
)


class TraceReader:
    def __init__(self, session: Session, folder: RunFolder | None) -> None:
        self._session, self._folder = session, folder
        self._call = BlockingCall(session.failures, TRACING)

    def start(self, tracing: Tracing, folder: Folder | None = None) -> None:
        self._call.start(**{tracing.order.id: partial(self._finish, tracing, folder)})

    def wait(self) -> None:
        if not self._call.wait(0):
            with self._session.listener(callee=("wait", "taking a trace")):
                self._call.wait(_MOST_SECONDS_TO_WAIT)

    def _finish(self, tracing: Tracing, folder: Folder | None) -> None:
        tracer, rank = self._session.tracer, self._session.identity.rank
        if folder:
            with folder as name:
                tracing = self._with_answer(tracing, Path(name))
        if tracing.problem and tracing.problem is not _UNREAD:
            warn(f"the trace of rank {rank}: {tracing.problem} Training goes on.")
        if tracer.result and not tracing.trace:
            tracing = replace(tracing, trace=tracer.result.trace, file=tracer.result.file)
        tracer.result = tracing

    def _with_answer(self, tracing: Tracing, folder: Path) -> Tracing:
        try:
            trace = _read(folder)
        except (OSError, subprocess.SubprocessError, ValueError) as error:
            lines = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()
            # Only the warning has the message, which may quote the trace.
            warn(f"the trace could not be read: {lines[-1] if lines else error}")
            return replace(tracing, problem=_UNREAD)
        has_missed = self._session.identity.device.type != "cpu" and not trace.card
        problem = _NO_DEVICE_EVENTS if has_missed else tracing.problem
        file = None
        if (packed := folder / PACKED_FILE).stat().st_size > _MOST_SAVED_MIB << 20:
            problem = f"it was read, but not saved, as it is over {_MOST_SAVED_MIB} MiB."
        else:
            file = self._session.failures.run(SAVING, self._save, packed)
        trace = replace(trace, has_missed_the_card=has_missed, rank=self._session.identity.rank)
        return replace(tracing, problem=problem, trace=trace, file=file)

    def _save(self, packed: Path) -> str | None:
        """In place of this rank's last, so that the folder stays bounded."""
        if not self._folder:
            return None
        name = names.trace_file(self._session.identity.id, self._session.identity.rank)
        self._folder.replace(name, packed.read_bytes())
        return name


def _read(folder: Path) -> Trace:
    """Parsing takes much memory, and would hold the GIL."""
    done = subprocess.run(
        [sys.executable, "-m", "lightning_cudatime.storage.packing", folder],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=_MOST_SECONDS_TO_READ,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    return msgspec.json.decode(done.stdout, type=Trace)
