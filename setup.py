"""Builds the C++ core with CMake and Ninja. All else is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        destination = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        # A kept CMake cache would name the tools of a build environment that pip has since deleted.
        with tempfile.TemporaryDirectory() as build:
            configure = [
                *("-S", str(Path(__file__).resolve().parent), "-B", build, "-G", "Ninja"),
                "-DCMAKE_BUILD_TYPE=Release",
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
                *shlex.split(os.environ.get("CMAKE_ARGS", "")),
            ]
            install = ["--install", build, "--prefix", str(destination)]
            for arguments in (configure, ["--build", build], install):
                subprocess.run(["cmake", *arguments], check=True)


setup(
    ext_modules=[Extension("lightning_cudatime._core", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
