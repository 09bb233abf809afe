"""Wraps one method of one object, and leaves nothing behind."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from operator import getitem
from threading import get_ident
from typing import Any, Generic, TypeVar

from torch.compiler import is_dynamo_compiling

from lightning_cudatime.measure.listener import Listener

T = TypeVar("T")


class Patch(Generic[T]):
    """Shadows a method until `until` is closed, and tells an observer of its calls.

    It must only pass the call on in three cases: torch.compile is tracing it, it is on another
    thread, whose work takes no time from the loop, or the patch has been removed. Patches come off
    in any order.
    """

    def __init__(self, until: ExitStack, owner: object, name: str, observer: T) -> None:
        self._owner: Any = owner
        self._name, self._observer = name, observer
        self._method: Callable[..., Any] = getattr(owner, name)
        self._shadowed: Callable[..., Any] | None = None
        # Not by `vars(owner)`, after which Python 3.11 is slower at each of the owner's attributes.
        with suppress(AttributeError):
            delattr(owner, name)
            self._shadowed = self._method
        self._thread: int | None = get_ident()
        setattr(owner, name, self)
        until.callback(self._remove)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        """The user's code may ask the method for its name, its signature or its state."""
        return self._method if name == "__wrapped__" else getattr(self._method, name)

    def _remove(self) -> None:
        """Under a later wrapper, it falls silent, and comes off when a patch above it does."""
        self._thread = None
        while True:
            top = getattr(self._owner, self._name)
            if not isinstance(top, Patch) or top._thread:
                return
            delattr(self._owner, self._name)
            if top._shadowed is not None:
                setattr(self._owner, self._name, top._shadowed)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the owner gets the plain method, and nothing of the timer's."""
        if self._shadowed is not None:
            return getitem, ([self._shadowed], 0)
        # The new owner has no attributes yet, so this finds the method of its class.
        return getattr, (self._owner, self._name)


class CallPatch(Patch[Listener]):
    """Puts each call of the method into a listener's `with`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or get_ident() != self._thread:
            return self._method(*args, **kwargs)
        with self._observer:
            return self._method(*args, **kwargs)


class StartPatch(Patch[Callable[..., object]]):
    """Calls a function first, with the same arguments."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and get_ident() == self._thread:
            self._observer(*args, **kwargs)
        return self._method(*args, **kwargs)


class ErrorPatch(Patch[Callable[[BaseException], object]]):
    """Shows a function what the method raises."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._method(*args, **kwargs)
        except BaseException as error:
            if self._thread:
                self._observer(error)
            raise
