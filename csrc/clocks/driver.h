#pragma once

#include <initializer_list>
#include <string>

#include "clocks/clock.h"

// The part of the CUDA driver API that the clock needs, bound at run time so that the build needs
// no toolkit. tests/test_driver_header.py checks these declarations against the real cuda.h.
namespace cudatime::cuda {

using Result = int;
using Device = int;
using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kNotReady = 600;
inline constexpr Result kCaptureImplicit = 906;
inline constexpr unsigned kEventDefault = 0;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr int kCaptureStatusNone = 0;
inline constexpr int kCaptureModeRelaxed = 2;

// The first error of calls that may not throw.
struct Failure {
  const char* call = nullptr;
  Result result = kSuccess;
};

class Library {
 public:
  explicit Library(const std::string& name);

  // The first of `names` that the driver exports. Throws ClockError if it is too old for all.
  void* find(std::initializer_list<const char*> names) const;

  ClockError explain(const Failure& failure) const;

 private:
  void* handle_;
};

// One function of the driver.
template <typename... Args>
class Call {
 public:
  using Pointer = Result (*)(Args...);

  template <typename... OlderNames>
  Call(const Library& library, const char* name, OlderNames... older)
      : library_(library),
        name_(name),
        function_(reinterpret_cast<Pointer>(library.find({name, older...}))) {}

  // Throws ClockError unless the call succeeds.
  void operator()(Args... args) const { succeeds(kSuccess, args...); }

  // False on the `expected` error. Throws ClockError on any other.
  bool succeeds(Result expected, Args... args) const {
    const Result result = function_(args...);
    if (result != kSuccess && result != expected) throw library_.explain({name_, result});
    return result == kSuccess;
  }

  // For clean-up, which must go on after an error.
  bool noting(Failure& first, Args... args) const noexcept {
    const Result result = function_(args...);
    if (first.result == kSuccess) first = {name_, result};
    return result == kSuccess;
  }

 private:
  Library library_;
  const char* name_;
  Pointer function_;
};

// No "_ptsz" name is bound: with those, stream 0 would not be torch's default stream.
struct Driver {
  explicit Driver(const std::string& name) : library(name) {}

  Library library;
  Call<unsigned> init{library, "cuInit"};
  Call<Device*, int> get_device{library, "cuDeviceGet"};
  Call<Context*, Device> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Call<Device> release_context{library, "cuDevicePrimaryCtxRelease_v2"};
  Call<Context*> current_context{library, "cuCtxGetCurrent"};
  Call<Context> push_context{library, "cuCtxPushCurrent_v2"};
  Call<Context*> pop_context{library, "cuCtxPopCurrent_v2"};
  Call<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  Call<Stream*, unsigned> create_stream{library, "cuStreamCreate"};
  Call<Stream> destroy_stream{library, "cuStreamDestroy_v2"};
  Call<Stream, int*> capture_status{library, "cuStreamIsCapturing"};
  Call<Event*, unsigned> create_event{library, "cuEventCreate"};
  Call<Event> destroy_event{library, "cuEventDestroy_v2"};
  Call<Event, Stream> record_event{library, "cuEventRecord"};
  Call<Event> query_event{library, "cuEventQuery"};
  Call<float*, Event, Event> elapsed{library, "cuEventElapsedTime_v2", "cuEventElapsedTime"};
};

// Apart from the others, since timing does without it.
struct CardNames {
  Library library;
  Call<char*, int, Device> get_pci_bus_id{library, "cuDeviceGetPCIBusId"};
};

}  // namespace cudatime::cuda
