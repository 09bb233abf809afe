#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "iteration.h"
#include "statistics/statistic.h"

namespace cudatime {

struct LegSums {
  Statistic device;
  double squares = 0;  // Of the device's lengths.
  Nanos host = 0;
  Nanos exposed = 0;
  double lead = 0;
};

// Any number of iterations, added up.
struct Sums {
  std::int64_t count = 0;
  std::map<Column, LegSums> legs;
  std::map<std::pair<Payer, Column>, Nanos> calls;

  void add(const Iteration& iteration) {
    ++count;
    for (const Leg& leg : iteration.legs) {
      LegSums& sums = legs[leg.phase];
      sums.device.add(leg.device);
      sums.squares += static_cast<double>(leg.device) * static_cast<double>(leg.device);
      sums.host += leg.host;
      sums.exposed += leg.exposed;
      sums.lead += static_cast<double>(leg.lead);
    }
    for (const Call& call : iteration.calls) calls[{call.payer, call.phase}] += call.length;
  }
};

// The phase that held an iteration up, and the call in it that accounts for that, if one does.
using Culprit = std::pair<Column, std::optional<Payer>>;

struct Stall {
  Culprit culprit;
  Nanos excess;
};

// The stalls with one culprit.
struct Stalls {
  static constexpr std::size_t kMostKept = 100;

  Sums sums;
  Nanos excess = 0;
  // The excess, the step and the start of each. The longest comes first.
  std::vector<std::tuple<Nanos, std::int64_t, Nanos>> longest;

  void add(const Iteration& iteration, Nanos its_excess) {
    sums.add(iteration);
    excess += its_excess;
    longest.emplace_back(its_excess, iteration.step, iteration.start);
    std::stable_sort(longest.begin(), longest.end(), [](const auto& one, const auto& other) {
      return std::get<0>(one) > std::get<0>(other);
    });
    if (longest.size() > kMostKept) longest.pop_back();
  }
};

// Iterations, with the stalls kept apart so that they do not blur the usual one.
struct Digest {
  Sums usual;
  std::map<Culprit, Stalls> stalls;

  void add(const Iteration& iteration, const std::optional<Stall>& stall) {
    if (stall) {
      stalls[stall->culprit].add(iteration, stall->excess);
    } else {
      usual.add(iteration);
    }
  }
};

}  // namespace cudatime
