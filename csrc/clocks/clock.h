#pragma once

#include <optional>
#include <stdexcept>

#include "times.h"

namespace cudatime {

// The clock can no longer be used. The message names the cause.
class ClockError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Reading {
  Nanos device;  // When the device reached the mark, from an origin of the clock's choosing.
  Nanos lead;    // How long after the host's recording of the mark that was.
};

// Says when the device reached each mark. No method waits for the device, and those that are not
// noexcept may throw ClockError.
//
// Each recorded slot is read once, in the order of recording. The slot read last is the reference
// for the next reading, so it must not be recorded again until then.
class Clock {
 public:
  Clock() = default;
  Clock(const Clock&) = delete;
  Clock& operator=(const Clock&) = delete;
  virtual ~Clock() = default;

  virtual void open(std::size_t slots) = 0;

  // False if no mark can be placed at this moment.
  virtual bool record(std::size_t slot, Nanos host) = 0;

  // Empty until the device has reached the mark. `host` is what `record` was given.
  virtual std::optional<Reading> read(std::size_t slot, Nanos host) = 0;

  // Says between which host times the latest calls of `read` were made.
  virtual void date_readings(Interval) noexcept {}

  // Throws if something has failed that could not throw at the time, such as `close`.
  virtual void check() const {}

  // Returns once the driver answers. Alone of all, it may run beside another method.
  virtual void wait_for_driver() noexcept {}

  // Safe to repeat, after any failure, and in a forked child.
  virtual void close() noexcept = 0;
};

}  // namespace cudatime
