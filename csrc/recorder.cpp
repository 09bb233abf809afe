#include "recorder.h"

#include <algorithm>
#include <utility>

namespace cudatime {
namespace {

// An iteration starts only with room for this many marks. Otherwise, in a ring that is nearly full,
// each would use up the few free slots and then be dropped after all.
constexpr std::size_t kRoomToBegin = 16;

Column checked(Column phase) {
  if (phase == kWholeIteration || phase >= kColumns) {
    throw std::invalid_argument("phase " + std::to_string(phase) + " is not between 1 and " +
                                std::to_string(kColumns - 1));
  }
  return phase;
}

}  // namespace

void Recorder::Progress::enter(Column next, Nanos at) {
  if (phase != kNoPhase) {
    // Marks on different streams can finish out of order.
    at = std::max(at, since);
    times.add(phase, at - since);
  }
  phase = next;
  since = at;
}

Recorder::Recorder(std::shared_ptr<Clock> clock, std::size_t capacity, HostTime now)
    : clock_(std::move(clock)), now_(std::move(now)), ring_(capacity) {
  if (capacity <= kRoomToBegin) {
    throw std::invalid_argument("capacity " + std::to_string(capacity) + " is not above " +
                                std::to_string(kRoomToBegin));
  }
  try {
    clock_->open(ring_.slots());
  } catch (const ClockError& error) {
    fail(error);
  }
}

void Recorder::begin(Column phase) { cross_boundary(checked(phase)); }

void Recorder::mark(Column phase) {
  if (checked(phase) == host_.phase || host_.phase == kNoPhase) return;
  const Nanos host = now_();
  host_.enter(phase, host);
  has_all_marks_ = has_all_marks_ && record({host, phase, std::nullopt});
}

void Recorder::count(const SeriesKey& series) {
  if (host_.phase != kNoPhase) destination_.series = &ledger_.series(series);
}

void Recorder::end_row(std::int64_t step) {
  if (host_.phase != kNoPhase) destination_.row_step = step;
}

void Recorder::end() {
  if (host_.phase != kNoPhase) cross_boundary(kNoPhase);
}

std::vector<Row> Recorder::poll() {
  read_finished_marks();
  if (unreported_failure_) throw *std::exchange(unreported_failure_, std::nullopt);
  return ledger_.take_rows();
}

std::optional<Times> Recorder::latest(const SeriesKey& series) {
  return clock_ ? ledger_.series(series).latest : std::nullopt;
}

Times Recorder::host_so_far() const {
  Progress progress = host_;
  progress.enter(kNoPhase, now_());
  return progress.times;
}

void Recorder::close() noexcept {
  if (clock_) std::exchange(clock_, nullptr)->close();
  ring_.clear();
}

void Recorder::cross_boundary(Column phase) {
  const Nanos host = now_();
  host_.enter(phase, host);
  const Times ended = std::exchange(host_.times, {});
  const Destination destination = std::exchange(destination_, {});
  if (destination.series != nullptr) destination.series->epoch.host.add(ended);

  const bool ends_whole = has_all_marks_;
  const bool can_begin = phase != kNoPhase && has_room(kRoomToBegin);
  const bool recorded =
      (ends_whole || can_begin) && record({host, phase, ends_whole ? destination : Destination{}});
  has_all_marks_ = can_begin && recorded;
}

bool Recorder::has_room(std::size_t marks) {
  if (ring_.room() < marks) read_finished_marks();
  return clock_ && ring_.room() >= marks;
}

bool Recorder::record(const Mark& mark) {
  try {
    if (!has_room(1) || !clock_->record(ring_.next_slot(), mark.host)) return false;
  } catch (const ClockError& error) {
    fail(error);
    return false;
  }
  ring_.push(mark);
  return true;
}

void Recorder::read_finished_marks() {
  try {
    for (; ring_.size() > 0; ring_.pop()) {
      const Mark& mark = ring_.front();
      const std::optional<Reading> reading = clock_->read(ring_.front_slot(), mark.host);
      if (!reading) return;

      device_.enter(mark.phase, reading->device);
      if (mark.phase != kNoPhase) {
        leads_.spent[mark.phase] = reading->lead;
        leads_.seen[mark.phase] = true;
      }
      if (!mark.ends) continue;

      const Times ended = std::exchange(device_.times, {});
      if (Series* series = mark.ends->series) {
        ledger_.add_measured(*series, ended);
        if (mark.ends->row_step) ledger_.cut_row(*series, *mark.ends->row_step);
      }
    }
  } catch (const ClockError& error) {
    fail(error);
  }
}

void Recorder::fail(const ClockError& error) {
  unreported_failure_ = error;
  close();
}

}  // namespace cudatime
