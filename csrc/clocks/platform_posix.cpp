#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "clocks/clock.h"
#include "clocks/platform.h"

namespace cudatime::platform {

const char* const kDriverLibrary = "libcuda.so.1";

void* open_library(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw ClockError(std::string("the CUDA driver could not be loaded: ") + dlerror());
  }
  return library;
}

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

long process_id() {
  static long id = getpid();
  [[maybe_unused]] static const int renewed_in_children =
      pthread_atfork(nullptr, nullptr, [] { id = getpid(); });
  return id;
}

}  // namespace cudatime::platform
