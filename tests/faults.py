"""Each error of the driver at each of the core's calls, faults in the timer, and lost names."""

import gc
import re
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import lightning_cudatime
from lightning_cudatime.probes import of_torch, of_trainer, removed, trainer_taps

PROBES = [of_torch, of_trainer, trainer_taps]
# The names that one rank alone does not use
AMONG_RANKS = ["_broadcast_sigterm_tensor", "_get_default_store", "_results", "_sync_buffers"]
PACKAGE = Path(lightning_cudatime.__file__).parent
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
            hear_call(frame.f_code)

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


def functions_in(job):
    """The package's functions that the job calls."""
    called = {}
    with _profiling(lambda code: called.setdefault(code)):
        job()
    return [code for code in called if not code.co_name.startswith("<")]


@contextmanager
def raising_once(target):
    pending = [ZeroDivisionError("planted")]

    def hear_call(code):
        if code is target and pending:
            raise pending.pop()

    with _profiling(hear_call):
        yield pending


def remove_name(patch, name):
    """Has the probes ask for a name that the release lacks, which is all the same to them."""
    for module in PROBES:
        if name not in Path(module.__file__).read_text():
            continue
        patched = {key: it for key, it in vars(module).items() if key == "current_stream_getter"}
        source = re.sub(rf'(?<=[."]){name}\b', f"{name}_gone", Path(module.__file__).read_text())
        for attribute, value in list(vars(module).items()):
            patch.setattr(module, attribute, value)
        exec(compile(source, module.__file__, "exec"), vars(module))
        vars(module).update(patched)  # The simulated driver's
    patch.setitem(removed.NEEDED_FOR, f"{name}_gone", removed.NEEDED_FOR[name])
    patch.setattr(removed.IF_PRESENT, "missing", set())
