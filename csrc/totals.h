#pragma once

#include <algorithm>

#include "times.h"

namespace cudatime {

// Running statistics of iterations. A phase that an iteration lacks counts as 0 in it.
struct Totals {
  std::int64_t count = 0;
  std::array<Nanos, kColumns> sum{};
  std::array<Nanos, kColumns> min{};
  std::array<Nanos, kColumns> max{};
  std::bitset<kColumns> seen;

  void add(const Times& times) {
    for (Column column = 0; column < kColumns; ++column) {
      const Nanos spent = times.spent[column];
      sum[column] += spent;
      min[column] = count == 0 ? spent : std::min(min[column], spent);
      max[column] = std::max(max[column], spent);
    }
    seen |= times.seen;
    ++count;
  }
};

}  // namespace cudatime
