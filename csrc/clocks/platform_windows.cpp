#include <windows.h>

#include <system_error>

#include "clocks/clock.h"
#include "clocks/platform.h"

namespace cudatime::platform {

const char* const kDriverLibrary = "nvcuda.dll";

void* open_library(const std::string& name) {
  HMODULE library = LoadLibraryExA(name.c_str(), nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
  if (library == nullptr) {
    const int code = static_cast<int>(GetLastError());
    throw ClockError("the CUDA driver could not be loaded: " + name + ": " +
                     std::system_category().message(code));
  }
  return library;
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

long process_id() { return static_cast<long>(GetCurrentProcessId()); }

}  // namespace cudatime::platform
