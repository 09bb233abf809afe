"""Each error of the driver at each of the core's calls, faults in the timer, and lost names."""

import contextlib
import functools
import gc
import re
import sys
import threading
from contextlib import contextmanager
from inspect import isclass, isfunction
from pathlib import Path

import lightning_cudatime
from lightning_cudatime import private_names
from lightning_cudatime.integrations import ddp
from lightning_cudatime.integrations.lightning import adapter, events, trainer
from lightning_cudatime.measure import torch_internals

PROBES = [torch_internals, ddp, adapter, events, trainer]
# The names that one rank alone does not use
AMONG_RANKS = ["_broadcast_sigterm_tensor", "_get_default_store", "_sync_buffers"]
PACKAGE = Path(lightning_cudatime.__file__).parent
PASSING_CALLS_ON = ("<", contextlib.__file__, functools.__file__)
_DECLARATIONS = (Path(__file__).parents[1] / "csrc/clocks/driver.h").read_text()

# Those that timing needs
CALLS = re.findall(r'\{library, "(\w+)"', _DECLARATIONS.partition("struct CardNames")[0])
STICKY = [700, 702, 710, *range(714, 720)]
CODES = [1, 2, 3, 4, 34, 100, 201, 400, 600, 709, 803, 804, *STICKY, *range(900, 908)]

# These are the call's usual answers: not yet done, and a capture is under way.
ANSWERS = {("cuEventQuery", 600), ("cuStreamIsCapturing", 906)}
_MADE_ONCE = ("cuInit", "cuDevice", "cuStreamCreate", "cuStreamDestroy")


def plant(world, call, code):
    """At the call's first use or a later one, by turns."""
    after = 0 if call.startswith(_MADE_ONCE) else [0, 1, 12][CODES.index(code) % 3]
    world.fail(call, code, after)


def is_told_once(warnings, call, code):
    if (call, code) in ANSWERS:
        return warnings == []
    return len(warnings) == 1 and re.search(rf"{call} returned .* \({code}\)", warnings[0])


@contextmanager
def _profiling(hear_call):
    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE)):
            hear_call(frame)

    # Closing an earlier run's generator is a call too, and Python ignores what that raises.
    gc.disable()
    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
        gc.enable()


def inner_functions_in(job):
    """The package's functions that the job runs, except those that other code calls directly.

    An exception is planted before a function's first line, where no `try` of its own can be.
    """
    called, entries = {}, set()

    def hear_call(frame):
        called.setdefault(frame.f_code)
        caller = frame.f_back
        while caller.f_code.co_filename.startswith(PASSING_CALLS_ON):
            caller = caller.f_back
        if not caller.f_code.co_filename.startswith(str(PACKAGE)):
            entries.add(frame.f_code)

    with _profiling(hear_call):
        job()
    return [code for code in called if code not in entries and not code.co_name.startswith("<")]


@contextmanager
def raising_once(target):
    pending = [ZeroDivisionError("planted")]

    def hear_call(frame):
        if frame.f_code is target and pending:
            raise pending.pop()

    with _profiling(hear_call):
        yield pending


def remove_name(patch, name):
    """Has the package ask for a name that the release lacks, which is all the same to it."""
    for module in PROBES:
        source = Path(module.__file__).read_text()
        renamed = re.sub(rf'(?<=[."]){name}\b', f"{name}_gone", source)
        exec(compile(renamed, module.__file__, "exec"), fresh := {"__name__": module.__name__})
        for old, new in zip(*(_functions_of(it) for it in (vars(module), fresh)), strict=True):
            patch.setattr(old, "__code__", new.__code__)
    patch.setitem(private_names.NEEDED_FOR, f"{name}_gone", private_names.NEEDED_FOR[name])
    patch.setattr(private_names.IF_PRESENT, "missing", set())


def _functions_of(namespace):
    """Those that the module defines, with its classes' methods."""
    for name, thing in namespace.items():
        is_own = getattr(thing, "__module__", None) == namespace["__name__"]
        if is_own and name != "current_stream_getter":  # The simulated driver has replaced that.
            yield from filter(isfunction, vars(thing).values() if isclass(thing) else [thing])
