#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <type_traits>

namespace cudatime {

struct Listener {
  pybind11::object owner;
  std::function<pybind11::object()> work;

  static PyObject* call(PyObject* capsule, PyObject*) {
    try {
      return static_cast<Listener*>(PyCapsule_GetPointer(capsule, nullptr))->work().release().ptr();
    } catch (pybind11::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  }
};

// Takes over a new reference from Python's C API, or its error.
inline pybind11::object owned(PyObject* object) {
  if (object == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(object);
}

// A Python function without arguments that skips pybind11's dispatch, as an iteration calls some
// twenty. It keeps `owner` alive, which therefore must not lead back to it.
inline pybind11::object make_listener(pybind11::object owner,
                                      std::function<pybind11::object()> work) {
  static PyMethodDef definition{"listener", Listener::call, METH_NOARGS, nullptr};
  const pybind11::capsule capsule(new Listener{std::move(owner), std::move(work)},
                                  [](void* it) { delete static_cast<Listener*>(it); });
  return owned(PyCFunction_New(&definition, capsule.ptr()));
}

// The same, for `work` on the C++ object that `owner` stands for.
template <typename Owner, typename Work>
pybind11::object listener(const pybind11::object& owner, Work work) {
  return make_listener(owner, [native = owner.cast<Owner*>(), work]() -> pybind11::object {
    if constexpr (std::is_void_v<std::invoke_result_t<const Work&, Owner&>>) {
      std::invoke(work, *native);
      return pybind11::none();
    } else {
      return pybind11::cast(std::invoke(work, *native));
    }
  });
}

// Binds `work` so that it looks like a method. Looking it up is slow, so keep what that gives.
template <typename Owner, typename Work>
void def_listener(pybind11::class_<Owner>& type, const char* name, Work work) {
  type.def_property_readonly(
      name, [work](const pybind11::object& self) { return listener<Owner>(self, work); });
}

}  // namespace cudatime
