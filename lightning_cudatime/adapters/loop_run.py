"""The run of a user's own loop: its wrapped loaders, its blocks, and where the ranks meet."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from threading import get_ident
from typing import Any, TypeVar, get_args

import torch
import torch.distributed as dist
from torch import nn

from lightning_cudatime.adapters.loop_timing import LoopTiming, Pass
from lightning_cudatime.engine.destination import agree_on_destination
from lightning_cudatime.engine.run import Run
from lightning_cudatime.failures import FuseBox, warn
from lightning_cudatime.marks.instruments import Place
from lightning_cudatime.options import Options
from lightning_cudatime.phases import Stage
from lightning_cudatime.probes import of_torch
from lightning_cudatime.ranks.collectives import Collectives, has_process_group
from lightning_cudatime.statistics.keys import epoch_values
from lightning_cudatime.summary import Payer, Status, Summary

T = TypeVar("T")


class LoopRun:
    def __init__(self, model: nn.Module, device: torch.device, options: Options) -> None:
        rank, size = (dist.get_rank(), dist.get_world_size()) if has_process_group() else (0, 1)
        if not has_process_group() and os.environ.get("WORLD_SIZE", "1") != "1":
            warn(
                "there is no process group yet, so this LoopTimer takes its rank for the only one."
            )
        broadcast = Collectives(device).broadcast if size > 1 else lambda own: own
        place = Place(rank, size, device, fuses := FuseBox(rank))
        destination = agree_on_destination("loop", place, options.dirpath, broadcast)
        inner = next((wrapper.module for wrapper in of_torch.ddp_wrappers(model)), model)
        log = logging.getLogger("lightning_cudatime")
        self._run = Run(place, destination, options, inner, log)
        self._options = options
        self._has_peers = size > 1
        self._owner = os.getpid(), get_ident()
        self._timing = timing = LoopTiming(self._run, model)
        self._fuse = fuse = self._run.instruments.fuse
        self.last_resort = fuses.retry("the LoopTimer")
        self.summary = self._run.summary
        self._start_fetch = fuse.protect(timing.start_fetch)
        self._stop_fetch = fuse.protect(timing.stop_fetch)
        self._enter_block = fuse.protect(timing.enter_block)
        self._leave_block = fuse.protect(timing.leave_block)
        watch = self._run.instruments.host_calls.watch
        self._loader_starts = {it: watch(Payer("loader_start", it)) for it in get_args(Stage)}
        self._is_closed = self._has_warned_of_thread = False
        fuse.run(timing.attach)

    def start_pass(self, loader: Iterable[T], stage: Stage) -> tuple[Iterator[T], Pass | None]:
        """Starts the loader at once, as `iter` would: it may draw a seed."""
        if not self._is_timing_here():
            self._warn_of_thread()
            return iter(loader), None
        self._fuse.run(self._timing.end_iteration)
        with self._loader_starts[stage]:
            iterator = iter(loader)
        return iterator, self._fuse.run(self._timing.start_pass, stage, loader, iterator)

    def fetch(self, of: Pass) -> Any:
        if not self._is_timing_here():
            self._warn_of_thread()
            return next(of.iterator)
        self._start_fetch(of)
        try:
            batch = next(of.iterator)
        except BaseException:
            self._fuse.run(self._timing.abandon_fetch)
            raise
        self._stop_fetch(of, batch)
        return batch

    def stop_pass(self, of: Pass) -> None:
        if self._is_timing_here():
            self._fuse.run(self._timing.stop_pass, of)

    def enter_block(self, phase: int) -> None:
        if self._is_timing_here():
            self._enter_block(phase)

    def leave_block(self, *, has_failed: bool) -> None:
        if self._is_timing_here():
            self._leave_block(has_failed=has_failed)

    def finish_epoch(self) -> dict[str, float]:
        epoch = self._run.take_epoch(get_args(Stage), of_all_ranks=self._settle())
        self._run.save_epoch()
        values: dict[str, float] = {}
        for of, series in epoch.by_series().items():
            values |= epoch_values(of, series, self._options)
        return values

    def finish(self) -> None:
        self._settle()

    def close(self, status: Status, *, prints: bool) -> Summary | None:
        if os.getpid() != self._owner[0]:  # A forked child's exit is not the run's end.
            return None
        self._fuse.run(self._timing.end_iteration)
        self._is_closed = True
        return self._run.close(status, prints=prints)

    def _settle(self) -> bool:
        """Waits for the device and the other ranks. Says whether it has their figures."""
        instruments = self._run.instruments
        for step in (self._timing.end_iteration, instruments.wait_for_device, instruments.poll):
            self._fuse.run(step)
        self._run.book_gauges(get_args(Stage))
        can_meet = self._has_peers and has_process_group() and os.getpid() == self._owner[0]
        return can_meet and self._run.meet()

    def _is_timing_here(self) -> bool:
        return (os.getpid(), get_ident()) == self._owner and not self._is_closed

    def _warn_of_thread(self) -> None:
        if not (self._is_closed or self._has_warned_of_thread):
            self._has_warned_of_thread = True
            warn(
                "a wrapped loader is being read by another thread or process than the one that "
                "made the LoopTimer, and is not timed there. Wrap what the loop itself reads."
            )
