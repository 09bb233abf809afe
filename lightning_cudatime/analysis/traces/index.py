"""Sorts a trace's events by what they are, whichever release and vendor have written them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import chain
from operator import attrgetter

from lightning_cudatime.analysis.traces.intervals import Cover, Lookup, outermost
from lightning_cudatime.model import kineto
from lightning_cudatime.model.kineto import Event, Recording, Track
from lightning_cudatime.model.phases import DATA, LOADER_START, PHASES

# The kinds of the host's operators and annotations. The first pattern that matches counts.
STEP, UPDATE, FETCH, PHASE, MODULE = "step", "update", "fetch", "phase", "module"
BACKWARD, COLLECTIVE, DETAILS, OPERATOR = "backward", "collective", "details", "operator"
_KINDS = {
    STEP: rf"{kineto.STEP_PREFIX}-?\d{{1,18}}$",
    UPDATE: r"Optimizer\.step#",
    FETCH: r"enumerate\(DataLoader\)|\[pl\]\[profile\]\[\w+\]\.\w+_next$",
    PHASE: f"({'|'.join(PHASES)})$",
    MODULE: r"\[pl\]\[module\]",
    BACKWARD: r"(torch::)?autograd::|\w+Backward\d*$",
    COLLECTIVE: r"(nccl|gloo):",
    DETAILS: r"record_param_comms$",
    OPERATOR: r"[\w.]+::|triton_",
}
_TRACK, _START = attrgetter("pid", "tid"), attrgetter("start")
_COLLECTIVE_KERNEL = re.compile(
    r"(void )?(nccl|rccl|msccl|[^<]*((multimem|_shot)_all_(reduce|gather)|cross_device_reduce))",
    re.IGNORECASE,
)
_COLLECTIVE_OPERATORS = ("c10d::", "_c10d_functional::", "c10d_functional::")
# CUPTI gives the start 0 to a kernel whose record it has not completed.
_EARLIEST_REAL_START = 1e9


@cache
def _kind_of(name: str) -> str | None:
    return next((kind for kind, form in _KINDS.items() if re.match(form, name)), None)


@cache
def _is_a_collective(kernel: str) -> bool:
    return bool(_COLLECTIVE_KERNEL.match(kernel))


class Index:
    """
    Attributes:
        on_gpu: Whether it has device events. Those of the busiest card are taken.
        compute, communication, copies: The device's events, or else the host's that stand in.
        runtime: The calls of CUDA's or HIP's runtime, in order.
        loop: The thread that runs the loop.
    """

    def __init__(self, recording: Recording) -> None:
        by_category: dict[str, list[Event]] = defaultdict(list)
        for event in recording.events:
            by_category[event.category].append(event)

        def events(categories: Iterable[str]) -> list[Event]:
            return [event for category in sorted(categories) for event in by_category[category]]

        self.functions, self.lines = by_category[kineto.FUNCTION], by_category[kineto.LINE]
        self.runtime = sorted(events(kineto.RUNTIME), key=_START)
        self._launches = {it.args.correlation: it for it in reversed(self.runtime)}
        self._launches.pop(None, None)
        self._host: dict[str | None, list[Event]] = defaultdict(list)
        for event in events(kineto.OPERATORS):
            self._host[_kind_of(event.name)].append(event)
        for event in by_category[kineto.ANNOTATION]:
            self._host[None if (kind := _kind_of(event.name)) == OPERATOR else kind].append(event)
        self._outermost: dict[str, dict[Track, Lookup[Event]]] = {}

        self.loop = self._find_loop()
        self.fetches = self._find_fetches()
        self.gloo = [it for it in self.all(COLLECTIVE) if it.name.startswith("gloo")]
        work = self._of_the_busiest_card(events(kineto.KERNELS | kineto.COPIES))
        self.on_gpu = bool(work)
        self.compute: list[Event] = []
        self.communication: list[Event] = []
        self.copies: list[Event] = []
        for event in work:
            if event.category in kineto.COPIES:
                self.copies.append(event)
            elif _is_a_collective(event.name):
                self.communication.append(event)
            else:
                self.compute.append(event)
        if not work:
            self._let_operators_stand_in()
        self.work = sorted(self.compute + self.communication + self.copies, key=_START)

    def all(self, kind: str) -> list[Event]:
        return self._host[kind]

    def outermost(self, kind: str) -> dict[Track, Lookup[Event]]:
        if kind not in self._outermost:
            self._outermost[kind] = {
                track: outermost(its) for track, its in by_track(self.all(kind)).items()
            }
        return self._outermost[kind]

    def around(self, event: Event, kind: str) -> Event | None:
        """The outermost of that kind that an event of the host lies in."""
        lookup = self.outermost(kind).get((event.pid, event.tid))
        return lookup.at(event.start + event.length / 2) if lookup else None

    def launch_of(self, work: Event) -> Event | None:
        """None if that was before the trace began."""
        return self._launches.get(work.args.correlation) if self.on_gpu else work

    def _find_loop(self) -> Track:
        in_backward = set(map(_TRACK, self.all(BACKWARD)))
        marked = self.all(UPDATE) or self.all(STEP)
        tracks = Counter(map(_TRACK, self.all(OPERATOR) or self.runtime))
        known = (it.track for it in marked if it.track in tracks)
        # On a GPU, backward has a thread of its own, which may be the busiest.
        others = (track for track, _ in tracks.most_common() if track not in in_backward)
        return next(chain(known, others, tracks), (None, None))

    def _find_fetches(self) -> Cover:
        """Those of a thread that prefetches keep nothing waiting."""
        marked = (it for it in self.all(PHASE) if it.name in (DATA, LOADER_START))
        return Cover.of([*marked, *(it for it in self.all(FETCH) if it.track == self.loop)])

    def _of_the_busiest_card(self, work: list[Event]) -> list[Event]:
        if any(it.start > _EARLIEST_REAL_START for it in work):
            work = [it for it in work if it.start]
        busy: dict[object, float] = defaultdict(float)
        for event in work:
            busy[event.pid] += event.length
        self.cards = sorted(busy, key=lambda card: -busy[card])
        return [it for it in work if it.pid == self.cards[0]]

    def _let_operators_stand_in(self) -> None:
        self.communication += self.gloo
        of_gloo = {it.track for it in self.gloo} - {self.loop}
        for track, operators in self.outermost(OPERATOR).items():
            for event in () if track in of_gloo else operators:
                if event.name.startswith(_COLLECTIVE_OPERATORS):
                    self.communication.append(event)
                elif event.middle not in self.fetches:
                    self.compute.append(event)


def by_track(events: Iterable[Event]) -> dict[Track, list[Event]]:
    tracks = defaultdict(list)
    for event in events:
        tracks[event.pid, event.tid].append(event)
    return tracks
