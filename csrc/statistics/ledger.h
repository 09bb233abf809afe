#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "statistics/history.h"
#include "statistics/progress.h"
#include "statistics/trail.h"

namespace cudatime {

// One series, since it was last taken. A column's statistic covers the iterations that had it.
struct Period {
  std::map<Column, Statistic> device;   // The measured iterations,
  std::map<Column, Statistic> host;     // and the same ones on the host's clock.
  std::map<Column, Statistic> dropped;  // The others, on the host's clock.
  std::map<std::pair<Payer, Column>, Statistic> calls;
};

// The iterations that one logged row stands for.
struct Row {
  SeriesKey series;
  std::int64_t step = 0;
  std::int64_t count = 0;
  Times sum;
};

struct Series {
  static constexpr std::size_t kSteadyBlocks = 32;

  Series(SeriesKey its_key, const HistoryRules& rules, Trail& its_trail)
      : key(std::move(its_key)),
        loader_start(rules.loader_start),
        trail(its_trail),
        history(rules) {}

  SeriesKey key;
  Column loader_start;
  Trail& trail;  // A stage's loaders share one.
  History history;
  Period period;
  Row next_row;
  Times latest;
  std::vector<Times> opening;
  Blocks after_opening{kSteadyBlocks};  // Without those that start the loader.

  void add_measured(const Times& device, const Times& host) {
    for (const auto& [column, spent] : device) {
      period.device[column].add_binned(spent);
      next_row.sum.add(column, spent);
    }
    for (const auto& [column, spent] : host) period.host[column].add(spent);
    ++next_row.count;
    latest = device;
    if (opening.size() < std::size_t{kOpeningIterations}) {
      opening.push_back(device);
    } else if (!device.of(loader_start)) {
      after_opening.add(device);
    }
  }

  // The steady iterations in order. Only a block's count and sum mean anything.
  std::vector<Block> steady_blocks(std::size_t warm_up) const {
    Blocks in_opening(kSteadyBlocks);
    for (std::size_t index = warm_up; index < opening.size(); ++index) {
      if (!opening[index].of(loader_start)) in_opening.add(opening[index]);
    }
    std::vector<Block> blocks = in_opening.since(0);
    for (const Block& block : after_opening.since(0)) blocks.push_back(block);
    return blocks;
  }

  void add_dropped(const Times& host) {
    for (const auto& [column, spent] : host) period.dropped[column].add_binned(spent);
  }
};

// The host's calls that were in no iteration.
struct OutsideCalls {
  std::map<Payer, Statistic> before_first;
  std::map<Payer, Statistic> later;
};

// The statistics of finished iterations. Its size does not grow with their number.
class Ledger {
 public:
  explicit Ledger(const HistoryRules& rules) : rules_(rules) {}

  // The reference stays valid as long as the ledger.
  Series& series(const SeriesKey& key) {
    return series_.try_emplace(key, key, rules_, trails_[key.first]).first->second;
  }

  const Trail& trail(const std::string& stage) { return trails_[stage]; }

  // Makes no row if no iteration was measured since the last one.
  void cut_row(Series& series, std::int64_t step) {
    if (series.next_row.count == 0) return;
    Row& row = rows_.emplace_back(std::exchange(series.next_row, {}));
    row.series = series.key;
    row.step = step;
  }

  std::vector<Row> take_rows() { return std::exchange(rows_, {}); }

  std::map<SeriesKey, Period> take_periods() {
    std::map<SeriesKey, Period> periods;
    for (auto& [key, series] : series_) periods[key] = std::exchange(series.period, {});
    return periods;
  }

  OutsideCalls& outside() { return outside_; }

  // Of all iterations but those that start a loader.
  Progress& progress() { return progress_; }

 private:
  const HistoryRules rules_;
  std::map<std::string, Trail> trails_;
  std::map<SeriesKey, Series> series_;
  std::vector<Row> rows_;
  OutsideCalls outside_;
  Progress progress_;
};

}  // namespace cudatime
