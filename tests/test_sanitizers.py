"""The core under the address, undefined-behaviour and thread sanitizers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest

import simulator.driver
from simulator.driver import COMPILE

ROOT = Path(__file__).parents[1]
RUNTIMES = {"address,undefined": "libasan.so", "thread": "libtsan.so"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's runtimes")


def library_path(name):
    return subprocess.check_output([COMPILE[0], f"-print-file-name={name}"], text=True).strip()


def build_package(sanitizers):
    """In the current folder."""
    shutil.copytree(
        ROOT / "lightning_cudatime", "lightning_cudatime", ignore=shutil.ignore_patterns("*.so")
    )
    flags = f"-fsanitize={sanitizers} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -g1"
    configure = ["-S", ROOT, "-B", "build", "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Debug"]
    configure += [f"-DCMAKE_CXX_FLAGS_DEBUG={flags}", f"-DPython_EXECUTABLE={sys.executable}"]
    configure += [f"-Dpybind11_DIR={pybind11.get_cmake_dir()}", "-DCMAKE_UNITY_BUILD=ON"]
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    install = ["--install", "build", "--prefix", "lightning_cudatime"]
    for arguments in (configure, ["--build", "build"], install):
        subprocess.run(["cmake", *arguments], check=True, env=tools)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", RUNTIMES)
def test_workout(sanitizers):
    build_package(sanitizers)
    driver = simulator.driver.build(Path.cwd())
    environment = os.environ | {
        "LD_PRELOAD": " ".join(map(library_path, (RUNTIMES[sanitizers], "libstdc++.so"))),
        "PYTHONPATH": os.pathsep.join(map(str, (Path.cwd(), ROOT / "benchmarks"))),
        "PYTHONMALLOC": "malloc",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python itself does not free all at its exit.
    }
    # These runtimes cannot start under the wider address randomisation of recent kernels.
    command = ["setarch", "-R", sys.executable, Path(__file__).with_name("core_workout.py"), driver]
    workout = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (workout.returncode, workout.stdout) == (0, "Worked out\n"), workout.stderr[-6000:]
