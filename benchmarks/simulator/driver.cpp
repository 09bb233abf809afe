// A test double of libcuda: streams that run behind the host on a virtual clock, each with a launch
// queue, the driver's rules for contexts, events and graph capture, and a count of every call.
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_set>
#include <vector>

namespace {

using Nanos = std::int64_t;

enum Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kNotInitialised = 3,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotReady = 600,
  kCaptureUnsupported = 900,
  kCaptureImplicit = 906,
  kCapturedEvent = 907,
};

constexpr int kRelaxedMode = 2;
constexpr Nanos kDeviceOrigin = 7'000'000'000'000;  // The two clocks share no zero.

struct Context;

struct Stream {
  Context* context = nullptr;
  bool blocking = true;
  bool capturing = false;
  Nanos busy_until = 0;
  std::deque<Nanos> queue = {};  // When each entry ends
};

struct Context {
  Stream default_stream;
  int retained = 0;
  bool touched = false;
  std::map<Nanos, Nanos> kernels;  // From when to when any ran. None of these touch.
};

struct Event {
  Context* context;
  bool alive = true;
  bool recorded = false;
  bool captured = false;
  Nanos done_at = 0;
};

struct Fault {
  std::string call;
  int skip = 0;
  int code = kSuccess;
};

struct Machine {
  pid_t owner = getpid();
  Nanos now = 0;
  bool initialised = false;
  std::array<Context, 2> contexts;
  std::deque<Stream> streams;
  std::deque<Event> events;
  std::unordered_set<Event*> known_events;  // A clock may outlive a reset.
  std::map<std::string, Nanos> counts;
  Fault fault;
  int sticky_error = kSuccess;
  Nanos drift_ppm = 0;
  Nanos one_queue = 0;  // As with CUDA_DEVICE_MAX_CONNECTIONS=1.
  std::size_t queue_depth = 1024;
} machine;

std::mutex one_at_a_time;
[[maybe_unused]] const int free_in_children = pthread_atfork(
    [] { one_at_a_time.lock(); }, [] { one_at_a_time.unlock(); }, [] { one_at_a_time.unlock(); });

// As when another thread waits inside the driver, and holds its lock.
std::atomic<bool> holds_queries = false;
std::atomic<Nanos> held_queries = 0;

thread_local std::vector<Context*> context_stack;
thread_local int capture_mode = 0;

// Shared with forked children, so that the parent can see their calls.
auto* const calls_from_children = static_cast<Nanos*>(
    mmap(nullptr, sizeof(Nanos), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));

Context* current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

Stream* resolve(Stream* stream) {
  return stream != nullptr || !current_context() ? stream : &current_context()->default_stream;
}

bool any_capture(bool blocking_only) {
  return std::any_of(machine.streams.begin(), machine.streams.end(), [&](const Stream& stream) {
    return stream.capturing && (stream.blocking || !blocking_only);
  });
}

int invalidate_capture(int code) {
  ++machine.counts["invalidated captures"];
  return code;
}

int enter(const std::string& call) {
  ++machine.counts[call];
  ++machine.counts["calls"];
  if (getpid() != machine.owner) ++*calls_from_children;
  Fault& fault = machine.fault;
  if (fault.call == call && fault.skip-- == 0) {
    const int code = fault.code;
    ++machine.counts["faults"];
    if (code == 700 || code == 702 || code == 710 || (code >= 714 && code <= 719)) {
      machine.sticky_error = code;
    }
    return code;
  }
  if (!machine.initialised && call != "cuInit") return kNotInitialised;
  return machine.sticky_error;
}

int status_of(const Event* event) {
  if (!event->alive) return kInvalidHandle;
  if (event->captured) return kCapturedEvent;
  if (any_capture(false) && capture_mode != kRelaxedMode) {
    return invalidate_capture(kCaptureUnsupported);
  }
  if (event->done_at <= machine.now) return kSuccess;
  ++machine.counts["not ready"];
  return kNotReady;
}

int wait_until(Nanos time) {
  ++machine.counts["waits"];
  machine.now = std::max(machine.now, time);
  return kSuccess;
}

Nanos on_device_clock(Nanos time) {
  return kDeviceOrigin + time + time * machine.drift_ppm / 1'000'000;
}

Stream& stream_of(int device, Stream* stream) {
  return stream != nullptr ? *stream : machine.contexts.at(device).default_stream;
}

// Blocks the host while the stream's queue is full. Returns when the stream is free for the entry.
Nanos await_room(Stream& stream) {
  std::deque<Nanos>& queue = stream.queue;
  while (!queue.empty() && (queue.front() <= machine.now || queue.size() >= machine.queue_depth)) {
    machine.now = std::max(machine.now, queue.front());
    queue.pop_front();
  }
  return std::max(machine.now, stream.busy_until);
}

void add_kernel(std::map<Nanos, Nanos>& kernels, Nanos start, Nanos end) {
  auto next = kernels.upper_bound(end);
  while (next != kernels.begin() && std::prev(next)->second >= start) {
    start = std::min(start, std::prev(next)->first);
    end = std::max(end, std::prev(next)->second);
    next = kernels.erase(std::prev(next));
  }
  kernels.emplace_hint(next, start, end);
  // Older than any sample that NVML keeps
  while (kernels.begin()->second < machine.now - 20'000'000'000) kernels.erase(kernels.begin());
}

void enqueue(Stream& stream, Nanos without_kernel, Nanos kernel) {
  const Nanos start = await_room(stream) + without_kernel;
  stream.queue.push_back(stream.busy_until = start + kernel);
  if (kernel > 0) add_kernel(stream.context->kernels, start, start + kernel);
}

}  // namespace

#define LOCK() const std::lock_guard lock(one_at_a_time)
#define ENTER() \
  LOCK();       \
  if (const int error = enter(__func__)) return error

extern "C" {

int cuGetErrorName(int code, const char** name) {
  static const std::map<int, const char*> names = {{2, "CUDA_ERROR_OUT_OF_MEMORY"},
                                                   {34, "CUDA_ERROR_STUB_LIBRARY"},
                                                   {100, "CUDA_ERROR_NO_DEVICE"},
                                                   {700, "CUDA_ERROR_ILLEGAL_ADDRESS"},
                                                   {709, "CUDA_ERROR_CONTEXT_IS_DESTROYED"},
                                                   {803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"}};
  const auto found = names.find(code);
  *name = found == names.end() ? nullptr : found->second;
  return *name != nullptr ? kSuccess : kInvalidValue;
}

int cuInit(unsigned) {
  ENTER();
  machine.initialised = true;
  return kSuccess;
}

int cuDeviceGet(int* device, int ordinal) {
  ENTER();
  if (ordinal < 0 || ordinal >= static_cast<int>(machine.contexts.size())) return kInvalidDevice;
  *device = ordinal;
  return kSuccess;
}

int cuDeviceGetPCIBusId(char* id, int length, int device) {
  ENTER();
  std::snprintf(id, static_cast<std::size_t>(length), "0000:%02X:00.0", 0x17 + device);
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  ENTER();
  *context = &machine.contexts.at(device);
  (*context)->touched = true;
  ++(*context)->retained;
  return kSuccess;
}

#if CUDA_VERSION >= 11000
int cuDevicePrimaryCtxRelease_v2(int device) {
  ENTER();
  --machine.contexts.at(device).retained;
  return kSuccess;
}
#endif

int cuCtxGetCurrent(Context** context) {
  ENTER();
  *context = current_context();
  return kSuccess;
}

int cuCtxPushCurrent_v2(Context* context) {
  ENTER();
  context_stack.push_back(context);
  return kSuccess;
}

int cuCtxPopCurrent_v2(Context** context) {
  ENTER();
  if (context_stack.empty()) return kInvalidContext;
  *context = context_stack.back();
  context_stack.pop_back();
  return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  ENTER();
  std::swap(*mode, capture_mode);
  return kSuccess;
}

int cuStreamCreate(Stream** stream, unsigned flags) {
  ENTER();
  if (!current_context()) return kInvalidContext;
  *stream = &machine.streams.emplace_back(Stream{current_context(), flags == 0});
  ++machine.counts["live streams"];
  return kSuccess;
}

int cuStreamDestroy_v2(Stream*) {
  ENTER();
  --machine.counts["live streams"];
  return kSuccess;
}

int cuStreamIsCapturing(Stream* stream, int* status) {
  ENTER();
  if (!resolve(stream)) return kInvalidContext;
  if (stream == nullptr && any_capture(true)) return kCaptureImplicit;
  *status = resolve(stream)->capturing;
  return kSuccess;
}

int cuEventCreate(Event** event, unsigned) {
  ENTER();
  if (!current_context()) return kInvalidContext;
  *event = &machine.events.emplace_back(Event{current_context()});
  machine.known_events.insert(*event);
  ++machine.counts["live events"];
  return kSuccess;
}

int cuEventDestroy_v2(Event* event) {
  ENTER();
  if (machine.known_events.erase(event) == 0) return kInvalidHandle;
  event->alive = false;
  --machine.counts["live events"];
  return kSuccess;
}

int cuEventRecord(Event* event, Stream* handle) {
  ENTER();
  Stream* stream = resolve(handle);
  if (!stream) return kInvalidContext;
  if (!event->alive || event->context != stream->context) return kInvalidHandle;
  if (handle == nullptr && any_capture(true)) return invalidate_capture(kCaptureImplicit);
  event->recorded = true;
  event->captured = stream->capturing;
  event->done_at = await_room(*stream);
  stream->queue.push_back(event->done_at);
  if (stream->blocking || machine.one_queue) {
    event->done_at = std::max(event->done_at, stream->context->default_stream.busy_until);
  }
  return kSuccess;
}

int cuEventQuery(Event* event) {
  ++held_queries;
  // Not for ever, so that a caller that holds the GIL fails its test and does not hang it.
  for (int waited = 0; holds_queries && waited < 10'000; ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  --held_queries;
  ENTER();
  return status_of(event);
}

#if CUDA_VERSION >= 12080
int cuEventElapsedTime_v2(float* milliseconds, Event* from, Event* to) {
#else
int cuEventElapsedTime(float* milliseconds, Event* from, Event* to) {
#endif
  ENTER();
  for (const Event* event : {from, to}) {
    if (!event->recorded) return kInvalidHandle;
    if (const int status = status_of(event)) return status;
  }
  const Nanos elapsed = on_device_clock(to->done_at) - on_device_clock(from->done_at);
  *milliseconds = static_cast<float>(static_cast<double>(elapsed) / 1e6);
  return kSuccess;
}

int cuEventSynchronize(Event* event) {
  ENTER();
  return wait_until(event->done_at);
}

int cuStreamSynchronize(Stream* stream) {
  ENTER();
  return resolve(stream) ? wait_until(resolve(stream)->busy_until) : kInvalidContext;
}

int cuCtxSynchronize() { return cuStreamSynchronize(nullptr); }

// The tests' own handles on the machine. They stand for torch and for time, and are not counted.

void sim_reset() {
  LOCK();
  machine = Machine{};
  for (Context& context : machine.contexts) context.default_stream.context = &context;
  context_stack.clear();
  capture_mode = 0;
  holds_queries = false;
  *calls_from_children = 0;
}

Nanos sim_now() {
  LOCK();
  return machine.now;
}
void sim_pass(Nanos time) {
  LOCK();
  machine.now += time;
}
void sim_set_drift(Nanos ppm) {
  LOCK();
  machine.drift_ppm = ppm;
}
void sim_hold_queries(int holds) {
  LOCK();
  holds_queries = holds != 0;
}
void sim_use_one_queue() {
  LOCK();
  machine.one_queue = 1;
}
void sim_set_queue_depth(int entries) {
  LOCK();
  machine.queue_depth = static_cast<std::size_t>(entries);
}
void sim_fail(const char* call, int skip, int code) {
  LOCK();
  machine.fault = {call, skip, code};
}
void sim_set_capturing(Stream* stream, int capturing) {
  LOCK();
  stream->capturing = capturing != 0;
}
void sim_make_current(int device) {
  LOCK();
  context_stack = {&machine.contexts.at(device)};
}

Stream* sim_new_stream(int device, int blocking) {
  LOCK();
  return &machine.streams.emplace_back(Stream{&machine.contexts.at(device), blocking != 0});
}

void sim_enqueue(int device, Stream* stream, Nanos without_kernel, Nanos kernel) {
  LOCK();
  enqueue(stream_of(device, stream), without_kernel, kernel);
}

void sim_launch_many(int device, Stream* stream, int count, Nanos kernel, Nanos launch) {
  LOCK();
  for (int launched = 0; launched < count; ++launched) {
    machine.now += launch;
    enqueue(stream_of(device, stream), 0, kernel);
  }
}

void sim_wait_for(int device, Stream* waiting, Stream* other) {
  LOCK();
  Nanos& until = stream_of(device, waiting).busy_until;
  until = std::max(until, stream_of(device, other).busy_until);
}

Nanos sim_free_at(int device, Stream* stream) {
  LOCK();
  return std::max(machine.now, stream_of(device, stream).busy_until);
}

Nanos sim_all_free_at(int device) {
  LOCK();
  Nanos time = std::max(machine.now, stream_of(device, nullptr).busy_until);
  for (const Stream& stream : machine.streams) time = std::max(time, stream.busy_until);
  return time;
}

Nanos sim_busy(int device, Nanos from, Nanos to) {
  LOCK();
  const std::map<Nanos, Nanos>& kernels = machine.contexts.at(device).kernels;
  Nanos busy = 0;
  auto kernel = std::make_reverse_iterator(kernels.lower_bound(to));
  for (; kernel != kernels.rend() && kernel->second > from; ++kernel) {
    busy += std::min(kernel->second, to) - std::max(kernel->first, from);
  }
  return busy;
}

Nanos sim_count(const char* name) {
  LOCK();
  auto& counts = machine.counts;
  counts["calls from children"] = *calls_from_children;
  counts["held queries"] = held_queries;
  counts["capture mode"] = capture_mode;
  counts["current device"] = current_context() ? current_context() - machine.contexts.data() : -1;
  counts["retained contexts"] = machine.contexts[0].retained + machine.contexts[1].retained;
  counts["touched device 0"] = machine.contexts[0].touched;
  counts["touched device 1"] = machine.contexts[1].touched;
  return counts[name];
}

}  // extern "C"
