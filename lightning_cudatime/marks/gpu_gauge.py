"""Reads the card about once a second, off the training thread."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from threading import Event, Lock, Thread
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakMethod

from lightning_cudatime import _core
from lightning_cudatime.failures import FuseBox
from lightning_cudatime.marks.readings import Readings, SeriesReadings
from lightning_cudatime.phases import SeriesKey
from lightning_cudatime.summary import Card

if TYPE_CHECKING:
    from lightning_cudatime.marks.nvml import Nvml, Reading

THREAD_NAME = "lightning-cudatime gauge"

_INTERVAL_SECONDS = 1.0
_MOST_SECONDS_TO_STOP = 1.0
# After a longer gap, the driver's buffer may have lost some of it.
_LONGEST_GAP_NANOSECONDS = 10 * 10**9
# A sample waits for its iteration to end. This lets one take a quarter of an hour.
_MOST_WAITING_SAMPLES = 5000


class _Sample(NamedTuple):
    start: int
    end: int
    share: float | None
    reading: Reading

    @property
    def margin(self) -> int:
        """By how much the driver's period may lie to either side."""
        return (self.end - self.start) // 2


class GpuGauge:
    """Books each of the driver's samples to the iterations that the device was in at the time."""

    def __init__(self, recorder: _core.Recorder, fuses: FuseBox) -> None:
        self._recorder = recorder
        self._fuse, self._retry = fuses.fuse("opening NVML"), fuses.retry("reading NVML")
        self._pci_bus_id = ""
        self._nvml: Nvml | None = None
        self._last_read = 0
        self._waiting: deque[_Sample] = deque(maxlen=_MOST_WAITING_SAMPLES)
        self._series: dict[SeriesKey, SeriesReadings] = defaultdict(SeriesReadings)
        self._lock = Lock()
        self._obstacle: str | None = "the times are the host clock's"
        self.card: Card | None = None

    def start(self, clock: _core.CudaClock) -> Callable[[], object]:
        """Returns what stops it."""
        try:
            self._pci_bus_id, self._obstacle = clock.pci_bus_id(), None
        except _core.ClockError as error:
            self._obstacle = f"the card cannot be identified ({error})"
            return lambda: None
        return self._fuse.run(every, _INTERVAL_SECONDS, self._tick) or (lambda: None)

    @property
    def obstacle(self) -> str | None:
        """Why no reading can tell how busy the card is."""
        return "opening NVML has failed" if self._fuse.blown else self._obstacle

    def steady(self, warm_ups: Iterable[tuple[SeriesKey, int]]) -> Readings:
        with self._lock:
            self._book()
            return Readings.total(self._series[key].steady(warm_up) for key, warm_up in warm_ups)

    def since(self, series: SeriesKey, iteration: int) -> Readings:
        with self._lock:
            return self._series[series].since(iteration)

    def take_epoch(self, series: SeriesKey, warm_up: int) -> Readings:
        with self._lock:
            self._book()
            return self._series[series].take_epoch(warm_up, self._recorder.age())

    def _tick(self) -> bool:
        """Says whether to go on."""
        if not self._nvml:
            return bool(self._fuse.run(self._open))
        self._retry.run(self._read, self._nvml)
        return True

    def _open(self) -> bool:
        from lightning_cudatime.marks import nvml  # A job without a GPU need not import pynvml.

        try:
            self._nvml = nvml.Nvml(self._pci_bus_id)
        except nvml.UnavailableError as error:
            self._obstacle = str(error)
            return False
        self.card = self._nvml.card()
        if not self._nvml.read().shares:  # What the driver has kept so far is of no iteration.
            what = "a card that MIG has split" if self._nvml.is_mig else "this card"
            self._obstacle = f"NVML does not measure it on {what}"
        self._last_read = self._recorder.age()
        return True

    def _read(self, nvml: Nvml) -> None:
        reading, now = nvml.read(), self._recorder.age()
        since, self._last_read = self._last_read, now
        shares: Sequence[float | None] = reading.shares or [None]
        period = (now - since) // len(shares)
        # The last period ended at some time in the one before `now`.
        starts = (since - period // 2 + place * period for place in range(len(shares)))
        with self._lock:
            if period and now - since <= _LONGEST_GAP_NANOSECONDS:
                self._waiting += (
                    _Sample(start, start + period, share, reading)
                    for start, share in zip(starts, shares, strict=True)
                )
            self._book()

    def _book(self) -> None:
        known_until = self._recorder.known_until()
        while self._waiting and self._waiting[0].end + self._waiting[0].margin <= known_until:
            start, end, share, reading = sample = self._waiting.popleft()
            if passage := self._recorder.passage_during(start, end, sample.margin):
                readings = Readings.of(end - start, passage.iterations, share, *reading[1:])
                self._series[passage.series].add(passage.first, start, readings)


def every(seconds: float, method: Callable[[], bool]) -> Callable[[], None]:
    """Calls it on a thread, at once and then while it says True. Returns what stops that.

    The method's object is not kept alive, since a run may be dropped without being closed.
    """
    stopped, weak_method = Event(), WeakMethod(method)

    def goes_on() -> bool:
        return bool((call := weak_method()) and call())

    def repeat() -> None:
        while goes_on() and not stopped.wait(seconds):
            pass

    def stop() -> None:
        stopped.set()
        thread.join(_MOST_SECONDS_TO_STOP)

    thread = Thread(target=repeat, name=THREAD_NAME, daemon=True)
    thread.start()
    return stop
