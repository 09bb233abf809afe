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
    "launch": (None, c_int, c_void_p, c_int64),
    "catch_up": (None, c_int),
    "count": (c_int64, c_char_p),
}


def build(folder, cuda_version=13000):
    library = Path(folder) / f"libsimulated_cuda_{cuda_version}.so"
    source = Path(__file__).with_name("driver.cpp")
    flags = ["-shared", "-fPIC", "-pthread", f"-DCUDA_VERSION={cuda_version}"]
    subprocess.run([*COMPILE, *flags, source, "-o", library], check=True)
    return str(library)


def load(library):
    """The library, freshly reset, with its `sim_*` controls typed."""
    driver = ctypes.PyDLL(library)  # Keeps the GIL, as the core expects of its source of time.
    for name, (result, *arguments) in _CONTROLS.items():
        control = getattr(driver, f"sim_{name}")
        control.restype, control.argtypes = result, arguments
    driver.sim_reset()
    return driver
