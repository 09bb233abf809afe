#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <type_traits>

namespace cudatime {

// A Python function without arguments, at a tenth of the cost of pybind11's dispatch. An iteration
// calls some twenty. It keeps `owner` alive, which therefore must not lead back to it.
pybind11::object make_listener(pybind11::object owner, std::function<pybind11::object()> work);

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
