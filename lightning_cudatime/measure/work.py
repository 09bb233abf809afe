"""Counts the samples, tokens and FLOPs of each batch, without reading anything from the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, long

from lightning_cudatime._core import OPENING_ITERATIONS
from lightning_cudatime.failures import Domain, Failures
from lightning_cudatime.measure.inputs import INPUTS, count_positions
from lightning_cudatime.measure.samples import SampleCounter, first_batch_size
from lightning_cudatime.model.phases import SeriesKey
from lightning_cudatime.model.schema import Padding, Work
from lightning_cudatime.options import BatchMeasure, Options

Amount = float | Tensor  # A tensor is on a device, and is read only at an epoch's end.
Measure = Callable[[Any], Amount | None]


class WorkCounter:
    def __init__(self, options: Options, module: object, failures: Failures) -> None:
        self._options, self._module, self._failures = options, module, failures
        self._totals: dict[SeriesKey, dict[str, _Total]] = {}
        self._positions: dict[SeriesKey, list[int]] = defaultdict(list)  # Of the first batches
        self._batch_sizes: dict[str, set[int | None]] = defaultdict(set)  # By stage

    def expect(self, stage: str, loaders: Iterable[object]) -> None:
        self._batch_sizes[stage].update(map(first_batch_size, loaders))

    def count(
        self, series: SeriesKey, batch: Any, batches_taken: int = 1, *, joins: bool = False
    ) -> None:
        """A step that takes `dataloader_iter` may have taken more batches than this last one.

        A batch that `joins` the one before is in the same iteration, and both count as one.
        """
        for quantity, total in (self._totals.get(series) or self._start(series)).items():
            total.batches += not joins
            if total.is_known:
                amount = self._failures.run(total.domain, total.measure, batch)
                total.add(amount if batches_taken == 1 or quantity == "flops" else None)
                if quantity == "tokens" and total.batches <= OPENING_ITERATIONS:
                    positions = self._failures.run(INPUTS, count_positions, batch)
                    sizes = self._positions[series]
                    sizes.append((positions or 0) + (sizes.pop() if joins else 0))

    def read_from_device(self) -> None:
        for totals in self._totals.values():
            for total in totals.values():
                self._failures.run(total.domain, total.read_from_device)

    def work(self, series: SeriesKey, skipped: int = 0) -> Work:
        """The series' batches without the first `skipped`, and what is known of all those."""
        totals = self._totals.get(series, {})
        amounts = {
            name: self._failures.run(it.domain, it.after, skipped) for name, it in totals.items()
        }
        batches = max(totals["samples"].batches - skipped, 0) if totals else 0
        return Work(batches, {name: it for name, it in amounts.items() if it is not None})

    def padding(self, loaders: Iterable[SeriesKey]) -> Padding | None:
        """Of the first batches, if the tokens of those are known."""
        tokens, positions, batches = 0.0, 0, 0
        for series in filter(self._positions.__contains__, loaders):
            sizes = list(self._positions[series])
            counted = self._totals[series]["tokens"].first(len(sizes))
            if counted is None or not all(sizes):
                return None
            tokens += counted
            positions += sum(sizes)
            batches += len(sizes)
        return Padding(batches, round(tokens), positions) if batches else None

    def _start(self, series: SeriesKey) -> dict[str, _Total]:
        counter = SampleCounter(self._batch_sizes[series[0]])
        totals = {"samples": _Total(Domain("counting samples"), counter)}
        for quantity, name in (("samples", "batch_size_fn"), ("tokens", "length_fn")):
            if function := getattr(self._options, name):
                totals[quantity] = _Total(Domain(name), partial(_measure_with, function))
        flops = Domain("flops_per_batch")
        if self._failures.run(flops, getattr, self._module, flops.name, None) is not None:
            totals["flops"] = _Total(flops, self._flops)
        self._totals[series] = totals
        return totals

    def _flops(self, _batch: Any) -> float:
        return _checked(self._module.flops_per_batch or 0)  # type: ignore[attr-defined]


class _Total:
    """Keeps the first batches apart, so that the warm-up can be left out once it is known."""

    def __init__(self, domain: Domain, measure: Measure) -> None:
        self.domain, self.measure = domain, measure
        self._opening: list[Amount] = []
        self._later: Amount = 0
        self.batches = 0
        self.is_known = True

    def add(self, amount: Amount | None) -> None:
        if amount is None:
            self.is_known = False
        elif self.batches > OPENING_ITERATIONS:
            self._later = self._later + amount
        elif self.batches > len(self._opening):
            self._opening.append(amount)
        else:
            self._opening[-1] = self._opening[-1] + amount

    def read_from_device(self) -> None:
        self._opening, self._later = list(map(float, self._opening)), float(self._later)

    def after(self, skipped: int) -> float | None:
        return self._sum([*self._opening[skipped:], self._later])

    def first(self, count: int) -> float | None:
        return self._sum(self._opening[:count])

    def _sum(self, amounts: list[Any]) -> float | None:
        is_read = all(issubclass(kind, int | float) for kind in set(map(type, amounts)))
        return sum(amounts) if self.is_known and is_read else None


def _measure_with(measure: BatchMeasure, batch: Any) -> Amount:
    amount: object = 0 if batch is None else measure(batch)
    if isinstance(amount, Tensor) and not amount.is_cpu:
        return amount.to(long, copy=True).reshape(())  # A view would change with the user's buffer.
    return _checked(amount)


def _checked(amount: Any) -> float:
    if not hasattr(amount, "__float__") or not 0 <= (number := float(amount)) < float("inf"):
        raise ValueError(f"it gave {amount!r}, which is not a count")
    return number
