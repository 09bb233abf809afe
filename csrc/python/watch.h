#pragma once

#include <Python.h>

namespace cudatime {

// `Watch(on_start, on_stop, name)`: a context manager that calls two tuples of listeners.
// Lightning enters two dozen an iteration, so it is written against Python's C API.
PyObject* new_watch_type();

}  // namespace cudatime
