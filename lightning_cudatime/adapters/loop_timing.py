"""Turns the fetches and the blocks of a user's own loop into one rank's marks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_cudatime import phases
from lightning_cudatime.engine.run import Run
from lightning_cudatime.failures import warn
from lightning_cudatime.marks.inputs import InputWatch
from lightning_cudatime.phases import Stage
from lightning_cudatime.probes import of_torch
from lightning_cudatime.probes.taps import Watch, keep_until

_PASSES = frozenset({phases.FORWARD, phases.BACKWARD})
_TRAINING = frozenset({phases.BACKWARD, phases.OPTIMIZER})
_STEP = _PASSES | _TRAINING


@dataclass(eq=False)
class Pass:
    """One pass over a wrapped loader."""

    stage: Stage
    iterator: Iterator[Any]
    inputs: InputWatch
    fetch_phase: int = phases.LOADER_START
    unseen: int = 0  # How many batches `inputs` need not be shown


class LoopTiming:
    """An iteration runs from a fetch to the next, or until another loop or the epoch's end."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        self._instruments = instruments = run.instruments
        self._recorder = instruments.recorder
        self._ddp: DistributedDataParallel | None = None
        self._open: Pass | None = None  # Whose batch the loop is working on
        self._postponed: Pass | None = None  # Whose step is still to come, after another loop
        self._fetched: list[Pass] = []  # In the open iteration
        self._step_has_begun = self._has_failed = self._has_warned = False
        self._blocks: list[int] = []
        self._marked: dict[Stage, set[int]] = defaultdict(set)  # The parts of its steps
        self._fetches: Counter[Stage] = Counter()
        self._iterations: Counter[Stage] = Counter()
        self._hider_of_waits: str | None = None

    def attach(self) -> None:
        instruments = self._instruments
        instruments.attach()
        if instruments.place.world_size == 1:
            return
        wrappers = of_torch.ddp_wrappers(self._model)
        if len(wrappers) != 1:
            self._hider_of_waits = "a model that is not one DistributedDataParallel"
            return
        if any(isinstance(part, nn.SyncBatchNorm) for part in self._model.modules()):
            self._hider_of_waits = "SyncBatchNorm"
        self._ddp, protect = wrappers[0], instruments.fuse.protect
        watch = Watch([protect(self._start_buffer_broadcast)], [protect(self._resume)])
        keep_until(instruments.attached, of_torch.tap_buffer_broadcast(self._ddp, watch))

    def start_pass(self, stage: Stage, loader: object, iterator: Iterator[Any]) -> Pass:
        if stage == "train":
            self._instruments.gradients.follow(self._ddp)
        loader = getattr(loader, "iterable", loader)  # What tqdm wraps
        return Pass(stage, iterator, self._instruments.enter_loop(stage, [loader]))

    def start_fetch(self, of: Pass) -> None:
        if self._is_zipped(of):
            self._recorder.mark(phases.DATA)
            return
        if self._open and of in self._fetched:
            self._count(self._open.stage)
        else:
            self.end_iteration()
        if self._postponed is of:
            self._postponed = None
        self._begin(of.fetch_phase)

    def stop_fetch(self, of: Pass, batch: Any) -> None:
        instruments = self._instruments
        is_first, of.fetch_phase = self._open is None, phases.DATA
        self._fetched.append(of)
        self._open = self._fetched[0]
        self._resume()
        if not is_first:
            return
        self._fetches[of.stage] += 1
        instruments.work.count((of.stage, None), batch, 1)
        of.unseen = of.unseen - 1 if of.unseen else self._show_to_inputs(of, batch)
        instruments.gradients.start_step()
        if instruments.age() >= instruments.next_look:
            instruments.look()
            self._run.keep_summary_current()

    def abandon_fetch(self) -> None:
        self._open = None
        self._recorder.end()

    def stop_pass(self, of: Pass) -> None:
        """After a `break` or an exception. If the iterator is kept, it comes much later."""
        if self._open is of:
            self.end_iteration()
        if self._postponed is of:
            self._postponed = None

    def end_iteration(self) -> None:
        """If its step is still to come, that will be the iteration."""
        if not (of := self._open):
            return
        may_have_blocks = self._marked[of.stage] or self._fetches[of.stage] == 1
        if may_have_blocks and not self._step_has_begun:
            self._postponed = of
        elif not self._has_failed:
            self._count(of.stage)
        self.abandon_fetch()

    def enter_block(self, phase: int) -> None:
        if not self._open and self._postponed and self._recorder.phase() is None:
            self._begin(phases.BEFORE_STEP)
            self._open, self._postponed = self._postponed, None
            self._fetched.append(self._open)
        of = self._open
        if phase in _TRAINING and (not of or (of.stage != "train" and self._postponed)):
            self._warn_of_lost_step()
        if not of:
            return
        if phase in _STEP:
            if (
                phase in _PASSES
                and self._around(of.stage) == self._recorder.phase() == phases.COMPUTE
            ):
                self._recorder.relabel(phases.BEFORE_STEP)
            self._step_has_begun = True
            self._marked[of.stage].add(phase)
        self._blocks.append(phases.COMPUTE if phase in _STEP and of.stage != "train" else phase)
        self._resume()
        self._instruments.gradients.start_backward()

    def leave_block(self, *, has_failed: bool) -> None:
        if self._open and self._blocks:
            self._has_failed = has_failed
            if self._blocks.pop() == phases.BACKWARD:
                self._instruments.gradients.stop_backward()
            self._resume()

    def _is_zipped(self, of: Pass) -> bool:
        """Whether it is another loader's share of the batch that has just been fetched."""
        is_same_stage = self._open is not None and self._open.stage == of.stage
        return is_same_stage and of not in self._fetched and not self._step_has_begun

    def _show_to_inputs(self, of: Pass, batch: Any) -> int:
        return self._instruments.input_fuse.run(of.inputs.see, batch, lambda: [of.iterator]) or 0

    def _begin(self, phase: int) -> None:
        self._recorder.begin(phase)
        self._open = None
        self._step_has_begun = self._has_failed = False
        self._blocks.clear()
        self._fetched.clear()

    def _count(self, stage: Stage) -> None:
        self._recorder.count((stage, None))
        self._recorder.set_step(self._iterations[stage])
        self._iterations[stage] += 1
        if self._instruments.place.world_size > 1 and stage == "train":
            is_marked = phases.BACKWARD in self._marked[stage]
            unmarked = None if is_marked else 'a step without phase("backward")'
            self._instruments.hider_of_waits = self._hider_of_waits or unmarked

    def _start_buffer_broadcast(self) -> None:
        if self._open:
            self._recorder.mark(phases.BUFFER_SYNC)

    def _resume(self) -> None:
        if self._open:
            self._recorder.mark(
                self._blocks[-1] if self._blocks else self._around(self._open.stage)
            )

    def _around(self, stage: Stage) -> int:
        """The phase of what is in no block. Unless the model's passes have one, they are in it."""
        if self._marked[stage].isdisjoint(_PASSES):
            return phases.COMPUTE
        return phases.AFTER_STEP if self._step_has_begun else phases.BEFORE_STEP

    def _warn_of_lost_step(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                "a training step ran outside the iterations of a wrapped loader, and is not timed. "
                "Wrap what the loop takes each batch from, as in timer.wrap(cycle(loader))."
            )
