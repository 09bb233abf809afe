#include "python/listener.h"

#include <memory>

namespace py = pybind11;

namespace cudatime {
namespace {

struct Listener {
  py::object owner;
  std::function<py::object()> work;
};

PyObject* call(PyObject* capsule, PyObject*) {
  try {
    return static_cast<Listener*>(PyCapsule_GetPointer(capsule, nullptr))->work().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef definition{"listener", call, METH_NOARGS, nullptr};

}  // namespace

py::object make_listener(py::object owner, std::function<py::object()> work) {
  auto listener = std::make_unique<Listener>(Listener{std::move(owner), std::move(work)});
  const py::capsule capsule(listener.get(), [](void* it) { delete static_cast<Listener*>(it); });
  listener.release();
  PyObject* function = PyCFunction_New(&definition, capsule.ptr());
  if (function == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace cudatime
