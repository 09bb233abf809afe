"""Turns the stacks that the core has read into names and lines."""

from __future__ import annotations

from collections.abc import Sequence
from threading import main_thread
from types import CodeType, ModuleType
from typing import Any

from lightning_cudatime import _core
from lightning_cudatime.model.stacks import Frame
from lightning_cudatime.words import as_unicode

CoreStack = Sequence[tuple[CodeType, int, object]]  # Code, line and module; the innermost first

_MOST_KNOWN_FRAMES = 8192
_AUTOGRAD = ("torch.autograd", "torch.autograd.graph")

# By the code's id, as hashing code is slow. Keeping the code keeps its id from being used again.
_known_frames: dict[tuple[int, int], tuple[Frame, CodeType]] = {}


def frames_of(stack: CoreStack) -> tuple[Frame, ...]:
    if len(_known_frames) > _MOST_KNOWN_FRAMES:
        _known_frames.clear()
    frames = []
    for code, line, module in reversed(stack):
        if not (known := _known_frames.get(key := (id(code), line))):
            known = _known_frames[key] = _described(code, line, str(module)), code
        frames.append(known[0])
    return tuple(frames)


def frames_of_loop(thread: int) -> tuple[Frame, ...]:
    """Where that thread is. On a GPU its backward goes on in a thread of autograd's."""
    stacks = _core.thread_stacks()
    own = stacks.pop(thread, [])
    if not own or own[0][2] not in _AUTOGRAD:
        return frames_of(own)
    stacks.pop(main_thread().ident or 0, None)
    # Python's own threads begin in that module, and autograd's are native.
    native = (stack for stack in stacks.values() if stack and stack[-1][2] != "threading")
    return frames_of([*next(native, []), *own])


def native_frame(function: Any) -> Frame:
    owner = getattr(function, "__self__", None)
    if module := function.__module__:
        return Frame(f"{module}.{function.__name__}".removeprefix("builtins."), module, "", 0)
    kind = owner if isinstance(owner, type) else type(owner)
    name = owner.__name__ if isinstance(owner, ModuleType) else kind.__name__
    return Frame(f"{name}.{function.__name__}", kind.__module__, "", 0)


def _described(code: CodeType, line: int, module: str) -> Frame:
    # A comprehension counts as the function that it is written in.
    scopes = getattr(code, "co_qualname", code.co_name).split(".<locals>.")
    named = (scope for scope in reversed(scopes) if not scope.endswith(("comp>", "expr>")))
    name = next(named, scopes[0])
    return Frame(as_unicode(name), as_unicode(module), as_unicode(code.co_filename), max(line, 0))
