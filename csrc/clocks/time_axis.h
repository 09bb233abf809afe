#pragma once

#include <algorithm>
#include <limits>

#include "times.h"

namespace cudatime {

// Places the device's time on the host's axis.
//
// No event completes before the host records it, so each gives a lower bound on the offset between
// the clocks, and the highest bound is the estimate. An event on an idle stream, a "tie", gives a
// bound that is tight to a few microseconds. One that was held up gives a low bound and is thus
// ignored, which is why nobody needs to wait for it.
class TimeAxis {
 public:
  void tie(Nanos device, Nanos host) {
    offset_ = std::max(offset_ - (device - tied_at_) / kNanosPerNanoOfDrift, host - device);
    tied_at_ = device;
  }

  Nanos lead(Nanos device, Nanos host) {
    offset_ = std::max(offset_, host - device);
    return device + offset_ - host;
  }

 private:
  // Old bounds fade by 100 us a second. An H200 drifted by 13.
  static constexpr Nanos kNanosPerNanoOfDrift = 10'000;

  Nanos offset_ = std::numeric_limits<Nanos>::min() / 2;
  Nanos tied_at_ = 0;
};

}  // namespace cudatime
