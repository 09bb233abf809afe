"""csrc/clocks/driver.h declares the driver in its own words. They must agree with NVIDIA's."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from simulator.driver import COMPILE

CSRC = Path(__file__).parents[1] / "csrc"
INCLUDE = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"

PRELUDE = """
#include <cuda.h>
#include <string_view>
#include <type_traits>
#include "clocks/driver.h"
using namespace cudatime::cuda;

// Our name for each of NVIDIA's types.
template <class T, class = void> struct Ours { using type = T; };
template <class T> struct Ours<T, std::enable_if_t<std::is_enum_v<T> && sizeof(T) == sizeof(int)>> {
  using type = int;
};
template <class T> struct Ours<T*> { using type = typename Ours<T>::type*; };
template <> struct Ours<CUcontext> { using type = Context; };
template <> struct Ours<CUstream> { using type = Stream; };
template <> struct Ours<CUevent> { using type = Event; };
template <class R, class... A>
auto ours(R (*)(A...)) -> typename Ours<R>::type (*)(typename Ours<A>::type...);

struct All : Driver, CardNames {};

#define TEXT(name) #name
#define EXPANDED(name) std::string_view(TEXT(name))

static_assert(kSuccess == CUDA_SUCCESS && kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kCaptureImplicit == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
static_assert(kEventDefault == CU_EVENT_DEFAULT && kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kCaptureStatusNone == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(std::is_same_v<decltype(ours(&cuGetErrorName)), int (*)(int, const char**)>);
"""


@pytest.mark.skipif(not (INCLUDE / "cuda.h").exists(), reason="no CUDA toolkit (set CUDA_HOME)")
def test_declarations_match_cuda_h():
    header = (CSRC / "clocks/driver.h").read_text()
    calls = re.findall(r"^  Call<.*> (\w+)\{library, (.*)\};$", header, re.MULTILINE)
    assert len(calls) == header.count("  Call<") > 10

    checks = []
    for member, quoted in calls:
        symbols = re.findall(r"\w+", quoted)
        function = symbols[0].removesuffix("_v2")
        checks += [
            f"std::is_same_v<decltype(ours(&{function})), decltype(All::{member})::Pointer>",
            " || ".join(f'EXPANDED({function}) == "{symbol}"' for symbol in symbols),
        ]
    source = PRELUDE + "".join(f"static_assert({check});\n" for check in checks)
    command = [*COMPILE, "-fsyntax-only", "-I", CSRC, "-isystem", INCLUDE, "-x", "c++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
