#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "totals.h"

namespace cudatime {

// A stage and, where it has several, the index of a loader.
using SeriesKey = std::pair<std::string, std::optional<int>>;

// One series over one epoch. The host clock sees every iteration, so the difference between the
// two counts is the number dropped.
struct Epoch {
  Totals device;
  Totals host;
};

// The iterations that one logged row stands for.
struct Row {
  SeriesKey series;
  std::int64_t step;
  Totals device;
};

struct Series {
  SeriesKey key;
  Epoch epoch;
  Totals since_last_row;
  std::optional<Times> latest;
};

// The statistics of finished iterations. Its size does not grow with their number.
class Ledger {
 public:
  // The reference stays valid as long as the ledger.
  Series& series(const SeriesKey& key) {
    const auto [entry, added] = series_.try_emplace(key);
    if (added) entry->second.key = key;
    return entry->second;
  }

  void add_measured(Series& series, const Times& device) {
    series.epoch.device.add(device);
    series.since_last_row.add(device);
    series.latest = device;
  }

  // Makes no row if no iteration was measured since the last one.
  void cut_row(Series& series, std::int64_t step) {
    if (series.since_last_row.count == 0) return;
    rows_.push_back({series.key, step, std::exchange(series.since_last_row, {})});
  }

  std::vector<Row> take_rows() { return std::exchange(rows_, {}); }

  // The stage's loaders that ran since the last call.
  std::map<std::optional<int>, Epoch> take_epoch(const std::string& stage) {
    std::map<std::optional<int>, Epoch> epochs;
    for (auto& [key, series] : series_) {
      if (key.first == stage && series.epoch.host.count > 0) {
        epochs[key.second] = std::exchange(series.epoch, {});
      }
    }
    return epochs;
  }

 private:
  std::map<SeriesKey, Series> series_;
  std::vector<Row> rows_;
};

}  // namespace cudatime
