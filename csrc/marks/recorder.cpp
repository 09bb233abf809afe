#include "marks/recorder.h"

#include <utility>

namespace cudatime {
namespace {

// An iteration starts only with room for this many marks. Otherwise, in a ring that is nearly full,
// each would use up the few free slots and then be dropped after all.
constexpr std::size_t kRoomToBegin = 16;

// Regions leave this part of the ring to the phases.
constexpr std::size_t kReservedOneIn = 2;

void require(bool holds, const char* what, std::size_t value, const char* rule) {
  if (!holds) throw std::invalid_argument(what + (' ' + std::to_string(value)) + ' ' + rule);
}

}  // namespace

Recorder::Recorder(std::shared_ptr<Clock> clock, std::size_t capacity,
                   const std::vector<Column>& parents, HostTime now, const HistoryRules& rules)
    : clock_(std::move(clock)),
      now_(std::move(now)),
      created_at_(now_()),
      first_region_(parents.size()),
      ring_(capacity),
      statistics_(rules),
      open_(parents),
      read_on_device_(parents),
      read_on_host_(parents) {
  require(capacity > kRoomToBegin, "capacity", capacity, "has no room for an iteration");
  for (Column phase = 1; phase < parents.size(); ++phase) {
    require(parents[phase] < phase, "phase", phase, "does not come after its parent");
  }
  try {
    clock_->open(ring_.slots());
  } catch (const ClockError& error) {
    fail(error);
  }
}

void Recorder::begin(Column phase) { cross_boundary(checked_phase(phase)); }

void Recorder::mark(Column phase) {
  if (checked_phase(phase) == phase_ || phase_ == kNoPhase) return;
  const Mark mark{now_(), {Cut::kPhaseEnds, std::exchange(phase_, phase)}};
  open_.apply(mark.cut, mark.host);
  has_all_marks_ = has_all_marks_ && record(mark);
}

void Recorder::relabel(Column phase) {
  if (phase_ != kNoPhase) phase_ = checked_phase(phase);
}

void Recorder::fold(Column phase, Column into) {
  if (phase_ != kNoPhase) destination_.fold = {checked_phase(phase), checked_phase(into)};
}

void Recorder::count(const SeriesKey& series) {
  if (phase_ == kNoPhase) return;
  destination_.series = &statistics_.series(series);
  if (!startup_) {
    startup_ = began_at_ - created_at_;
    destination_.is_first = true;
  }
}

void Recorder::set_sampling(bool is_on) {
  is_sampling_ = is_on;
  is_sampled_ = is_sampled_ || is_on;
}

void Recorder::end_row(std::int64_t step) {
  if (phase_ != kNoPhase) destination_.row_step = step;
}

void Recorder::end() {
  if (phase_ != kNoPhase) cross_boundary(kNoPhase);
}

void Recorder::enter_region(Column region) {
  OpenRegion& open = open_region(region);
  if (open.depth++ > 0) return;
  open.order = ++region_entries_;
  open.has_mark = mark_region({Cut::kRegionStarts, region}, true);
}

void Recorder::leave_region(Column region) {
  OpenRegion& open = open_region(region);
  if (open.depth > 0 && --open.depth == 0) mark_region({Cut::kRegionEnds, region}, open.has_mark);
}

void Recorder::enter_call(Callee callee) { call_stack_.enter(callee, now_()); }

void Recorder::leave_call(Callee callee) {
  const std::optional<Nanos> length = call_stack_.leave(callee, now_());
  if (length) calls_.push_back({callee, phase_, *length});
  if (phase_ == kNoPhase) add_calls(nullptr);
}

Vector<Row> Recorder::poll() {
  read_finished_marks();
  try {
    clock_->check();
  } catch (const ClockError& error) {
    fail(error);
  }
  if (unreported_failure_) throw *std::exchange(unreported_failure_, std::nullopt);
  return statistics_.take_rows();
}

Times Recorder::latest(const SeriesKey& series) {
  return is_open_ ? statistics_.series(series).latest : Times{};
}

Times Recorder::host_so_far() const {
  Timeline timeline = open_;
  timeline.apply({Cut::kPhaseEnds, phase_}, now_());
  return timeline.times();
}

std::optional<Column> Recorder::phase() const {
  return phase_ == kNoPhase ? std::nullopt : std::optional(phase_);
}

std::tuple<std::optional<Column>, std::optional<Callee>, std::optional<Column>>
Recorder::whereabouts() const {
  std::optional<Column> innermost;
  for (const auto& [region, open] : regions_) {
    if (open.depth > 0 && (!innermost || open.order > regions_.at(*innermost).order))
      innermost = region;
  }
  return {phase(), call_stack_.innermost(), innermost};
}

void Recorder::close() noexcept {
  if (std::exchange(is_open_, false)) clock_->close();
  for (; ring_.size() > 0; ring_.pop()) {
    const Mark& mark = ring_.front();
    read_on_host_.apply(mark.cut, mark.host);
    if (!mark.ends) continue;
    if (mark.ends->series != nullptr) mark.ends->series->add_dropped(read_on_host_.times());
    read_on_host_.start_iteration();
  }
  awaited_.clear();
}

Column Recorder::checked_phase(Column phase) const {
  require(phase != kWholeIteration && phase < first_region_, "column", phase, "is not a phase");
  return phase;
}

Recorder::OpenRegion& Recorder::open_region(Column region) {
  require(region >= first_region_, "column", region, "is not a region");
  return regions_[region];
}

bool Recorder::mark_region(Cut cut, bool on_device) {
  if (phase_ == kNoPhase) return false;
  const Mark mark{now_(), cut};
  open_.apply(cut, mark.host);
  if (!on_device || !has_all_marks_) return false;
  const bool recorded = has_room(ring_.slots() / kReservedOneIn) && record(mark);
  if (!recorded) ++missed_regions_;
  return recorded;
}

void Recorder::cross_boundary(Column phase) {
  began_at_ = now_();
  boundary_ = began_at_ - created_at_;
  const Cut cut{Cut::kPhaseEnds, phase_};
  const Destination destination = std::exchange(destination_, {});
  open_.apply(cut, began_at_);
  phase_ = phase;

  const bool ends_whole = has_all_marks_;
  const bool can_begin = phase != kNoPhase && has_room(kRoomToBegin);
  const bool recorded = (ends_whole || can_begin) &&
                        record({began_at_, cut, ends_whole ? destination : Destination{}});
  has_all_marks_ = can_begin && recorded;

  if (destination.series != nullptr && ends_whole && recorded) {
    Iteration& iteration = awaited_.emplace_back();
    iteration.step = step();
    iteration.is_sampled = is_sampled_ || is_traced_;
    iteration.is_traced = is_traced_;
    for (const Call& call : calls_) iteration.add(call);
  } else if (destination.series != nullptr) {
    destination.series->add_dropped(open_.times());
  }
  add_calls(destination.series);
  is_sampled_ = is_sampling_;
  is_traced_ = is_tracing_;
  open_.start_iteration();
}

void Recorder::add_calls(Series* series) {
  auto& outside = statistics_.outside_calls();
  for (const auto& [callee, phase, length] : calls_) {
    (series != nullptr ? series->calls[{callee, phase}] : outside[{callee, !startup_}]).add(length);
  }
  calls_.clear();
}

bool Recorder::has_room(std::size_t marks) {
  if (ring_.room() < marks) read_finished_marks();
  return is_open_ && ring_.room() >= marks;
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
  if (ring_.size() == 0) return;
  const Nanos start = now_();
  try {
    for (; ring_.size() > 0; ring_.pop()) {
      const Mark& mark = ring_.front();
      const std::optional<Reading> reading = clock_->read(ring_.front_slot(), mark.host);
      if (!reading) break;
      take_in(mark, *reading);
    }
    clock_->date_readings({start, now_()});
  } catch (const ClockError& error) {
    fail(error);
  }
}

void Recorder::take_in(const Mark& mark, Reading reading) {
  read_on_device_.apply(mark.cut, reading.device);
  read_on_host_.apply(mark.cut, mark.host);
  // A phase's mark on an idle side stream is reached early. The work before it is still to be done.
  if (mark.cut.kind == Cut::kPhaseEnds) reading.lead += read_on_device_.reached() - reading.device;
  if (read_on_host_.ended()) add_pass(mark.cut, reading.lead);
  if (!mark.ends) return;

  if (mark.ends->series != nullptr) add_measured(*mark.ends, mark.host + reading.lead);
  read_on_device_.start_iteration();
  read_on_host_.start_iteration();
  read_.phases.clear();
  read_.length = 0;
  read_spans_.clear();
  lead_at_its_start_ = lead_at_phase_start_ = reading.lead;
}

void Recorder::add_pass(Cut cut, Nanos lead) {
  const bool is_phase = cut.kind == Cut::kPhaseEnds;
  const Span span{cut.column, *read_on_host_.ended(), *read_on_device_.ended()};
  if (read_spans_.size() < IterationLog::kSpansWithRegions * (is_phase ? 2 : 1))
    read_spans_.push_back(span);
  if (!is_phase) return;

  const Nanos device = span.device.length(), host = span.host.length();
  const Nanos exposed =
      std::clamp<Nanos>(host - std::exchange(lead_at_phase_start_, lead), 0, device);
  read_.add(PhaseTimes{cut.column, device, host, exposed, lead});
}

void Recorder::add_measured(const Destination& destination, Nanos ended_at) {
  Iteration iteration = std::move(awaited_.front());
  awaited_.pop_front();
  iteration.start = read_on_host_.start() - created_at_;
  iteration.length = read_.length;
  iteration.phases = read_.phases;
  statistics_.log(destination.series->key.first)
      .add({0, iteration.step, iteration.start, lead_at_its_start_, read_spans_, iteration.calls},
           read_on_device_.times());
  if (iteration.find(destination.series->loader_start) == nullptr) {
    statistics_.progress().add(destination.series->key, destination.series->history.count(),
                               {iteration.start + lead_at_its_start_, ended_at - created_at_});
  }
  if (const auto& fold = destination.fold) iteration = iteration.folded(fold->first, fold->second);
  destination.series->add_measured(std::move(iteration), read_on_device_.times(),
                                   read_on_host_.times());
  if (destination.row_step) statistics_.cut_row(*destination.series, *destination.row_step);
  // Work that was still queued when the first iteration began belongs to the startup.
  if (destination.is_first) *startup_ += lead_at_its_start_;
}

void Recorder::fail(const ClockError& error) {
  if (!std::exchange(has_failed_, true)) unreported_failure_ = error;
  close();
}

}  // namespace cudatime
