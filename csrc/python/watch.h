#pragma once

#include <pybind11/pybind11.h>

namespace cudatime {

// `Watch(on_start, on_stop, name)`: a context manager that calls two tuples of listeners.
// Lightning enters two dozen an iteration, so it is written against Python's C API.
void bind_watch(pybind11::module_& module);

}  // namespace cudatime
