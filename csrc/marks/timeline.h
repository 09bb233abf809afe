#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "times.h"

namespace cudatime {

// What happens at a mark.
struct Cut {
  enum Kind { kPhaseEnds, kRegionStarts, kRegionEnds };

  Kind kind;
  Column column;
};

// An iteration in the making, on one clock.
class Timeline {
 public:
  // A phase's time also counts for its parent, and so on up to the whole iteration.
  explicit Timeline(std::vector<Column> parents) : parents_(std::move(parents)) {}

  // Marks on different streams can finish out of order, so no length is taken to be negative.
  void apply(Cut cut, Nanos at) {
    ended_.reset();
    if (cut.kind == Cut::kPhaseEnds) {
      at = std::max(at, phase_since_);
      if (cut.column != kNoPhase) add_to_phase(cut.column, end_pass(phase_since_, at));
      phase_since_ = at;
    } else if (cut.kind == Cut::kRegionStarts) {
      region_since_[cut.column] = at;
    } else if (const auto started = region_since_.extract(cut.column)) {
      times_.add(cut.column, end_pass(started.mapped(), at));
    }
  }

  const Times& times() const { return times_; }

  // The pass through a phase or a region that the last cut has ended, from the iteration's start.
  const std::optional<Interval>& ended() const { return ended_; }

  Nanos start() const { return start_; }
  Nanos reached() const { return phase_since_; }

  void start_iteration() {
    start_ = phase_since_;
    times_.clear();
    region_since_.clear();
  }

 private:
  Nanos end_pass(Nanos since, Nanos at) {
    ended_ = {since - start_, std::max(at, since) - start_};
    return ended_->length();
  }

  void add_to_phase(Column phase, Nanos length) {
    for (; phase != kWholeIteration; phase = parents_[phase]) times_.add(phase, length);
    times_.add(kWholeIteration, length);
  }

  std::vector<Column> parents_;
  Times times_;
  Nanos phase_since_ = std::numeric_limits<Nanos>::min() / 2;
  Nanos start_ = 0;
  std::optional<Interval> ended_;
  std::map<Column, Nanos> region_since_;
};

}  // namespace cudatime
