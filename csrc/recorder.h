#pragma once

#include <functional>
#include <memory>

#include "clock.h"
#include "ledger.h"
#include "ring.h"

namespace cudatime {

// Records marks, and cuts them into iterations once the device has passed them. It never waits.
//
// An iteration that lacks a mark, because the ring was full, a graph was being captured or the
// clock has failed, is dropped whole: it reaches the host's totals only.
//
// Any thread may call it, one at a time; the bindings rely on the GIL for that.
class Recorder {
 public:
  using HostTime = std::function<Nanos()>;

  // Opens the clock. A failure there is reported by `poll`, like any later one.
  Recorder(std::shared_ptr<Clock> clock, std::size_t capacity, HostTime now);

  // Ends the open iteration, if any, and starts the next in `phase`, with one mark.
  void begin(Column phase);

  // Moves the open iteration on to `phase`.
  void mark(Column phase);

  // Counts the open iteration in `series`. One that is never counted leaves no trace.
  void count(const SeriesKey& series);

  // Makes the open iteration the last of a row. If it is dropped, the next row takes the others.
  void end_row(std::int64_t step);

  void end();

  // Reads the marks that the device has passed, and hands over the rows that they complete.
  // Throws ClockError, once, after the clock has failed.
  std::vector<Row> poll();

  std::size_t pending() const { return ring_.size(); }

  // The device's times of the series' last measured iteration, unless the clock has failed since.
  std::optional<Times> latest(const SeriesKey& series);

  // The host's times of the open iteration up to now.
  Times host_so_far() const;

  // For each phase, the lead at the last mark that began it and has been read.
  const Times& leads() const { return leads_; }

  Ledger& ledger() { return ledger_; }

  // Gives up the pending marks and frees the clock's resources.
  void close() noexcept;

 private:
  static constexpr Column kNoPhase = kColumns;

  // What becomes of an iteration when its last mark has been read.
  struct Destination {
    Series* series = nullptr;
    std::optional<std::int64_t> row_step;
  };

  struct Mark {
    Nanos host;
    Column phase;                     // The phase that starts here.
    std::optional<Destination> ends;  // Set on a boundary between iterations.
  };

  // An iteration in the making, on either clock.
  struct Progress {
    Times times;
    Column phase = kNoPhase;
    Nanos since = 0;

    void enter(Column next, Nanos at);
  };

  void cross_boundary(Column phase);
  bool has_room(std::size_t marks);
  bool record(const Mark& mark);
  void read_finished_marks();
  void fail(const ClockError& error);

  std::shared_ptr<Clock> clock_;  // Null once closed.
  std::optional<ClockError> unreported_failure_;
  HostTime now_;
  Ring<Mark> ring_;
  Ledger ledger_;

  // The iteration that the host is in.
  Progress host_;
  Destination destination_;
  bool has_all_marks_ = false;

  // The iteration that the device was last seen in.
  Progress device_;
  Times leads_;
};

}  // namespace cudatime
