"""Statistics in a form that adds up, over epochs and over ranks. Lengths are in nanoseconds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple, get_args

from lightning_cudatime import _core
from lightning_cudatime.phases import NAMES, SECONDS_PER_NANOSECOND, WHOLE, Loader, SeriesKey

# The measured iterations on either clock, the dropped ones on the host's, and what each rank's
# gauges have read in an epoch.
Measure = Literal["device", "host", "dropped", "gauges"]

GPU_BUSY: Final = "gpu_busy"
_WHOLE_SHARE: Final = 10**9


class Key(NamedTuple):
    stage: str
    loader: Loader
    measure: Measure
    name: str  # Of a phase, a region or a gauge

    @property
    def has_bins(self) -> bool:
        return self.measure in ("device", "dropped")


@dataclass(frozen=True)
class Statistic:
    """Covers only the iterations that had the phase. statistic.h in csrc/ has the bins."""

    count: int
    sum: int
    min: int
    max: int
    bins: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, native: _core.Statistic) -> Statistic:
        return cls(native.count, native.sum, native.min, native.max, Counter(native.bins))

    @classmethod
    def of_share(cls, share: float | None) -> Statistic:
        """One rank's. An unknown one is negative, so that the minimum tells of it."""
        parts = -1 if share is None else round(share * _WHOLE_SHARE)
        return cls(1, parts, parts, parts)

    def mean_share(self) -> float | None:
        return None if self.min < 0 else self.sum / self.count / _WHOLE_SHARE

    def __add__(self, other: Statistic) -> Statistic:
        return Statistic(
            self.count + other.count,
            self.sum + other.sum,
            min(self.min, other.min),
            max(self.max, other.max),
            self.bins + other.bins,
        )

    def mean(self, iterations: int) -> float:
        """In seconds."""
        return self.sum / iterations * SECONDS_PER_NANOSECOND

    def reduced(self, iterations: int) -> dict[str, float]:
        """Each reduction in seconds. The iterations that lacked the phase count as 0."""
        lacking = iterations - self.count
        whole = self + Statistic(lacking, 0, 0, 0, Counter({0: lacking})) if lacking else self
        figures = {"mean": whole.sum / iterations, "sum": whole.sum}
        figures |= {"min": whole.min, "max": whole.max}
        figures |= {f"p{percent}": whole.percentile(percent) for percent in (50, 95, 99)}
        return {name: length * SECONDS_PER_NANOSECOND for name, length in figures.items()}

    def percentile(self, percent: int) -> float:
        """Interpolates between the two nearest samples, as numpy and torch do."""
        below, beyond = divmod((self.count - 1) * percent, 100)
        lower = self._sample(below)
        return lower + (self._sample(below + 1) - lower) * beyond / 100

    def _sample(self, place: int) -> float:
        """Estimates the sample with that place in ascending order."""
        if place == 0:
            return self.min
        if place >= self.count - 1:
            return self.max
        for index in sorted(self.bins):
            place -= self.bins[index]
            if place < 0:
                break
        middle = _core.BIN_GROWTH ** (index - 0.5) if index else 0.0
        return float(min(max(middle, self.min), self.max))


class Tally(dict[Key, Statistic]):
    @classmethod
    def of(cls, periods: Mapping[SeriesKey, _core.Period], column_names: Sequence[str]) -> Tally:
        tally = cls()
        for (stage, loader), period in periods.items():
            times: dict[Measure, dict[int, _core.Statistic]] = {
                "device": period.device,
                "host": period.host,
                "dropped": period.dropped,
            }
            for measure, columns in times.items():
                for column, native in columns.items():
                    tally[Key(stage, loader, measure, column_names[column])] = Statistic.of(native)
        return tally

    def add(self, items: Iterable[tuple[Key, Statistic]]) -> Tally:
        for key, statistic in items:
            self[key] = self[key] + statistic if key in self else statistic
        return self

    def add_stages(self, stages: Mapping[str, Series]) -> Tally:
        """The reverse of `by_stage`."""
        return self.add(
            (Key(stage, None, measure, name), statistic)
            for stage, series in stages.items()
            for measure in get_args(Measure)
            for name, statistic in getattr(series, measure).items()
        )

    def take(self, stages: Sequence[str]) -> Tally:
        return Tally({key: self.pop(key) for key in list(self) if key.stage in stages})

    def by_series(self) -> dict[SeriesKey, Series]:
        series: dict[SeriesKey, Series] = {}
        for key, statistic in self.items():
            of_key = series.setdefault((key.stage, key.loader), Series())
            getattr(of_key, key.measure)[key.name] = statistic
        return series

    def by_stage(self) -> dict[str, Series]:
        pooled = Tally().add((key._replace(loader=None), each) for key, each in self.items())
        return {stage: series for (stage, _), series in pooled.by_series().items()}


@dataclass(frozen=True)
class Series:
    """The statistics of one loader or stage, by measure and name."""

    device: dict[str, Statistic] = field(default_factory=dict)
    host: dict[str, Statistic] = field(default_factory=dict)
    dropped: dict[str, Statistic] = field(default_factory=dict)
    gauges: dict[str, Statistic] = field(default_factory=dict)


def iterations_in(times: Mapping[str, Statistic]) -> int:
    return times[WHOLE].count if times else 0


def sums_of(times: Mapping[str, Statistic]) -> dict[str, int]:
    """Of the phases alone."""
    return {name: times[name].sum for name in NAMES if name in times}
