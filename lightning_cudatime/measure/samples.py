"""Infers how many samples a batch has. The loader's `batch_size` is the witness."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sized
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

# A batch of more is too slow to search in each iteration, or holds itself.
_MOST_PARTS = 256
# A longer list of things that are alike may hold one for each sample, not one for each field.
_MOST_FIELDS = 4
_BATCHES_TO_CHOOSE = 3
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})

Count = Callable[[Any], int | None]


def first_batch_size(loader: Any) -> int | None:
    """By its settings. Accelerate's loaders have it only in their batch sampler."""
    owners = loader, getattr(loader, "batch_sampler", None)
    sizes = (getattr(owner, "batch_size", None) for owner in owners)
    if not (size := next((size for size in sizes if isinstance(size, int)), None)):
        return None
    sampler, dataset = getattr(loader, "sampler", None), getattr(loader, "dataset", None)
    # Another sampler's length may take long to find.
    is_torchs = type(sampler).__module__.startswith("torch.") and isinstance(sampler, Sized)
    if is_torchs and isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        return min(size, len(sampler))  # type: ignore[arg-type]
    return size


class SampleCounter:
    """Of one loader. Its first batches show which way of counting is right."""

    def __init__(self, witnesses: Collection[int | None]) -> None:
        """The sizes of the stage's loaders, of which it may yet get more. None is unknown."""
        self._witnesses = witnesses
        self._ways: list[Count] = [_first_dimension, _second_dimension, _list_length]
        self._batches = 0
        self._has_witness = False

    def __call__(self, batch: Any) -> int | None:
        if batch is None:
            return 0
        self._batches += 1
        if self._batches == 1 or (self._batches <= _BATCHES_TO_CHOOSE and len(self._ways) > 1):
            self._ways = self._choose(batch)
        count = self._ways[0](batch) if self._ways else None
        if count and self._has_witness and count > max(filter(None, self._witnesses)):
            return None
        return count

    def _choose(self, batch: Any) -> list[Count]:
        counts = {way: count for way in self._ways if (count := way(batch)) is not None}
        agreeing = [way for way, count in counts.items() if count in self._witnesses]
        if agreeing or self._has_witness:
            self._has_witness = True
            return agreeing or self._ways
        if self._witnesses and None not in self._witnesses:
            return []
        if all(array.ndim == 2 and "float" in str(array.dtype) for array in _arrays(batch)):
            counts.pop(_second_dimension, None)  # Features. A sequence has ids, or more dimensions.
        # Without a witness the batch must leave no doubt. A pair is taken for inputs and targets.
        if counts.pop(_list_length, 0) > 2 or len(set(counts.values())) > 1:
            return []
        return list(counts)


def _first_dimension(batch: Any) -> int | None:
    sizes = {array.shape[0] for array in _arrays(batch)}
    return sizes.pop() if len(sizes) == 1 else None


def _second_dimension(batch: Any) -> int | None:
    """With the sequence first. Labels and lengths have only the one dimension."""
    sizes = {array.shape[:2][-1] for array in _arrays(batch)}
    return sizes.pop() if len(sizes) == 1 else None


def _list_length(batch: Any) -> int | None:
    return len(batch) if isinstance(batch, (list, tuple)) and _are_alike(batch) else None


def _are_alike(items: Collection[Any]) -> bool:
    traits = (
        (type(item), getattr(item, "ndim", None), getattr(item, "dtype", None)) for item in items
    )
    return len(set(traits)) == 1


def _arrays(batch: Any) -> list[Any]:
    """Its tensors and arrays that have a dimension. None are given if a shape cannot be known."""
    arrays = []
    parts = [batch]
    for part in parts:  # It grows as containers are opened.
        if isinstance(part, Tensor):
            if part.is_nested:
                return []
            arrays.append(part)
        elif isinstance(part, (list, tuple)):
            if len(part) > _MOST_FIELDS:
                if _SCALARS.issuperset(map(type, part)):
                    continue
                if _are_alike(part):
                    return []
            parts += part
        elif isinstance(part, (dict, Mapping)):  # The test for a dict is much the faster.
            parts += part.values()
        elif hasattr(type(part), "__array_interface__"):
            arrays.append(part)
        elif is_dataclass(part):
            parts += (getattr(part, field.name) for field in fields(part))
        if len(parts) > _MOST_PARTS:
            return []
    return [array for array in arrays if getattr(array, "ndim", 0)]
