"""Notes how a stage's loaders are set, whether their workers keep up, and what a batch weighs."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from torch import Tensor, strided

from lightning_cudatime.probes import of_torch
from lightning_cudatime.summary import Input, LoaderSettings

# After the first few, one batch in so many is weighed. A prime, so as not to follow a cycle.
_FIRST_BATCHES, _BATCH_INTERVAL = 8, 61
_RECENT_FETCHES = 64
_MOST_DEPTH = 8  # A batch may hold itself.


class StockShares(NamedTuple):
    stocked: float | None = None
    awaits_pinning: float | None = None


class InputWatch:
    """For one stage."""

    def __init__(self, *, can_pin: bool) -> None:
        self._can_pin = can_pin  # Asking a tensor could start CUDA in a job that does not use it.
        self._loaders: list[LoaderSettings] = []
        self.has_hook = False
        self.cast_for: str | None = None
        self._batches = self._weighed = self._bytes = self._pinned_bytes = 0
        self._has_workers = False
        self._stocks: Counter[of_torch.Stock] = Counter()
        self._recent_stocks: deque[of_torch.Stock] = deque(maxlen=_RECENT_FETCHES)

    def start_loop(self, loaders: Iterable[object]) -> None:
        self._loaders = list(map(_settings, loaders))
        self._has_workers = any(loader.num_workers for loader in self._loaders)

    def _see_stock(self, stock: of_torch.Stock | None) -> None:
        if stock is not None:
            self._stocks[stock] += 1
            self._recent_stocks.append(stock)

    def stock_shares(self) -> tuple[StockShares, StockShares]:
        """Of all fetches, and of the recent ones."""
        return _shares(dict(self._stocks)), _shares(Counter(list(self._recent_stocks)))

    def see(self, batch: Any, iterators: Callable[[], Iterable[Any]]) -> int:
        """Returns how many of the next batches it need not be shown."""
        self._batches += 1
        if self._batches <= _FIRST_BATCHES or self._batches % _BATCH_INTERVAL == 0:
            self._weigh(batch)
        if self._has_workers:
            self._see_stock(of_torch.stock_of(iterators()))
        if self._has_workers or self._batches < _FIRST_BATCHES:
            return 0
        unseen = -(self._batches + 1) % _BATCH_INTERVAL
        self._batches += unseen
        return unseen

    def _weigh(self, batch: Any) -> None:
        self._weighed += 1
        for tensor in _host_tensors(batch, _MOST_DEPTH):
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
        )


def _shares(stocks: Mapping[of_torch.Stock, int]) -> StockShares:
    if not (fetches := sum(stocks.values())):
        return StockShares()
    return StockShares(
        sum(count for stock, count in stocks.items() if stock.is_ready) / fetches,
        sum(count for stock, count in stocks.items() if stock.awaits_pinning) / fetches,
    )


def _settings(loader: object) -> LoaderSettings:
    """By name, since other libraries' loaders copy DataLoader's attributes and not its class."""

    def setting(name: str) -> Any:
        value = getattr(loader, name, None)
        kind = bool if name in ("pin_memory", "persistent_workers") else int
        return kind(value) if isinstance(value, int) else None

    _, *names = (field.name for field in fields(LoaderSettings))
    return LoaderSettings(type(loader).__name__, *map(setting, names))


def _host_tensors(part: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        if part.is_cpu and part.layout == strided:
            yield part
    elif depth:
        for inner in _parts_of(part):
            yield from _host_tensors(inner, depth - 1)


def _parts_of(container: Any) -> Iterable[Any]:
    if isinstance(container, Mapping):
        return container.values()
    if is_dataclass(container):
        return (getattr(container, field.name, None) for field in fields(container))
    return container if isinstance(container, list | tuple) else ()
