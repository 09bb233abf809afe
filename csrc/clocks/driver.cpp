#include "clocks/driver.h"

#include "clocks/platform.h"

namespace cudatime::cuda {
namespace {

// A kernel's fault poisons the context, and whichever call comes next reports it.
bool is_sticky(Result result) {
  return result == 700 || result == 702 || result == 710 || (result >= 714 && result <= 719);
}

}  // namespace

Library::Library(const std::string& name) : handle_(platform::open_library(name)) {}

void* Library::find(std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    if (void* symbol = platform::find_symbol(handle_, name)) return symbol;
  }
  throw ClockError(std::string("the CUDA driver is too old: it lacks ") + *names.begin() +
                   ", and one for CUDA 11.0 or later is needed");
}

ClockError Library::explain(const Failure& failure) const {
  const auto [call, result] = failure;
  using NameError = Result (*)(Result, const char**);
  const char* name = nullptr;
  reinterpret_cast<NameError>(find({"cuGetErrorName"}))(result, &name);

  std::string message = std::string(call) + " returned " + (name ? name : "an unknown error") +
                        " (" + std::to_string(result) + ")";
  if (is_sticky(result)) message += ", which an earlier kernel caused and PyTorch will report";
  return ClockError(message);
}

}  // namespace cudatime::cuda
