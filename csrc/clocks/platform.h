#pragma once

#include <string>

// All that differs between operating systems.
namespace cudatime::platform {

extern const char* const kDriverLibrary;

// The library is never unloaded: torch shares it. Throws ClockError with the loader's reason.
void* open_library(const std::string& name);

// Null if the library lacks the symbol.
void* find_symbol(void* library, const char* name);

// The id of this process, without a system call.
long process_id();

}  // namespace cudatime::platform
