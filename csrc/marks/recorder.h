#pragma once

#include <functional>
#include <memory>

#include "clocks/clock.h"
#include "marks/ring.h"
#include "marks/timeline.h"
#include "statistics/series.h"

namespace cudatime {

// Records marks, and cuts them into iterations once the device has passed them. It never waits.
//
// An iteration that lacks a phase's mark, because the ring was full, a graph was being captured or
// the clock has failed, is dropped whole: only its host times are kept.
//
// Any thread may call it, one at a time; the bindings rely on the GIL for that.
class Recorder {
 public:
  using HostTime = std::function<Nanos()>;

  // Opens the clock. A failure there is reported by `poll`, like any later one.
  // `parents` has, for the whole iteration and each phase, the earlier column that it is part of.
  Recorder(std::shared_ptr<Clock> clock, std::size_t capacity, const std::vector<Column>& parents,
           HostTime now, const HistoryRules& rules);

  // Ends the open iteration, if any, and starts the next in `phase`, with one mark.
  void begin(Column phase);

  // Moves the open iteration on to `phase`.
  void mark(Column phase);

  // Says that the time since the last phase began belongs to `phase` after all.
  void relabel(Column phase);

  // In the history alone, counts all of the open iteration's `phase` as `into`.
  void fold(Column phase, Column into);

  // Counts the open iteration in `series`. One that is never counted leaves no trace.
  void count(const SeriesKey& series);

  // Gives the step under which iterations are known from the open one on.
  void set_step(std::int64_t step) { step_ = step; }
  std::int64_t step() const { return step_; }

  // Any iteration that is open while this is on counts as sampled, and is in no steady figure.
  void set_sampling(bool is_on);

  // The same for iterations that begin while this is on. Those never count as stalls either.
  void set_tracing(bool is_on) { is_tracing_ = is_on; }

  // Makes the open iteration the last of a row. If it is dropped, the next row takes the others.
  void end_row(std::int64_t step);

  void end();

  // A region takes any column after the phases'. It counts if it starts and ends in one iteration,
  // and once if it is entered again from inside. A mark that it cannot place drops no iteration.
  void enter_region(Column region);
  void leave_region(Column region);
  std::int64_t missed_regions() const { return missed_regions_; }

  // Times a call on the host's clock alone, and adds it to the phase that it ends in.
  void enter_call(Callee callee);
  void leave_call(Callee callee);

  // A query can block while another thread waits inside the driver, as in a hung collective. Call
  // this first from a second thread, without the lock that the other methods need.
  void wait_for_driver() noexcept { clock_->wait_for_driver(); }

  // Adds up the iterations whose marks the device has passed.
  void read_finished_marks();

  // Does that, and hands over the rows that are complete.
  // Throws ClockError, once, after the clock has failed.
  Vector<Row> poll();

  std::size_t pending() const { return ring_.size(); }

  // The device's times of the series' last measured iteration, unless the clock has failed since.
  Times latest(const SeriesKey& series);

  // The host's times of the open iteration up to now.
  Times host_so_far() const;

  // The phase that the host is in, if any.
  std::optional<Column> phase() const;

  // That phase, and the innermost call and region that the host is in.
  std::tuple<std::optional<Column>, std::optional<Callee>, std::optional<Column>> whereabouts()
      const;

  // The age at which an iteration last began or ended.
  Nanos last_boundary() const { return boundary_; }

  // From the recorder's creation to now, and to the start of the first iteration.
  Nanos age() const { return now_() - created_at_; }
  std::optional<Nanos> startup() const { return startup_; }

  Statistics& statistics() { return statistics_; }

  // Drops the iterations that are still pending, and frees the clock's resources.
  void close() noexcept;

 private:
  // What becomes of an iteration when its last mark has been read.
  struct Destination {
    Series* series = nullptr;
    std::optional<std::int64_t> row_step;
    bool is_first = false;
    std::optional<std::pair<Column, Column>> fold = std::nullopt;
  };

  struct Mark {
    Nanos host;
    Cut cut;
    std::optional<Destination> ends = std::nullopt;  // Set on a boundary between iterations.
  };

  struct OpenRegion {
    int depth = 0;
    bool has_mark = false;
    std::int64_t order = 0;  // Of its entry.
  };

  Column checked_phase(Column phase) const;
  OpenRegion& open_region(Column region);
  bool mark_region(Cut cut, bool on_device);
  void cross_boundary(Column phase);
  void add_calls(Series* series);
  void take_in(const Mark& mark, Reading reading);
  void add_pass(Cut cut, Nanos lead);
  bool has_room(std::size_t marks);
  bool record(const Mark& mark);
  void add_measured(const Destination& destination, Nanos ended_at);
  void fail(const ClockError& error);

  const std::shared_ptr<Clock> clock_;
  bool is_open_ = true;
  bool has_failed_ = false;
  std::optional<ClockError> unreported_failure_;
  const HostTime now_;
  const Nanos created_at_;
  const Column first_region_;
  Ring<Mark> ring_;
  Statistics statistics_;
  std::optional<Nanos> startup_;
  std::int64_t missed_regions_ = 0;

  // The iteration that the host is in.
  Timeline open_;
  Column phase_ = kNoPhase;
  Nanos began_at_ = created_at_;
  Destination destination_;
  bool has_all_marks_ = false;
  std::map<Column, OpenRegion> regions_;
  CallStack call_stack_;
  Vector<Call> calls_;
  std::int64_t step_ = 0;
  Nanos boundary_ = 0;
  std::int64_t region_entries_ = 0;
  bool is_sampling_ = false;
  bool is_sampled_ = false;
  bool is_tracing_ = false;
  bool is_traced_ = false;

  // The step and the calls of each counted iteration whose last mark is in the ring.
  Deque<Iteration> awaited_;

  // The iteration that the device was last seen in, on each clock.
  Timeline read_on_device_;
  Timeline read_on_host_;
  Nanos lead_at_its_start_ = 0;
  Iteration read_;
  Vector<Span> read_spans_;
  Nanos lead_at_phase_start_ = 0;
};

}  // namespace cudatime
