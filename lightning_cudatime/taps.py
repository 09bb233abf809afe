"""Observes one method of one object, and leaves nothing behind."""

from collections.abc import Callable
from contextlib import ContextDecorator, nullcontext
from functools import lru_cache
from threading import get_ident
from typing import Any

from torch.compiler import is_dynamo_compiling

Listener = Callable[[], object]

# Users may make up action names without end.
_MOST_CACHED_ACTIONS = 4096


class Tap:
    """Shadows a method with an instance attribute. Taps on one method come off in any order.

    A copy or pickle of the owner gets a tap that only passes calls on.
    """

    _listening = False

    def __init__(self, owner: object, name: str) -> None:
        self._owner = owner
        self._name = name
        self._shadowed = vars(owner).get(name)
        self._method: Callable[..., Any] = getattr(owner, name)
        self._listening = True
        setattr(owner, name, self.call)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def remove(self) -> None:
        """Under a later wrapper, the tap falls silent, and comes off when a tap above it does."""
        self._listening = False
        attributes = vars(self._owner)
        while True:
            top = getattr(attributes.get(self._name), "__self__", None)
            if not isinstance(top, Tap) or top._listening:
                return
            del attributes[self._name]
            if top._shadowed is not None:
                attributes[self._name] = top._shadowed

    def __getstate__(self) -> dict[str, Any]:
        # Not the method: pickle would look it up by `__name__`, which a decorator may have changed.
        return {"_owner": self._owner, "_name": self._name, "_shadowed": self._shadowed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._method = self._shadowed or getattr(type(self._owner), self._name).__get__(self._owner)


class CallTap(Tap):
    """Tells listeners when a call starts, and when it has returned."""

    def __init__(
        self, owner: object, name: str, before: Listener | None, after: Listener | None
    ) -> None:
        self._before = before
        self._after = after
        super().__init__(owner, name)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if self._listening and self._before:
            self._before()
        result = self._method(*args, **kwargs)
        if self._listening and self._after:
            self._after()
        return result


class ActionTap(Tap):
    """Tells a listener of a profiler's `start` or `stop`, chosen by the name of the action."""

    def __init__(self, owner: object, name: str, choose: Callable[[str], Listener | None]) -> None:
        self._listener_for = lru_cache(_MOST_CACHED_ACTIONS)(choose)
        self._thread = get_ident()
        super().__init__(owner, name)

    def call(self, action_name: str) -> None:
        self._method(action_name)
        # torch.compile traces into here from compiled code that uses the profiler.
        if is_dynamo_compiling() or not self._listening:
            return
        # What another thread does, such as fetching ahead, takes no time from the loop.
        if (listener := self._listener_for(action_name)) and get_ident() == self._thread:
            listener()


class _Unprofiled(nullcontext[str], ContextDecorator):
    """Serves in a `with` and as a decorator, like the result of `Profiler.profile`."""


class ProfileBypass(Tap):
    """For a profiler that does nothing: spares it the actions that the taps ignore too.

    Those are most of the 30 or so in an iteration, and each would build a generator and pass two
    taps. Install it after the taps on `start` and `stop`; it yields to whatever wraps them later.
    """

    def __init__(self, owner: object, is_heard: Callable[[str], bool]) -> None:
        self._shortcut_for = lru_cache(_MOST_CACHED_ACTIONS)(
            lambda action: None if is_heard(action) else _Unprofiled(action)
        )
        self._attributes = vars(owner)
        self._start = self._attributes["start"]
        super().__init__(owner, "profile")

    def call(self, action_name: str) -> Any:
        if is_dynamo_compiling() or not self._listening:
            return self._method(action_name)
        shortcut = self._attributes.get("start") is self._start and self._shortcut_for(action_name)
        return shortcut or self._method(action_name)
