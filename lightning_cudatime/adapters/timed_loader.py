"""Stand-ins for a user's loader and its iterator, which tell a run of each fetch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from lightning_cudatime.adapters.loop_run import LoopRun
from lightning_cudatime.adapters.loop_timing import Pass
from lightning_cudatime.phases import Stage

T = TypeVar("T")


class _Proxy:
    """It has the length and the attributes of what it wraps. A copy or pickle is not timed."""

    def __init__(self, wrapped: Any, **own: Any) -> None:
        vars(self).update(own, _wrapped=wrapped)

    def __len__(self) -> int:
        return len(self._wrapped)

    def __bool__(self) -> bool:
        return True  # Not by its length, which it may lack

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self._wrapped,)


def _itself(wrapped: T) -> T:
    return wrapped


class TimedLoader(_Proxy, Generic[T]):
    _wrapped: Iterable[T]
    _run: LoopRun | None
    _stage: Stage

    def __init__(self, loader: Iterable[T], stage: Stage, run: LoopRun | None) -> None:
        super().__init__(loader, _stage=stage, _run=run)

    def __iter__(self) -> Iterator[T]:
        if not self._run:
            return iter(self._wrapped)
        iterator, its_pass = self._run.start_pass(self._wrapped, self._stage)
        return _TimedIterator(iterator, _run=self._run, _pass=its_pass) if its_pass else iterator


class _TimedIterator(_Proxy, Generic[T]):
    """No generator, which would end for good at the loader's first exception."""

    _run: LoopRun
    _pass: Pass

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        return self._run.fetch(self._pass)  # type: ignore[no-any-return]

    def __del__(self) -> None:  # All that shows of a `break`
        self._run.stop_pass(self._pass)
