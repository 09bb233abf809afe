"""Observes one method of one object, and leaves nothing behind."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ContextDecorator, ExitStack, suppress
from threading import get_ident
from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_cudatime import _core

Listener = Callable[[], object]

MOST_KNOWN_ACTIONS = 4096  # Users may make up action names without end.


class Watch(_core.Watch, ContextDecorator):
    """Who is told when something starts and stops. It can stand in for `Profiler.profile`."""

    def __new__(
        cls, on_start: Iterable[Listener | None], on_stop: Iterable[Listener | None], name: str = ""
    ) -> Watch:
        listeners = tuple(filter(None, on_start)), tuple(filter(None, on_stop))
        return super().__new__(cls, *listeners, name)


WatchFor = Callable[[str], Watch]


class Tap:
    """Shadows a method with an instance attribute. Taps on one method come off in any order.

    A copy or pickle of the owner gets a tap that only passes calls on.
    """

    _listening = False

    def __init__(self, owner: object, name: str) -> None:
        self._owner: Any = owner
        self._name = name
        self._method: Callable[..., Any] = getattr(owner, name)
        self._shadowed: Callable[..., Any] | None = None
        # Not by `vars(owner)`, after which Python 3.11 is slower at each of the owner's attributes.
        with suppress(AttributeError):
            delattr(owner, name)
            self._shadowed = self._method
        self._thread = get_ident()
        self._listening = True
        setattr(owner, name, self.call)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def remove(self) -> None:
        """Under a later wrapper, the tap falls silent, and comes off when a tap above it does."""
        self._listening = False
        while True:
            top = getattr(getattr(self._owner, self._name), "__self__", None)
            if not isinstance(top, Tap) or top._listening:
                return
            delattr(self._owner, self._name)
            if top._shadowed is not None:
                setattr(self._owner, self._name, top._shadowed)

    def __getstate__(self) -> dict[str, Any]:
        # Not the method: pickle would look it up by `__name__`, which a decorator may have changed.
        return {"_owner": self._owner, "_name": self._name, "_shadowed": self._shadowed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._method = self._shadowed or getattr(type(self._owner), self._name).__get__(self._owner)


def keep_until(end: ExitStack, taps: Iterable[Tap]) -> None:
    for tap in taps:
        end.callback(tap.remove)


# In each `call` below: torch.compile traces into it from compiled code, and must see only the plain
# call. And what another thread does, such as fetching ahead, takes no time from the loop.


class CallTap(Tap):
    """Watches each call of the method."""

    def __init__(self, owner: object, name: str, watch: Watch) -> None:
        self._watch = watch
        super().__init__(owner, name)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self._listening or get_ident() != self._thread:
            return self._method(*args, **kwargs)
        with self._watch:
            return self._method(*args, **kwargs)


class DetourTap(Tap):
    """Has a function make the call. That is given the method, and then the arguments."""

    def __init__(self, owner: object, name: str, detour: Callable[..., Any]) -> None:
        self._detour = detour
        super().__init__(owner, name)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self._listening:
            return self._method(*args, **kwargs)
        return self._detour(self._method, *args, **kwargs)


class ArgumentTap(Tap):
    """Shows a call's arguments to a listener, which may answer with a number of calls to skip."""

    def __init__(self, owner: object, name: str, listener: Callable[..., int | None]) -> None:
        self._listener = listener
        self._to_skip = 0
        super().__init__(owner, name)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and self._listening and get_ident() == self._thread:
            self._to_skip -= 1
            if self._to_skip < 0:
                self._to_skip = self._listener(*args, **kwargs) or 0
        return self._method(*args, **kwargs)


class ActionTap(Tap):
    """Passes a profiler's `start` or `stop` on to the watch for that action."""

    def __init__(self, owner: object, name: str, watch_for: WatchFor) -> None:
        self._watch_for = watch_for
        self._tell = Watch.__enter__ if name == "start" else Watch.__exit__
        super().__init__(owner, name)

    def call(self, action_name: str) -> None:
        self._method(action_name)
        if not is_dynamo_compiling() and self._listening and get_ident() == self._thread:
            self._tell(self._watch_for(action_name))


def _take_the_long_way(shortcut: Any, action_name: str) -> Any:
    return shortcut.__self__.call(action_name)


# torch.compile cannot trace the core, and would break its graph there.
_core.Shortcut.show_call_as(_take_the_long_way)


class ProfileBypass(Tap):
    """For a profiler that does nothing: hands out the action's watch in place of a generator.

    That spares an iteration's two dozen actions the generator and two taps each. Install it after
    the taps on `start` and `stop`; it yields to whatever wraps them later.
    """

    def __init__(self, owner: object, watch_for: WatchFor) -> None:
        self._watch_for = watch_for
        self._start = vars(owner)["start"]
        self._known: dict[str, Watch] = {}
        super().__init__(owner, "profile")
        shortcut = _core.Shortcut(self._known, self.call, vars(owner), "start")
        vars(shortcut).update(__self__=self)
        self._owner.profile = shortcut

    def call(self, action_name: str) -> Any:
        if (
            is_dynamo_compiling()
            or not self._listening
            or get_ident() != self._thread
            or self._owner.start is not self._start
        ):
            return self._method(action_name)
        watch = self._watch_for(action_name)
        if len(self._known) < MOST_KNOWN_ACTIONS:
            self._known[action_name] = watch
        return watch

    def remove(self) -> None:
        self._known.clear()
        super().remove()
