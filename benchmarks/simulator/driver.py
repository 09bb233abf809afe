"""Builds and drives the simulated CUDA driver."""

import ctypes
import os
import subprocess
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

COMPILE = [os.environ.get("CXX", "c++"), "-std=c++17", "-Wall", "-Wextra", "-Werror"]

_CONTROLS = {
    "reset": (None,),
    "now": (c_int64,),
    "pass": (None, c_int64),
    "set_drift": (None, c_int64),
    "use_one_queue": (None,),
    "hold_queries": (None, c_int),
    "fail": (None, c_char_p, c_int, c_int),
    "set_capturing": (None, c_void_p, c_int),
    "make_current": (None, c_int),
    "new_stream": (c_void_p, c_int, c_int),
    "set_queue_depth": (None, c_int),
    "enqueue": (None, c_int, c_void_p, c_int64, c_int64),
    "launch_many": (None, c_int, c_void_p, c_int, c_int64, c_int64),
    "wait_for": (None, c_int, c_void_p, c_void_p),
    "free_at": (c_int64, c_int, c_void_p),
    "all_free_at": (c_int64, c_int),
    "busy": (c_int64, c_int, c_int64, c_int64),
    "count": (c_int64, c_char_p),
}


def build(folder: str | Path, cuda_version: int = 13000) -> str:
    library = Path(folder) / f"libsimulated_cuda_{cuda_version}.so"
    source = Path(__file__).with_name("driver.cpp")
    flags = ["-O1", "-shared", "-fPIC", "-pthread", f"-DCUDA_VERSION={cuda_version}"]
    subprocess.run([*COMPILE, *flags, source, "-o", library], check=True)
    return str(library)


def load(library: str) -> ctypes.PyDLL:
    """The library, freshly reset, with its `sim_*` controls typed."""
    driver = ctypes.PyDLL(library)  # Keeps the GIL, as the core expects of its source of time.
    for name, (result, *arguments) in _CONTROLS.items():
        control = getattr(driver, f"sim_{name}")
        control.restype, control.argtypes = result, arguments
    driver.sim_reset()
    return driver
