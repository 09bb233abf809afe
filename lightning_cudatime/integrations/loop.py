"""The adapter for a loop of the user's own. It sees only fetches and `phase` blocks."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_cudatime.failures import THE_REST, TIMING, Domain, warn
from lightning_cudatime.integrations import ddp
from lightning_cudatime.measure.inputs import INPUTS
from lightning_cudatime.measure.listener import Listener
from lightning_cudatime.measure.marker import HAS_BATCH
from lightning_cudatime.measure.torch_internals import operations_recorded
from lightning_cudatime.model import phases
from lightning_cudatime.model.keys import epoch_values, row_values
from lightning_cudatime.model.phases import BACKWARD, COMPUTE, FORWARD, OPTIMIZER, STAGES
from lightning_cudatime.model.schema import Summary
from lightning_cudatime.running.run import Run

LogFunction = Callable[[dict[str, float], int], object]

_PASSES = frozenset({FORWARD, BACKWARD})
# A loop that has only fetched for longer is skipping batches, and must not seem to hang.
_LONGEST_WINDOW_NANOSECONDS = 10 * 10**9
_BRIEF_PART = 0.02  # Of the last step's length


@dataclass(eq=False)
class Pass:
    """One pass over a wrapped loader."""

    stage: str
    iterator: Iterator[Any]
    is_new: bool = True


@dataclass
class _Steps:
    fetches_before: int  # The first of them
    length: int = 0  # Of the last, on the host


class LoopAdapter:
    """An iteration runs from a fetch to the next, or until another loop or the epoch's end.

    Fetches with no step between them are one window, and share an iteration.
    """

    def __init__(
        self, run: Run, model: nn.Module, log_fn: LogFunction | None, row_interval: int
    ) -> None:
        self.run, self.failures = run, run.failures
        self._session, self._marker = run.session, run.session.marker
        self._model, self._log_fn = model, log_fn
        self._marker.row_interval = row_interval if log_fn and run.group.rank == 0 else 0
        self._owner: tuple[int, int] | None = os.getpid(), get_ident()
        self._ddp: DistributedDataParallel | None = None
        self._hider_of_waits: str | None = None
        self._fetched: list[Pass] = []  # In the open iteration, which is the first one's
        self._postponed: Pass | None = None  # Whose step is still to come, after another loop
        self._has_failed = False
        self._marked: dict[str, set[str]] = defaultdict(set)  # The parts of each stage's steps
        self._fetches: Counter[str] = Counter()
        self._window = self._last_window = 0  # The batches of the open iteration, and the last
        self._operations = 0  # That autograd had recorded when its first batch came
        self._fetched_at = 0  # The recorder's age after the last fetch
        self._steps: dict[str, _Steps] = {}  # Of the stages in which a step has been seen
        self._warnings: set[str] = set()

    def attach(self) -> None:
        if self.run.group.size == 1:
            return
        self._hider_of_waits = ddp.hider_of_waits(self._model)
        if len(wrappers := ddp.ddp_wrappers(self._model)) == 1:
            self._ddp = wrappers[0]
            ddp.mark_buffer_broadcast(self._session.cleanup, self._ddp, self._session)

    def start_loader(self, stage: str) -> Listener | None:
        """Gives what the call of `iter` is to be inside of, or None if it is not timed."""
        if not self._is_the_loops_fetch():
            return None
        self._end_iteration()
        return self._session.loader_start(stage)

    def start_pass(self, stage: str, loader: object, iterator: Iterator[Any]) -> Pass:
        if stage == "train":
            self._marker.follow(self._ddp)
        self._session.describe_loaders(stage, [getattr(loader, "iterable", loader)])  # As in tqdm
        return Pass(stage, iterator)

    def start_fetch(self, of: Pass) -> bool:
        """Says whether it is timed."""
        if not self._is_the_loops_fetch():
            return False
        fetched, marker = self._fetched, self._marker
        if of in fetched and self._is_before_its_step():
            marker.enter(phases.DATA)
            return True
        if of in fetched:
            self._count()
            fetched.clear()
        elif fetched and fetched[0].stage == of.stage and marker.position == HAS_BATCH:
            marker.enter(phases.DATA)  # It is zipped with the loader that has just been read.
            return True
        else:
            self._end_iteration()
            marker.start_loop(of.stage)
        if self._postponed is of:
            self._postponed = None
        if of.is_new:
            marker.start_loader()
        marker.start_fetch()
        self._has_failed = False
        return True

    def stop_fetch(self, of: Pass, batch: Any) -> None:
        is_first, of.is_new = not self._fetched, False
        if of not in self._fetched:
            self._fetched.append(of)
        if is_first:
            # Unless the model's passes have blocks, they are in what has none.
            self._marker.start_batch(
                phases.BEFORE_STEP if self._marked[of.stage] & _PASSES else COMPUTE
            )
            self._fetches[of.stage] += 1
            self._window, self._operations = 0, operations_recorded()
        else:
            self._marker.leave()
        if of is self._fetched[0]:
            self._take(of, batch)
        self._fetched_at = self._session.recorder.age()

    def _take(self, of: Pass, batch: Any) -> None:
        session = self._session
        session.work.count((of.stage, None), batch, joins=self._window > 0)
        self._window += 1
        self.failures.run(INPUTS, session.inputs[of.stage].see, lambda: [of.iterator], batch)
        session.poll_if_due(self._write_rows)

    def fail_fetch(self, of: Pass, error: BaseException) -> None:
        """A window that the loader's end has cut short still has its step to come."""
        if isinstance(error, StopIteration) and of in self._fetched:
            self._marker.leave()
        else:
            self._abandon_iteration()

    def stop_pass(self, of: Pass) -> None:
        """After a `break` or an exception. If the iterator is kept, it comes much later."""
        if self._is_on_the_loops_thread():
            if self._fetched[:1] == [of]:
                self._end_iteration()
            if self._postponed is of:
                self._postponed = None

    def enter_block(self, phase: str) -> None:
        if not self._is_on_the_loops_thread():
            return
        marker = self._marker
        if self._postponed and not self._fetched and self._session.recorder.phase() is None:
            marker.start_loop(self._postponed.stage)
            marker.start_batch()
            self._fetched, self._postponed, self._has_failed = [self._postponed], None, False
        stage = self._fetched[0].stage if self._fetched else None
        if phase in (BACKWARD, OPTIMIZER) and (not stage or (stage != "train" and self._postponed)):
            self._warn_once(
                "a training step ran outside the iterations of a wrapped loader, and is not timed. "
                "Wrap what the loop takes each batch from, as in timer.wrap(cycle(loader))."
            )
        if stage and phase in phases.STEP:
            marked = self._marked[stage]
            is_in_no_block = self._session.recorder.phase() == phases.COLUMNS[COMPUTE]
            if phase in _PASSES and not marked & _PASSES and is_in_no_block:
                marker.relabel(phases.BEFORE_STEP)
            marked.add(phase)
            marker.enter(phase, then=phases.AFTER_STEP if marked & _PASSES else COMPUTE)
        elif stage:
            marker.enter(phase)

    def leave_block(self, has_failed: bool) -> None:
        if self._fetched and self._is_on_the_loops_thread():
            self._has_failed = has_failed
            self._marker.leave()

    def finish_epoch(self, *, is_last: bool = False) -> dict[str, float]:
        self.failures.run(TIMING, self._settle)
        is_the_rank = self.run.process == os.getpid()
        epoch = self.run.finish_epoch(STAGES, reduces=is_the_rank and self.run.group.has_peers)
        if not is_last:
            self.failures.run(THE_REST, self.run.reporter.finish_epoch)
        reductions = self.run.options.reductions
        parts = (epoch_values(series, totals, reductions, "") for series, totals in epoch.items())
        return {name: value for part in parts for name, value in part.items()}

    def close(self, error: BaseException | None) -> Summary | None:
        self.failures.run(TIMING, self._end_iteration)
        self.failures.run(TIMING, self._write_rows)
        self._owner = None
        return self.run.close(error)

    def _settle(self) -> None:
        self._end_iteration()
        self._session.wait_for_device()
        for stage in STAGES:
            self._marker.end_rows(stage)
        self._write_rows()

    def _write_rows(self) -> None:
        for series, step, means in self._session.poll():
            if self._log_fn:
                self.failures.run(Domain("log_fn"), self._log_fn, row_values(series, means), step)

    def _end_iteration(self) -> None:
        """If its step is still to come, that will be the iteration."""
        if not self._fetched:
            return
        of = self._fetched[0]
        may_have_blocks = self._marked[of.stage] or self._fetches[of.stage] == 1
        if may_have_blocks and self._marker.position == HAS_BATCH:
            self._postponed = of
        elif not self._has_failed:
            self._count()
        self._abandon_iteration()

    def _abandon_iteration(self) -> None:
        self._fetched.clear()
        self._marker.end_iteration()

    def _is_before_its_step(self) -> bool:
        """A step shows by its blocks, or by autograd's work. A loop need have neither."""
        stage, recorder = self._fetched[0].stage, self._session.recorder
        pause = recorder.age() - self._fetched_at
        if self._marker.position != HAS_BATCH or operations_recorded() != self._operations:
            if stage not in self._steps:
                self._steps[stage] = _Steps(self._fetches[stage] - 1)
            self._steps[stage].length = pause
            return False
        if not (steps := self._steps.get(stage)):
            return False
        # Without blocks, only its length tells a step under `no_grad` from none.
        may_have_stepped = not self._marked[stage] and pause > _BRIEF_PART * steps.length
        is_long = recorder.age() - recorder.last_boundary() > _LONGEST_WINDOW_NANOSECONDS
        return not (may_have_stepped or is_long)

    def _count(self) -> None:
        stage = self._fetched[0].stage
        self._marker.finish_batch()
        self._marker.number_batch((stage, None))
        if self._window == self._last_window:  # Not by a skipped batch, or by an epoch's last ones
            self._session.inputs[stage].window = self._window
        if (steps := self._steps.get(stage)) and 0 < steps.fetches_before < self._window:
            self._session.stepless[stage] = steps.fetches_before
        self._last_window = self._window
        if self.run.group.size > 1 and stage == "train":
            unmarked = (
                None if BACKWARD in self._marked[stage] else 'a step without phase("backward")'
            )
            self._session.hider_of_waits = self._hider_of_waits or unmarked

    def _is_on_the_loops_thread(self) -> bool:
        return (os.getpid(), get_ident()) == self._owner

    def _is_the_loops_fetch(self) -> bool:
        if not (is_here := self._is_on_the_loops_thread()) and self._owner:
            self._warn_once(
                "a wrapped loader is being read by another thread or process than the one that "
                "made the LoopTimer, and is not timed there. Wrap what the loop itself reads."
            )
        return is_here

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)
