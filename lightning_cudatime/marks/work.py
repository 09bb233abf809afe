"""Counts the samples, tokens and FLOPs of each batch, without reading anything from the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from torch import Tensor, long

from lightning_cudatime._core import OPENING_ITERATIONS
from lightning_cudatime.failures import Fuse, FuseBox
from lightning_cudatime.options import BatchMeasure, Options
from lightning_cudatime.phases import Quantity, SeriesKey

Amount = float | Tensor  # A tensor is on a device, and is read only at an epoch's end.
Measure = Callable[[Any], Amount | None]

# A batch of more is too slow to search in each iteration, or holds itself.
_MOST_PARTS = 256
# A longer list of things that are alike may hold one for each sample, not one for each field.
_MOST_FIELDS = 4
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})


class WorkCounter:
    """Each quantity has its own fuse, since its measure is the user's code."""

    def __init__(self, options: Options, module: object, fuses: FuseBox) -> None:
        self._options = options
        self._module = module
        self._fuses: dict[Quantity, Fuse] = {
            "samples": fuses.fuse("batch_size_fn" if options.batch_size_fn else "counting samples"),
            "tokens": fuses.fuse("length_fn"),
            "flops": fuses.fuse("flops_per_batch"),
        }
        self._totals: dict[SeriesKey, dict[Quantity, _Total]] = {}

    def count(self, series: SeriesKey, batch: Any, batches_taken: int) -> None:
        """A step that takes `dataloader_iter` may have taken more batches than this last one."""
        totals = self._totals.get(series) or self._start(series)
        if batches_taken > 1:
            for quantity in totals.keys() - {"flops"}:
                totals[quantity].is_known = False
        for total in totals.values():
            total.add(batch)

    def read_from_device(self) -> None:
        for totals in self._totals.values():
            for quantity, total in totals.items():
                self._fuses[quantity].run(total.read_from_device)

    def work(self, series: SeriesKey, skipped: int = 0) -> tuple[int, dict[Quantity, float]]:
        """The series' batches without the first `skipped`, and what is known of all those."""
        totals = self._totals.get(series, {})
        amounts: dict[Quantity, float] = {}
        for quantity, total in totals.items():
            if (amount := self._fuses[quantity].run(total.after, skipped)) is not None:
                amounts[quantity] = amount
        return max(totals["samples"].batches - skipped, 0) if totals else 0, amounts

    def _start(self, series: SeriesKey) -> dict[Quantity, _Total]:
        measures: dict[Quantity, Measure] = {"samples": infer_batch_size}
        if self._options.batch_size_fn:
            measures["samples"] = partial(_measure_with, self._options.batch_size_fn)
        if self._options.length_fn:
            measures["tokens"] = partial(_measure_with, self._options.length_fn)
        if self._fuses["flops"].run(getattr, self._module, "flops_per_batch", None) is not None:
            measures["flops"] = self._flops
        self._totals[series] = {
            quantity: _Total(self._fuses[quantity].protect(measure))
            for quantity, measure in measures.items()
        }
        return self._totals[series]

    def _flops(self, _batch: Any) -> float:
        return _checked(self._module.flops_per_batch or 0)  # type: ignore[attr-defined]


class _Total:
    """Keeps the first batches apart, so that the warm-up can be left out once it is known."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self._opening: list[Amount] = []
        self._later: Amount = 0
        self.batches = 0
        self.is_known = True

    def add(self, batch: Any) -> None:
        self.batches += 1
        amount = self._measure(batch) if self.is_known else None
        if amount is None:
            self.is_known = False
        elif self.batches <= OPENING_ITERATIONS:
            self._opening.append(amount)
        else:
            self._later = self._later + amount

    def read_from_device(self) -> None:
        self._opening, self._later = list(map(float, self._opening)), float(self._later)

    def after(self, skipped: int) -> float | None:
        amounts = [*self._opening[skipped:], self._later]
        numbers = [amount for amount in amounts if not isinstance(amount, Tensor)]
        return sum(numbers) if self.is_known and len(numbers) == len(amounts) else None


def _measure_with(measure: BatchMeasure, batch: Any) -> Amount:
    amount: object = 0 if batch is None else measure(batch)
    if isinstance(amount, Tensor) and not amount.is_cpu:
        return amount.to(long, copy=True).reshape(())  # A view would change with the user's buffer.
    return _checked(amount)


def _checked(amount: Any) -> float:
    if not hasattr(amount, "__float__") or not 0 <= (number := float(amount)) < float("inf"):
        raise ValueError(f"it gave {amount!r}, which is not a count")
    return number


def infer_batch_size(batch: Any) -> int | None:
    """The first dimension of the batch's tensors and arrays, if there are any and they agree."""
    if batch is None:
        return 0
    sizes = set()
    parts = [batch]
    for part in parts:  # It grows as containers are opened.
        if isinstance(part, Tensor):
            try:
                if shape := part.shape:
                    sizes.add(shape[0])
            except RuntimeError:  # A nested tensor has no shape.
                return None
        elif isinstance(part, (list, tuple)):
            if len(part) > _MOST_FIELDS:
                if _SCALARS.issuperset(map(type, part)):
                    continue
                if len({(type(item), getattr(item, "ndim", None)) for item in part}) == 1:
                    return None
            parts += part
        elif isinstance(part, (dict, Mapping)):  # The test for a dict is much the faster.
            parts += part.values()
        elif hasattr(type(part), "__array_interface__"):
            sizes.update(getattr(part, "shape", ())[:1])
        elif is_dataclass(part):
            parts += (getattr(part, field.name) for field in fields(part))
        if len(parts) > _MOST_PARTS:
            return None
    return sizes.pop() if len(sizes) == 1 else None
