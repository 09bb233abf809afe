#pragma once

#include <algorithm>
#include <vector>

#include "call_stack.h"

namespace cudatime {

// An iteration's time in one phase, without the phases under it.
struct Leg {
  Column phase = kNoPhase;
  Nanos device = 0;
  Nanos host = 0;
  Nanos exposed = 0;  // How long the host stayed after its lead had run out.
  Nanos lead = 0;     // When the host last left the phase.
};

struct Call {
  Payer payer;
  Column phase;
  Nanos length;
};

// One iteration on both clocks.
struct Iteration {
  std::int64_t step = 0;
  Nanos start = 0;   // On the host, from the recorder's creation.
  Nanos length = 0;  // On the device's clock.
  std::vector<Leg> legs;
  std::vector<Call> calls;

  const Leg* find(Column phase) const {
    const auto leg = std::find_if(legs.begin(), legs.end(),
                                  [&](const Leg& known) { return known.phase == phase; });
    return leg == legs.end() ? nullptr : &*leg;
  }

  void add(const Leg& part) {
    length += part.device;
    for (Leg& leg : legs) {
      if (leg.phase != part.phase) continue;
      leg = {leg.phase, leg.device + part.device, leg.host + part.host, leg.exposed + part.exposed,
             part.lead};
      return;
    }
    legs.push_back(part);
  }

  void add(const Call& part) {
    for (Call& call : calls) {
      if (call.payer != part.payer || call.phase != part.phase) continue;
      call.length += part.length;
      return;
    }
    calls.push_back(part);
  }

  // The same iteration, with all of one phase counted as another.
  Iteration folded(Column phase, Column into) const {
    Iteration result{step, start, 0, {}, {}};
    for (Leg leg : legs) {
      if (leg.phase == phase) leg.phase = into;
      result.add(leg);
    }
    for (Call call : calls) {
      if (call.phase == phase) call.phase = into;
      result.add(call);
    }
    return result;
  }
};

}  // namespace cudatime
