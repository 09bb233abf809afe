#pragma once

#include <algorithm>
#include <limits>

#include "times.h"

namespace cudatime {

// Places the device's time on the host's axis, by keeping the offset between the two clocks within
// all that the host has seen of its events.
//
// An event on an idle stream, a "tie", completes within microseconds, and so follows the clocks'
// drift. One that is later than drift could explain was held up behind other work. It is ignored,
// which is why nobody needs to wait for it.
class TimeAxis {
 public:
  void tie(Nanos device, Nanos host) {
    const Nanos most_drift = (host - tied_at_) / kNanosPerNanoOfDrift;
    if (host - device >= offset_ - most_drift) offset_ = host - device;
    tied_at_ = host;
  }

  // At `host`, the device had not yet got to `device`.
  void was_before(Nanos device, Nanos host) { offset_ = std::max(offset_, host - device); }

  // At `host`, it had.
  void was_past(Nanos device, Nanos host) { offset_ = std::min(offset_, host - device); }

  Nanos on_host(Nanos device) const { return device + offset_; }

 private:
  // The clocks may part by 100 us a second. On an H200 it was 13.
  static constexpr Nanos kNanosPerNanoOfDrift = 10'000;

  Nanos offset_ = std::numeric_limits<Nanos>::min() / 2;
  Nanos tied_at_ = 0;
};

}  // namespace cudatime
