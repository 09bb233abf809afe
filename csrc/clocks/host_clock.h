#pragma once

#include "clocks/clock.h"

namespace cudatime {

// The clock of a device that works in step with the host: a mark is reached as it is recorded.
class HostClock final : public Clock {
 public:
  void open(std::size_t) override {}
  bool record(std::size_t, Nanos) override { return true; }
  std::optional<Reading> read(std::size_t, Nanos host) override { return Reading{host, 0}; }
  void close() noexcept override {}
};

}  // namespace cudatime
