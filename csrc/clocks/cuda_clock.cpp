#include "clocks/cuda_clock.h"

#include <cmath>
#include <utility>

#include "clocks/platform.h"

namespace cudatime {
namespace {

// At 13 us of drift a second, this keeps the drift as small as the error of the tie itself.
constexpr Nanos kTieInterval = 500'000'000;

// Stream 0 means "of this thread's context", and the thread may have another one or none.
class InContext {
 public:
  InContext(const cuda::Driver& driver, cuda::Context context, cuda::Failure& failure)
      : driver_(driver), failure_(failure) {
    cuda::Context current = nullptr;
    driver.current_context(&current);
    pushed_ = current != context;
    if (pushed_) driver.push_context(context);
  }
  InContext(const InContext&) = delete;
  ~InContext() {
    cuda::Context popped = nullptr;
    if (pushed_) driver_.pop_context.noting(failure_, &popped);
  }

 private:
  const cuda::Driver& driver_;
  cuda::Failure& failure_;
  bool pushed_;
};

// In any other mode, querying an event invalidates a graph capture that is under way on any thread.
class InRelaxedCaptureMode {
 public:
  InRelaxedCaptureMode(const cuda::Driver& driver, cuda::Failure& failure)
      : driver_(driver), failure_(failure) {
    driver.exchange_capture_mode(&mode_);
  }
  InRelaxedCaptureMode(const InRelaxedCaptureMode&) = delete;
  ~InRelaxedCaptureMode() { driver_.exchange_capture_mode.noting(failure_, &mode_); }

 private:
  const cuda::Driver& driver_;
  cuda::Failure& failure_;
  int mode_ = cuda::kCaptureModeRelaxed;
};

}  // namespace

CudaClock::CudaClock(int ordinal, CurrentStream current_stream, std::string library)
    : ordinal_(ordinal), current_stream_(std::move(current_stream)), library_(std::move(library)) {}

CudaClock::~CudaClock() { close(); }

void CudaClock::open(std::size_t slots) {
  if (driver_) throw std::logic_error("a CudaClock serves one recorder only");
  owner_process_ = platform::process_id();
  const cuda::Driver& driver = driver_.emplace(library_);
  driver.init(0);
  driver.get_device(&device_, ordinal_);
  driver.retain_context(&context_, device_);

  const InContext in_context(driver, context_, late_failure_);
  driver.create_stream(&idle_stream_, cuda::kStreamNonBlocking);
  driver.create_event(&tie_event_, cuda::kEventDefault);
  events_.resize(slots);
  for (cuda::Event& event : events_) driver.create_event(&event, cuda::kEventDefault);
}

bool CudaClock::record(std::size_t slot, Nanos host) {
  if (!usable()) return false;
  check();
  const auto stream = reinterpret_cast<cuda::Stream>(current_stream_());
  if (!usable()) return false;  // That call may let another thread in, which may close the clock.
  const InContext in_context(*driver_, context_, late_failure_);
  if (capturing(stream)) return false;  // The event would become a node that nobody can query.

  if (!tied_slot_ && (!tie_recorded_at_ || host - *tie_recorded_at_ >= kTieInterval)) {
    driver_->record_event(tie_event_, idle_stream_);
    tied_slot_ = slot;
    tie_recorded_at_ = host;
  }
  driver_->record_event(events_[slot], stream);
  return true;
}

std::optional<Reading> CudaClock::read(std::size_t slot, Nanos host) {
  if (!usable()) throw ClockError("the CUDA clock is closed, or belongs to another process");
  check();
  const InContext in_context(*driver_, context_, late_failure_);
  const InRelaxedCaptureMode relaxed(*driver_, late_failure_);
  const cuda::Event event = events_[slot];
  next_is_pending_ = !finished(event);
  if (next_is_pending_) return std::nullopt;

  // The driver answers in float32, so only the short step from the neighbour is precise.
  if (last_read_ != nullptr) last_read_at_ += elapsed(last_read_, event);
  last_read_ = event;

  if (tied_slot_ == slot) {
    if (finished(tie_event_)) axis_.tie(last_read_at_ - elapsed(tie_event_, event), host);
    tied_slot_.reset();
  }
  axis_.was_before(last_read_at_, host);
  if (const auto at = std::exchange(seen_pending_at_, {})) axis_.was_before(last_read_at_, *at);
  return Reading{last_read_at_, axis_.on_host(last_read_at_) - host};
}

// With one hardware queue, ties wait behind the training. These bounds then hold the drift.
void CudaClock::date_readings(Interval host) noexcept {
  if (last_read_ != nullptr) axis_.was_past(last_read_at_, host.end);
  if (next_is_pending_) seen_pending_at_ = host.start;
}

std::string CudaClock::pci_bus_id() const {
  if (!usable()) throw ClockError("the CUDA clock is closed, or belongs to another process");
  char id[32] = {};
  cuda::CardNames{driver_->library}.get_pci_bus_id(id, sizeof id, device_);
  return id;
}

void CudaClock::wait_for_driver() noexcept {
  if (owner_process_ != platform::process_id()) return;  // It may have inherited a held lock.
  const std::lock_guard lock(closing_);
  if (!usable()) return;
  try {
    cuda::Failure ignored;
    const InContext in_context(*driver_, context_, ignored);
    const InRelaxedCaptureMode relaxed(*driver_, ignored);
    finished(tie_event_);
  } catch (const ClockError&) {
    // A failure that lasts is reported by the next reading.
  }
}

void CudaClock::check() const {
  if (late_failure_.result != cuda::kSuccess) throw driver_->library.explain(late_failure_);
}

void CudaClock::close() noexcept {
  if (!usable()) return;
  const std::lock_guard lock(closing_);
  // Not InContext, which throws: after a fault, as much as possible is still given back.
  const bool pushed = driver_->push_context.noting(late_failure_, context_);
  for (cuda::Event event : events_) {
    if (event != nullptr) driver_->destroy_event.noting(late_failure_, event);
  }
  if (tie_event_ != nullptr) driver_->destroy_event.noting(late_failure_, tie_event_);
  if (idle_stream_ != nullptr) driver_->destroy_stream.noting(late_failure_, idle_stream_);
  if (pushed) driver_->pop_context.noting(late_failure_, &context_);
  driver_->release_context.noting(late_failure_, device_);
  context_ = nullptr;
}

// A forked child, such as a DataLoader worker, inherits this object but must not call the driver.
bool CudaClock::usable() const {
  return context_ != nullptr && owner_process_ == platform::process_id();
}

bool CudaClock::capturing(cuda::Stream stream) const {
  int status = cuda::kCaptureStatusNone;
  // Stream 0 answers with an error while a stream that it synchronises with is capturing.
  return !driver_->capture_status.succeeds(cuda::kCaptureImplicit, stream, &status) ||
         status != cuda::kCaptureStatusNone;
}

bool CudaClock::finished(cuda::Event event) const {
  return driver_->query_event.succeeds(cuda::kNotReady, event);
}

Nanos CudaClock::elapsed(cuda::Event from, cuda::Event to) const {
  float milliseconds = 0;
  driver_->elapsed(&milliseconds, from, to);
  return std::llround(static_cast<double>(milliseconds) * 1e6);
}

}  // namespace cudatime
