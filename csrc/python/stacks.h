#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <chrono>
#include <memory>

// Reads Python's stacks. Nothing here runs Python code while it holds a frame, so no other thread
// can come in and change that frame.
namespace cudatime::stacks {

namespace py = pybind11;

// Frames further out are left off, so that deep recursion costs no more than any other code.
inline constexpr std::size_t kMostFrames = 256;

// A collection runs finalizers, which may give up the GIL.
class CollectorOff {
 public:
  CollectorOff() = default;
  CollectorOff(const CollectorOff&) = delete;
  ~CollectorOff() {
    if (was_on_) PyGC_Enable();
  }

 private:
  const bool was_on_ = PyGC_Disable() != 0;
};

template <typename T>
py::object owned(T* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

// The code, the line and the module's name of each frame, from that one outward.
inline py::list from_frame(py::object frame) {
  const CollectorOff collector_off;
  py::list stack;
  while (frame && PyFrame_Check(frame.ptr()) && stack.size() < kMostFrames) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const py::object globals = frame.attr("f_globals");
    PyObject* module = PyDict_GetItemString(globals.ptr(), "__name__");
    stack.append(py::make_tuple(owned(PyFrame_GetCode(raw)), PyFrame_GetLineNumber(raw),
                                py::handle(module != nullptr ? module : Py_None)));
    frame = owned(PyFrame_GetBack(raw));
  }
  return stack;
}

// By the thread's id.
inline py::dict of_threads() {
  const py::object current_frames = py::module_::import("sys").attr("_current_frames");
  const CollectorOff collector_off;
  py::dict stacks;
  for (const auto& [thread, frame] : py::dict(current_frames())) {
    stacks[thread] = from_frame(py::reinterpret_borrow<py::object>(frame));
  }
  return stacks;
}

// A profile function that passes an event on to `hook` only now and then.
class Sampling {
 public:
  // `sys.getprofile` gives the hook itself, so a tool can save it and put it back.
  static void start(const py::object& hook, double interval_seconds, bool is_main_thread) {
    is_main_thread_ = is_main_thread;
    interval_ = std::chrono::duration_cast<Clock::duration>(Seconds(interval_seconds));
    due_ = Clock::now() + interval_;
    PyEval_SetProfile(&hear, hook.ptr());
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  // However slow a sample is, the job gets this many times as long until the next.
  static constexpr int kLeastGapPerSample = 8;

  static int hear(PyObject* hook, PyFrameObject* frame, int event, PyObject* argument) {
    const Clock::time_point start = Clock::now();
    if (start < due_) return 0;
    Py_INCREF(hook);  // It may remove itself.
    PyObject* result = PyObject_CallFunction(hook, "OsO", frame, name_of(event),
                                             argument != nullptr ? argument : Py_None);
    Py_DECREF(hook);
    const Clock::time_point end = Clock::now();
    due_ = end + std::max(interval_, kLeastGapPerSample * (end - start));
    if (result != nullptr) {
      Py_DECREF(result);
      return 0;
    }
    if (PyErr_ExceptionMatches(PyExc_RecursionError)) {
      PyErr_Clear();  // The job itself is still within the limit.
      return 0;
    }
    if (!is_main_thread_) return -1;
    // A signal's handler has raised. Raised from here, that would skip the call that is about to be
    // made, such as a lock's release. So it waits for the next place where a handler may run.
    auto* error = new py::error_already_set();
    return Py_AddPendingCall(&raise_now, error) == 0 ? 0 : raise_now(error);
  }

  static int raise_now(void* pending) {
    const std::unique_ptr<py::error_already_set> error(
        static_cast<py::error_already_set*>(pending));
    error->restore();
    return -1;
  }

  static const char* name_of(int event) {
    switch (event) {
      case PyTrace_CALL:
        return "call";
      case PyTrace_C_CALL:
        return "c_call";
      case PyTrace_C_RETURN:
        return "c_return";
      case PyTrace_C_EXCEPTION:
        return "c_exception";
      default:
        return "return";
    }
  }

  static inline thread_local bool is_main_thread_;
  static inline thread_local Clock::duration interval_;
  static inline thread_local Clock::time_point due_;
};

}  // namespace cudatime::stacks
