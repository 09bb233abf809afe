"""Decides which steps are traced, and gets that to every rank without a collective."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Literal

from lightning_cudatime.analysis.diagnose import LEAST_ITERATIONS
from lightning_cudatime.analysis.traces.traced import is_answered
from lightning_cudatime.failures import Domain, warn
from lightning_cudatime.measure.session import Session
from lightning_cudatime.model.phases import EVALUATIONS, SECONDS, STAGES
from lightning_cudatime.model.schema import LOOP, Summary
from lightning_cudatime.model.traces import USUAL_STEPS, Order, Request, Tracing
from lightning_cudatime.running.monitor import TICK_SECONDS, BlockingCall
from lightning_cudatime.running.reporter import Reporter
from lightning_cudatime.storage.request_file import take_request

_REQUESTS = Domain("looking for requests for a trace")
_TICKS_TO_SPARE, _RATES_KEPT = 1.5, 10
_TICKS_FOR_A_URL = 3
_MOST_NAMED_RANKS = 4
_FIRST_LOOK_SECONDS, _LONGEST_GAP_SECONDS = 2.0, 60.0  # At whether "auto" wants its trace
# An answer stays for so long before the next request is begun, so that its command can read it.
_SECONDS_TO_READ_AN_ANSWER, _MOST_SECONDS_FOR_AN_ANSWER = 6.0, 120.0
_TOO_NEAR = "it was not taken, because another is due at about the same steps."


class Orders:
    def __init__(
        self, session: Session, reporter: Reporter, profile: Literal["auto"] | range | None
    ) -> None:
        self._session, self._tracer, self._reporter = session, session.tracer, reporter
        identity = session.identity
        self._interval = reporter.exchange.ticks_between_looks if reporter.exchange else 1
        self._disk = BlockingCall(session.failures, _REQUESTS)
        self._ticks, self._next_look = 0, _FIRST_LOOK_SECONDS
        self._progress: dict[str, _Progress] = {}
        self._requests: deque[Request] = deque()
        self._free_at = 0.0  # For the next request
        self._latest: Order | None = None  # That rank 0 has given
        trains = identity.method not in EVALUATIONS
        self._is_auto = trains and profile == "auto"
        if trains and isinstance(profile, range):
            self._tracer.accept(Order("profile", "train", profile.start, len(profile), []))

    def order_next_steps(self) -> None:
        """On this rank. The step that is under way, or else the next, is left to the warm-up."""
        first = self._tracer.next_step(stage := self._stage()) + 2
        if not self._tracer.accept(Order(f"step {first}", stage, first, USUAL_STEPS, [])):
            warn("profile() is ignored, because a trace is already due at about these steps.")

    def tick(self) -> None:
        self._ticks += 1
        if self._session.identity.rank == 0:
            self._lead()
        elif (exchange := self._reporter.exchange) and self._ticks % self._interval == 0:
            self._reporter.store.start(orders=lambda: self._follow(*exchange.read_notice()))

    def _lead(self) -> None:
        folder, stage = self._reporter.folder, self._stage()
        if folder and (folder.is_a_disk or self._ticks % _TICKS_FOR_A_URL == 0):
            self._disk.start(look=self._look_for_a_request)
        step, now = self._tracer.next_step(stage), self._session.recorder.age() * SECONDS
        progress = self._progress.setdefault(stage, _Progress())
        progress.add(step, now)
        if self._is_free(now) and progress.most_rate and self._requests:
            request = self._requests.popleft()
            self._give(request.id, stage, request.steps, request.ranks or [])
        elif self._is_auto and progress.most_rate and now >= self._next_look:
            self._next_look = now + min(now, _LONGEST_GAP_SECONDS)
            if _wants_a_trace(self._reporter.summary(self._reporter.snapshot())):
                self._give("auto", stage, USUAL_STEPS, [])
        elif self._name_ranks():
            self._post()

    def _is_free(self, now: float) -> bool:
        order, summary = self._latest, self._reporter.latest
        if order and summary and is_answered(summary, order.id):
            self._free_at = min(self._free_at, now + _SECONDS_TO_READ_AN_ANSWER)
        elif order and self._tracer.next_step(order.stage) <= order.end:
            self._free_at = now + _MOST_SECONDS_FOR_AN_ANSWER
        return now >= self._free_at

    def _look_for_a_request(self) -> None:
        identity, folder = self._session.identity, self._reporter.folder
        try:
            while folder and (request := take_request(folder, identity.id, identity.world_size)):
                self._requests.append(request)
        except ValueError as error:
            warn(f"a request for a trace in the run folder is ignored: {error}. Training goes on.")

    def _give(self, name: str, stage: str, steps: int, ranks: list[int]) -> None:
        """Far enough ahead for every rank to hear of it."""
        seconds = (self._interval + _TICKS_TO_SPARE) * TICK_SECONDS * bool(self._reporter.exchange)
        first = self._tracer.next_step(stage) + 2 + ceil(seconds * self._progress[stage].most_rate)
        self._is_auto = False
        self._name_ranks()
        if self._tracer.accept(order := Order(name, stage, first, steps, ranks)):
            self._latest = order
            self._free_at = self._session.recorder.age() * SECONDS + _MOST_SECONDS_FOR_AN_ANSWER
            self._post()
        else:
            self._tracer.hand_over(Tracing(replace(order, ranks=[0]), _TOO_NEAR), None)

    def _name_ranks(self) -> bool:
        """Says whether the findings name others than before."""
        findings = self._reporter.latest.findings if self._reporter.latest else []
        named = [*dict.fromkeys(it.rank for it in findings if it.rank)][:_MOST_NAMED_RANKS]
        known, self._tracer.named_ranks = self._tracer.named_ranks, named
        return known != named

    def _post(self) -> None:
        if exchange := self._reporter.exchange:
            notice = self._tracer.named_ranks, self._latest
            self._reporter.store.start(orders=partial(exchange.post_notice, *notice))

    def _follow(self, named_ranks: list[int], order: Order | None) -> None:
        self._tracer.named_ranks = named_ranks
        if order and order != self._latest:
            self._latest = order
            self._tracer.accept(order)

    def _stage(self) -> str:
        """A plain loop need not train."""
        if (method := self._session.identity.method) != LOOP:
            return EVALUATIONS.get(method, "train")
        return next((it for it in STAGES if self._tracer.next_step(it)), "train")


class _Progress:
    """How many steps a second a stage has made, in the last ticks in which it made any."""

    def __init__(self) -> None:
        self._rates: deque[float] = deque(maxlen=_RATES_KEPT)
        self._step, self._time = 0, 0.0

    @property
    def most_rate(self) -> float:
        return max(self._rates, default=0.0)

    def add(self, step: int, now: float) -> None:
        if 0 < self._step < step and now > self._time:  # A resumed run jumps from 0.
            self._rates.append((step - self._step) / (now - self._time))
        self._step, self._time = step, now


def _wants_a_trace(summary: Summary | None) -> bool:
    if not summary or any(row.tracing and row.tracing.trace for row in summary.ranks):
        return False
    is_steady = any(
        it.steady and it.steady.iterations >= LEAST_ITERATIONS
        for it in summary.ranks[0].stages.values()
    )
    lacks_a_cause = any(finding.evidence.get("needs_trace") for finding in summary.findings)
    return is_steady and (lacks_a_cause or not summary.sees_all_waits)
