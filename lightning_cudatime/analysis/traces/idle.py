"""Says what the device was waiting for whenever it stood idle."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from math import inf

from lightning_cudatime.analysis.traces.blocking import Block
from lightning_cudatime.analysis.traces.index import Index
from lightning_cudatime.analysis.traces.intervals import Cover
from lightning_cudatime.model.kineto import MICROSECONDS, Event
from lightning_cudatime.model.traces import Idle

_LEAST_PAUSE = 5000.0  # No operator takes this long to launch.


def share_out_idle(
    index: Index, blocks: list[Block], window: Cover, repeats: int
) -> tuple[Idle, float]:
    """With the part of the wait for launches that is in long pauses. Each block gets its part too.

    Without a blocking call, the host would be ahead by that call's length. So as much of the idle
    time that follows is the call's doing, for one step, and the latest call's first.
    """
    launches = loader = gloo = queued = pauses = 0.0
    step, scale = window.overlap(window) / repeats, MICROSECONDS / repeats
    elsewhere = index.fetches | Cover.of(index.gloo if index.on_gpu else ())
    to_come, leads = deque(blocks), list[tuple[Block, float]]()
    for start, end, work in _gaps(index.work):
        launch = index.launch_of(work) if work else None
        if work and (not launch or launch.end <= start):
            queued += window.within(start, end)
            continue
        while to_come and to_come[0].call.start < end:
            block = to_come.popleft()
            leads.append((block, block.end - block.call.start))
        for first, last, counts in _cut(start, end, window):
            in_fetch, in_either = index.fetches.within(first, last), elsewhere.within(first, last)
            left = max(last - first - in_either, 0.0)
            while leads and left > 0 and first - leads[-1][0].end < step:
                block, lead = leads.pop()
                part = min(lead, left)
                block.idle, left = block.idle + part * counts, left - part
                leads += [(block, lead - part)] * (lead > part)
            if counts:
                launches, loader = launches + left, loader + in_fetch
                gloo, pauses = gloo + in_either - in_fetch, pauses + left * (left >= _LEAST_PAUSE)
    blocking = sum(block.idle for block in blocks)
    parts = launches, loader, blocking, gloo, queued
    return Idle(*(part * scale for part in parts)), pauses * scale


def _gaps(work: list[Event]) -> Iterator[tuple[float, float, Event | None]]:
    """With the work that ends each."""
    reached = -inf
    for event in work:
        if event.start > reached:
            yield reached, event.start, event
        reached = max(reached, event.start + event.length)
    yield reached, inf, None


def _cut(start: float, end: float, window: Cover) -> Iterator[tuple[float, float, bool]]:
    """Into the parts outside the window and inside it."""
    for first, last in window.between(start, end):
        if -inf < start < first:
            yield start, first, False
        yield first, (start := last), True
    if -inf < start < end < inf:
        yield start, end, False
