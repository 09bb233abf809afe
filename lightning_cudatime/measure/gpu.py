"""Reads the card, and tells which iterations each of its samples is of."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from lightning_cudatime import _core
from lightning_cudatime.measure.readings import Readings, SeriesReadings
from lightning_cudatime.measure.track import Track
from lightning_cudatime.model.phases import SeriesKey
from lightning_cudatime.model.schema import Card

if TYPE_CHECKING:
    from lightning_cudatime.measure.nvml import Nvml, Reading

# After a longer gap, the driver's buffer may have lost some of it.
_LONGEST_GAP_NANOSECONDS = 10 * 10**9
# A sample waits for its iteration to end. This lets one take a quarter of an hour.
_MOST_WAITING_SAMPLES = 5000


class _Sample(NamedTuple):
    start: int
    end: int
    margin: int  # By how much the driver's period may lie to either side
    share: float | None
    reading: Reading


class GpuGauge:
    def __init__(self, recorder: _core.Recorder, clock: _core.CudaClock | None) -> None:
        self._recorder = recorder
        self._pci_bus_id: str | None = None  # Until NVML is opened
        self._nvml: Nvml | None = None
        self._last_read = 0
        self._waiting: deque[_Sample] = deque(maxlen=_MOST_WAITING_SAMPLES)
        self._series: dict[SeriesKey, SeriesReadings] = defaultdict(SeriesReadings)
        self._lock = Lock()
        self._obstacle: str | None = "the times are the host clock's"
        self.card: Card | None = None
        self.track = Track()  # Of the busy share, also outside the iterations
        if clock:
            try:
                self._pci_bus_id, self._obstacle = clock.pci_bus_id(), None
            except _core.ClockError as error:
                self._obstacle = f"the card cannot be identified ({error})"

    def read(self) -> None:
        """For the monitor, about once a second."""
        if pci_bus_id := self._pci_bus_id:
            self._pci_bus_id, self._obstacle = None, "opening NVML has failed"
            self._obstacle = self._open(pci_bus_id)
        elif self._nvml:
            self._read(self._nvml)

    def obstacle(self, readings: Readings) -> str | None:
        """Why their busy share is not known, if so."""
        return self._obstacle or readings.obstacle()

    def steady(self, warm_ups: Mapping[SeriesKey, int]) -> Readings:
        with self._lock:
            self._assign()
            return sum((self._series[key].steady(it) for key, it in warm_ups.items()), Readings())

    def since(self, series: SeriesKey, iteration: int) -> Readings:
        with self._lock:
            return self._series[series].since(iteration)

    def take_epoch(self, series: SeriesKey, warm_up: int) -> Readings:
        with self._lock:
            self._assign()
            return self._series[series].take_epoch(warm_up, self._recorder.age())

    def _open(self, pci_bus_id: str) -> str | None:
        """Says why the card's busy share cannot be read, if so."""
        from lightning_cudatime.measure import nvml  # A job without a GPU need not import pynvml.

        try:
            card = nvml.Nvml(pci_bus_id)
        except nvml.UnavailableError as error:
            return str(error)
        self.card, shares = card.card(), card.read().shares  # Those so far are of no iteration.
        self._nvml, self._last_read = card, self._recorder.age()
        what = "a card that MIG has split" if card.is_mig else "this card"
        return None if shares else f"NVML does not measure it on {what}"

    def _read(self, nvml: Nvml) -> None:
        reading, now = nvml.read(), self._recorder.age()
        since, self._last_read = self._last_read, now
        if reading.shares and not reading.is_shared:
            self.track.add(now, round(fmean(reading.shares), 3))
        shares: Sequence[float | None] = reading.shares or [None]
        period = (now - since) // len(shares)
        # The last period ended at some time in the one before `now`.
        starts = (since - period // 2 + place * period for place in range(len(shares)))
        with self._lock:
            if period and now - since <= _LONGEST_GAP_NANOSECONDS:
                self._waiting += (
                    _Sample(start, start + period, period // 2, share, reading)
                    for start, share in zip(starts, shares, strict=True)
                )
            self._assign()

    def _assign(self) -> None:
        """The host may be seconds ahead, so a sample goes by where the device was at the time."""
        known_until = self._recorder.known_until()
        while self._waiting and self._waiting[0].end + self._waiting[0].margin <= known_until:
            start, end, margin, share, reading = self._waiting.popleft()
            if passage := self._recorder.passage_during(start, end, margin):
                readings = Readings.of(end - start, passage.iterations, share, reading)
                self._series[passage.series].add(passage.first, start, readings)
