#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>

namespace cudatime {

// Whole nanoseconds, so that phases add up exactly however long the run.
using Nanos = std::int64_t;

// A column of `Times`. Python names the phases; the core only numbers them, from 1.
using Column = std::size_t;
inline constexpr Column kWholeIteration = 0;
inline constexpr Column kColumns = 12;

// One iteration on one clock.
struct Times {
  std::array<Nanos, kColumns> spent{};
  std::bitset<kColumns> seen;

  void add(Column phase, Nanos length) {
    for (Column column : {phase, kWholeIteration}) {
      spent[column] += length;
      seen[column] = true;
    }
  }
};

}  // namespace cudatime
