"""Reads the training steps of a torch.profiler trace. Times are in milliseconds.

A mark that the host makes at some time is reached at the later of that time and the end of the last
work that was launched before it on the training stream. That puts each phase on both clocks.
"""

import gzip
import json
import re
import statistics
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

_KERNEL, _COPIES = "kernel", ("memcpy", "memset", "gpu_memcpy", "gpu_memset")
_CALLS = ("runtime", "cuda_runtime", "cuda_driver")
_ON_HOST = (*_CALLS, "operator", "cpu_op", "user_annotation")

_FETCH = r"enumerate\(DataLoader\)"
_UPDATE = r"Optimizer\.step#"
_BACKWARD = r"autograd::engine|torch::autograd::AccumulateGrad|\w+Backward\d*$"
_LAST_GRADIENT = r"torch::autograd::AccumulateGrad"
_BLOCKING = r"(cuda|hip|cu)(Stream|Device|Event|Ctx)Synchronize"

_INSTANT = 1e-4


class Event(NamedTuple):
    start: float
    end: float
    name: str
    category: str
    lane: tuple[object, object]  # A process and a thread, or a card and a stream
    args: dict[str, Any]

    @property
    def is_collective(self) -> bool:
        return self.category == _KERNEL and self.name.lower().startswith(("nccl", "rccl"))


class Launch(NamedTuple):
    at: float  # On the host
    work: Event


class Phase(NamedTuple):
    name: str  # "data", a block of LoopTimer, "gradient_sync" or "other"
    start: float  # On the host
    end: float


class Cover:
    """The union of some intervals."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for event in sorted(events, key=lambda event: event.start):
            if self._ends and event.start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], event.end)
            else:
                self._starts.append(event.start)
                self._ends.append(event.end)

    def within(self, start: float, end: float) -> float:
        places = range(bisect_right(self._ends, start), bisect_left(self._starts, end))
        return sum(min(self._ends[at], end) - max(self._starts[at], start) for at in places)


class Trace:
    def __init__(self, path: Path) -> None:
        """Raises OSError or ValueError with the cause."""
        events = _read(path)
        self.host = [event for event in events if event.category in _ON_HOST]
        work = [event for event in events if event.category in (_KERNEL, *_COPIES)]
        streams = Counter(it.lane for it in work if it.category == _KERNEL and not it.is_collective)
        self._stream = max(streams, key=streams.__getitem__, default=(None, None))
        work = [event for event in work if event.lane[0] == self._stream[0]]  # On the same card
        kernels = [event for event in work if event.category == _KERNEL]
        self._collectives = [kernel for kernel in kernels if kernel.is_collective]
        self.has_peers = bool(self._collectives)
        self.kernels = Cover(kernels)
        self.computing = Cover(kernel for kernel in kernels if not kernel.is_collective)

        calls = (it for it in self.host if it.category in _CALLS and "correlation" in it.args)
        self._calls = {call.args["correlation"]: call for call in calls}
        self._launches = list(map(self._launch_of, work))
        self.queue = _with_launch_times(
            [it for it in self._launches if it.work.lane == self._stream]
        )

        self.steps = [list(self._phases(*bounds)) for bounds in pairwise(self._boundaries())]
        if not any(phase.name == "backward" for step in self.steps for phase in step):
            raise ValueError("it has no whole training step")
        self._add_waits_for_gradients()
        self._launched = list(accumulate((it.at for it in self.queue), max))
        self.first_step = self._count_warm_up()
        del self.steps[: self.first_step]

    def reached(self, at: float) -> float:
        """When the device reaches a mark that the host makes then."""
        place = bisect_left(self._launched, at)
        return max(at, self.queue[place - 1].work.end) if place else at

    def named(self, pattern: str, start: float = -inf, end: float = inf) -> list[Event]:
        first, last = (bisect_left(self.host, at, key=lambda it: it.start) for at in (start, end))
        return list(filter(lambda it: re.match(pattern, it.name), self.host[first:last]))

    def copies_to_device(self, start: float, end: float) -> list[Launch]:
        return [it for it in self._launches if start <= it.at < end and "HtoD" in it.work.name]

    def blocked(self, start: float, end: float) -> float:
        """How long the host was in calls that wait for the device."""
        names = ("Pageable", "DtoH")
        copies = (it.work for it in self._launches if any(name in it.work.name for name in names))
        calls = (self._calls.get(copy.args.get("correlation")) for copy in copies)
        return Cover([*filter(None, calls), *self.named(_BLOCKING, start, end)]).within(start, end)

    def _launch_of(self, work: Event) -> Launch:
        call = self._calls.get(work.args.get("correlation"))
        return Launch(min(call.start, work.start) if call else -inf, work)

    def _boundaries(self) -> list[float]:
        """A step runs from a fetch to the next, or else from a profiler's step or an update."""
        steps, updates = self.named("ProfilerStep#"), self.named(_UPDATE)
        loop = {event.lane for event in (*steps, *updates)}
        self._fetches = [it for it in self.named(_FETCH) if it.lane in loop or not loop]
        starts = [fetch.start for fetch in self._fetches]
        # Of several loaders, the first begins the step.
        starts[1:] = [end for start, end in pairwise(starts) if self.named(_BACKWARD, start, end)]
        marked = [step.start for step in steps] + [step.end for step in steps] * (len(steps) == 1)
        choices = (starts, marked, [update.end for update in updates])
        return next((choice for choice in choices if len(choice) > 1), [])

    def _phases(self, start: float, end: float) -> Iterator[Phase]:
        backward, updates = self.named(_BACKWARD, start, end), self.named(_UPDATE, start, end)
        forward_end = backward[0].start if backward else end
        fetches = [fetch.end for fetch in self._fetches if start <= fetch.start < forward_end]
        ends = {"data": max(fetches, default=start)}
        ends["transfer"] = self._end_of_transfer(ends["data"], forward_end)
        ends["forward"] = forward_end
        if backward:
            ends["backward"] = max(event.end for event in backward)
            update = next((it.start for it in updates if it.start >= ends["backward"]), end)
            if self.has_peers and (gradients := self.named(_LAST_GRADIENT, start, end)):
                ends["backward"] = gradients[-1].end
                # Autograd's thread goes on to wait for NCCL, and to copy the buckets back.
                rest = self.named("", gradients[-1].start, update)
                own = (it.end for it in rest if it.lane == gradients[-1].lane)
                ends["gradient_sync"] = min(max(own), update)
        if updates:
            ends["optimizer"] = updates[-1].end
        elif backward:  # One that is not torch's has no name in the trace.
            launched = (it.at + _INSTANT for it in self.queue if start <= it.at < end)
            ends["optimizer"] = max(launched, default=start)
        for name, until in (ends | {"other": end}).items():
            if (until := min(until, end)) > start or name == "data":
                yield Phase(name, start, until)
                start = until

    def _end_of_transfer(self, start: float, end: float) -> float:
        """The copies on the training stream before the first kernel, with the host's wait."""
        until = start
        for at, work in (it for it in self.queue if start <= it.at < end):
            if work.category == _KERNEL:
                end = at
                break
            if "HtoD" in work.name and (call := self._calls.get(work.args.get("correlation"))):
                until = call.end
        waits = self.named(_BLOCKING, until, end) if until > start else []
        return waits[0].end if waits else until

    def _add_waits_for_gradients(self) -> None:
        """A stream's wait for NCCL is no event. It shows only in the late start of the next."""
        for phase in (it for step in self.steps for it in step if it.name == "gradient_sync"):
            place = next((n for n, it in enumerate(self.queue) if it.at >= phase.end), 0)
            if not place:
                continue
            free, taken = max(self.queue[place - 1].work.end, phase.end), self.queue[place].work
            if ends := [it.end for it in self._collectives if free < it.end <= taken.start]:
                wait = Event(max(ends), max(ends), "wait", "wait", self._stream, {})
                self.queue.insert(place, Launch(phase.end - _INSTANT, wait))

    def _count_warm_up(self) -> int:
        """With the steps that begin at another lead than the later ones, as the profiler's do."""
        reached = self.reached
        lengths = [reached(it[-1].end) - reached(it[0].end) for it in self.steps]  # After the fetch
        leads = [reached(it[0].start) - it[0].start for it in self.steps]
        usual = statistics.median_low(lengths)
        count = next(place for place, length in enumerate(lengths) if length <= 2 * usual)
        while len(later := leads[count + 1 :]) > 1:
            if min(later) - 0.1 * usual <= leads[count] <= max(later) + 0.1 * usual:
                break
            count += 1
        return count


def _with_launch_times(queue: list[Launch]) -> list[Launch]:
    """Work whose launch is missing was launched before the trace began, or else just in time."""
    first, following = next((n for n, it in enumerate(queue) if it.at > -inf), len(queue)), inf
    for place in reversed(range(first, len(queue))):
        at, work = queue[place]
        queue[place] = Launch(following := at if at > -inf else min(work.start, following), work)
    return queue


def _read(path: Path) -> list[Event]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            document = json.load(file, strict=False)  # Kernels' names may hold control characters.
        listed = document["traceEvents"] if isinstance(document, dict) else document
        spans = [event for event in listed if event.get("ph") == "X"]
        origin = min((float(event["ts"]) for event in spans), default=0)
        return sorted((_event(event, origin) for event in spans), key=lambda it: it[:2])
    except (EOFError, ValueError) as error:
        raise ValueError(f"it is cut short, or is not JSON ({error})") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("it is not a trace of torch.profiler") from error


def _event(event: dict[str, Any], origin: float) -> Event:
    start = (float(event["ts"]) - origin) / 1000
    name, category = event["name"], event.get("cat", "").lower()
    lane = event.get("pid"), event.get("tid")
    return Event(
        start,
        start + float(event.get("dur", 0)) / 1000,
        name,
        category,
        lane,
        event.get("args") or {},
    )
