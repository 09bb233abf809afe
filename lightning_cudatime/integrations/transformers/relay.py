"""Puts a `with` around each callback's hook, and nothing on the callback."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from transformers.trainer_callback import CallbackHandler

Around = Callable[[Any, str], AbstractContextManager[object]]  # Of a callback and its hook's name


def relay_from(handler: Any, place: int, around: Around) -> None:
    """For the event that the handler is about to send, or is sending, from that callback on."""
    is_known = type(handler).call_event is CallbackHandler.call_event  # Another may copy the list.
    if is_known and place < len(handler.callbacks):
        handler.callbacks[place] = _Relay(handler, place, around)


class _Relay:
    """Holds a callback's place in the list only until the handler asks it for the hook.

    So whenever a callback runs, the list is as the user has made it.
    """

    def __init__(self, handler: Any, place: int, around: Around) -> None:
        self._state = handler, place, around, handler.callbacks[place]

    def __getattr__(self, hook: str) -> Callable[..., Any]:
        handler, place, around, callback = self._state
        handler.callbacks[place] = callback
        method = getattr(callback, hook)

        def call(*args: Any, **kwargs: Any) -> Any:
            with around(callback, hook):
                control = method(*args, **kwargs)
            relay_from(handler, place + 1, around)
            return control

        return call
