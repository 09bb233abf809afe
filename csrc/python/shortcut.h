#pragma once

#include <pybind11/pybind11.h>

namespace cudatime {

// `Shortcut(answers, long_way, attributes, name)` stands in for a method with one argument, and
// spares it its Python frame. It answers from the dict `answers` if it is called on the thread that
// made it, and `attributes[name]` is what it was then. Any other call goes the `long_way`.
//
// `Shortcut.show_call_as(function)` gives tools that read `__call__` a Python equivalent.
void bind_shortcut(pybind11::module_& module);

}  // namespace cudatime
