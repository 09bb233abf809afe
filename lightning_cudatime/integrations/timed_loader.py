"""Stand-ins for a user's loader and its iterator, which tell the loop's adapter of each fetch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from operator import getitem
from typing import Any, Generic, TypeVar

from lightning_cudatime.failures import TIMING
from lightning_cudatime.integrations.loop import LoopAdapter, Pass

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class _Proxy:
    """It has the length and the attributes of what it wraps. A copy or pickle is not timed."""

    _wrapped: Any
    _adapter: Callable[[], LoopAdapter | None]  # Weak, so that a kept loader keeps no model alive
    _of: Any

    def __len__(self) -> int:
        return len(self._wrapped)

    def __bool__(self) -> bool:
        return True  # Not by its length, which it may lack

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_of" in vars(self):
            setattr(self._wrapped, name, value)
        else:
            vars(self)[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self._wrapped], 0)


def _itself(wrapped: T) -> T:
    """Loaders that 0.1.0 has pickled, as in a checkpoint, open through this name."""
    return wrapped


class TimedLoader(_Proxy, Generic[T]):
    _wrapped: Iterable[T]
    _of: str  # The stage

    def __iter__(self) -> Iterator[T]:
        """Starts the loader at once, as `iter` would: it may draw a seed."""
        adapter = self._adapter()
        start = adapter and adapter.failures.run(TIMING, adapter.start_loader, self._of)
        with start or nullcontext():
            iterator = iter(self._wrapped)
        if not (adapter and start):
            return iterator
        its_pass = adapter.failures.run(
            TIMING, adapter.start_pass, self._of, self._wrapped, iterator
        )
        return _TimedIterator(iterator, self._adapter, its_pass) if its_pass else iterator


class _TimedIterator(_Proxy, Generic[T]):
    """No generator, which would end for good at the loader's first exception."""

    _wrapped: Iterator[T]
    _of: Pass

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        adapter = self._adapter()
        if not (adapter and adapter.failures.run(TIMING, adapter.start_fetch, self._of)):
            return next(self._wrapped)
        try:
            batch = next(self._wrapped)
        except BaseException as error:
            adapter.failures.run(TIMING, adapter.fail_fetch, self._of, error)
            raise
        adapter.failures.run(TIMING, adapter.stop_fetch, self._of, batch)
        return batch

    def __del__(self) -> None:  # All that shows of a `break`
        if adapter := self._adapter():
            adapter.failures.run(TIMING, adapter.stop_pass, self._of)
