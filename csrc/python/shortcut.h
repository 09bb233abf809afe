#pragma once

#include <Python.h>

namespace cudatime {

// `Shortcut(answers, long_way, attributes, name)` stands in for a method with one argument, and
// spares it its Python frame. It answers from the dict `answers` if it is called on the thread that
// made it, and `attributes[name]` is what it was then. Any other call goes the `long_way`.
//
// `Shortcut.show_call_as(function)` gives tools that read `__call__` a Python equivalent.
PyObject* new_shortcut_type();

}  // namespace cudatime
