"""Notes how a stage's loaders are set, whether their workers keep up, and what a batch weighs."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor, int32, int64, strided
from torch.utils.data import IterableDataset

from lightning_cudatime.failures import Domain
from lightning_cudatime.measure import torch_internals
from lightning_cudatime.model.schema import Input, LoaderSettings

# After the first few, one batch in so many is weighed. A prime, so as not to follow a cycle.
_FIRST_BATCHES, _BATCH_INTERVAL = 8, 61
_RECENT_FETCHES = 64
_MOST_DEPTH = 8  # A batch may hold itself.

INPUTS = Domain("describing the loaders and their batches")

# The shares of the fetches after which each worker had a batch ready, and one not yet pinned
Shares = tuple[float | None, float | None]


class Inputs:
    """Of one stage."""

    def __init__(self, *, can_pin: bool) -> None:
        self._can_pin = can_pin  # Asking a tensor could start CUDA in a job that does not use it.
        self._loaders: list[LoaderSettings] = []
        self.has_hook, self.window = False, 1
        self.cast_for: str | None = None
        self._batches = self._weighed = self._bytes = self._pinned_bytes = 0
        self._positions = self._unmasked = 0
        self.has_workers = self._is_iterable = False
        self._fetches: Counter[torch_internals.Prefetched] = Counter()
        self._recent_fetches: deque[torch_internals.Prefetched] = deque(maxlen=_RECENT_FETCHES)

    def start_loop(self, loaders: Sequence[object]) -> None:
        self._loaders = list(map(_settings, loaders))
        sources = (getattr(loader, "dataset", loader) for loader in loaders)
        self._is_iterable = any(isinstance(source, IterableDataset) for source in sources)
        self.has_workers = any(loader.num_workers for loader in self._loaders)

    def see(self, iterators: Callable[[], Iterable[Any]], batch: Any, *_: Any, **__: Any) -> None:
        """Takes a batch in the host's memory, with the arguments of the call that moves it."""
        self._batches += 1
        if self._batches <= _FIRST_BATCHES or self._batches % _BATCH_INTERVAL == 0:
            self._weigh(batch)
        if self.has_workers and (prefetched := torch_internals.prefetched(iterators())):
            self._fetches[prefetched] += 1
            self._recent_fetches.append(prefetched)

    def prefetch_shares(self) -> tuple[Shares, Shares]:
        """Of all fetches, and of the recent ones."""
        return _shares(dict(self._fetches)), _shares(Counter(list(self._recent_fetches)))

    def _weigh(self, batch: Any) -> None:
        self._weighed += 1
        if (mask := _attention_mask(batch)) is not None and mask.is_cpu:
            self._positions += mask.numel()
            self._unmasked += int(mask.count_nonzero())
        for tensor in (it for it in _tensors(batch, _MOST_DEPTH) if it.is_cpu):
            self._bytes += tensor.nbytes
            if self._can_pin and tensor.is_pinned():
                self._pinned_bytes += tensor.nbytes

    def input(self) -> Input:
        return Input(
            loaders=self._loaders,
            has_before_transfer_hook=self.has_hook,
            batch_bytes=self._bytes // self._weighed if self._bytes else None,
            pinned=2 * self._pinned_bytes > self._bytes if self._bytes else None,
            cast_for=self.cast_for,
            masked=1 - self._unmasked / self._positions if self._positions else None,
            window=self.window,
            is_iterable=self._is_iterable,
        )


def count_positions(batch: Any) -> int | None:
    """How many tokens it has room for: the size of its attention mask, or else of its ids."""
    if (mask := _attention_mask(batch)) is not None:
        return mask.numel()
    tables = (it for it in _tensors(batch, _MOST_DEPTH) if it.ndim == 2)
    sizes = {it.numel() for it in tables if it.dtype in (int32, int64)}
    # Of a source and a target, either may be counted.
    return sizes.pop() if len(sizes) == 1 else None


def _attention_mask(batch: Any) -> Tensor | None:
    for part in batch[:2] if isinstance(batch, list | tuple) else [batch]:
        if isinstance(part, Mapping) and "attention_mask" in part:
            mask = part["attention_mask"]
            is_table = isinstance(mask, Tensor) and not mask.is_nested and mask.ndim == 2
            return mask if is_table else None
    return None


def _shares(counts: Mapping[torch_internals.Prefetched, int]) -> Shares:
    if not (fetches := sum(counts.values())):
        return None, None
    return (
        sum(count for fetch, count in counts.items() if fetch.is_ready) / fetches,
        sum(count for fetch, count in counts.items() if fetch.awaits_pinning) / fetches,
    )


def _settings(loader: object) -> LoaderSettings:
    """By name, since other libraries' loaders copy DataLoader's attributes and not its class."""

    def setting(name: str) -> Any:
        value = getattr(loader, name, None)
        kind = bool if name in ("pin_memory", "persistent_workers") else int
        return kind(value) if isinstance(value, int) else None

    _, *names = (field.name for field in fields(LoaderSettings))
    return LoaderSettings(type(loader).__name__, *map(setting, names))


def _tensors(part: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        if part.layout == strided:
            yield part
    elif depth:
        for inner in _parts_of(part):
            yield from _tensors(inner, depth - 1)


def _parts_of(container: Any) -> Iterable[Any]:
    if isinstance(container, Mapping):
        return container.values()
    if is_dataclass(container):
        return (getattr(container, field.name, None) for field in fields(container))
    return container if isinstance(container, list | tuple) else ()
