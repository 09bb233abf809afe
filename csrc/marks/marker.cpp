#include "marks/marker.h"

#include <algorithm>

namespace cudatime {
namespace {

Column column(const std::vector<std::string>& names, const std::string& name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("there is no phase " + name);
  return static_cast<Column>(found - names.begin());
}

}  // namespace

Marker::Marker(Recorder& recorder, const std::vector<std::string>& names)
    : recorder_(recorder),
      data_(column(names, "data_time")),
      loader_start_(column(names, "loader_start_time")),
      transfer_(column(names, "transfer_time")),
      augment_(column(names, "augment_time")),
      compute_(column(names, "compute_time")),
      buffer_sync_(column(names, "buffer_sync_time")),
      step_sync_(column(names, "step_sync_time")),
      before_step_(column(names, "before_step_time")),
      after_step_(column(names, "after_step_time")),
      step_(recorder, {column(names, "forward_time"), column(names, "backward_time"),
                       column(names, "optimizer_time")}),
      fetch_phase_(data_) {}

void Marker::enter_loop(const std::string& stage, bool augments) {
  recorder_.end();
  stage_ = stage;
  trains_ = stage == "train";
  augments_ = augments;
  at_ = kNoIteration;
}

void Marker::leave_loop() {
  if (at_ == kNoLoop) return;
  // on_train_batch_start has returned -1.
  if (at_ == kBeforeStep && trains_) recorder_.count({stage_, std::nullopt});
  recorder_.end();
  abandon_loop();
}

void Marker::abandon_loop() {
  step_.stop();
  at_ = kNoLoop;
}

void Marker::end_iteration() {
  if (at_ == kNoLoop) return;
  recorder_.end();
  at_ = kNoIteration;
}

void Marker::start_loader_in_fetch() {
  start_loader();
  if (at_ != kNoLoop) recorder_.relabel(loader_start_);
}

void Marker::start_fetch() {
  if (at_ == kInStep) {
    recorder_.mark(fetch_phase_);
  } else {
    await_batch(fetch_phase_);
  }
}

void Marker::stop_fetch(bool got_batch) {
  if (at_ != kInStep) return;
  resume_step();
  fetched_in_step_ = fetched_in_step_.value_or(0) + got_batch;
  fetch_phase_ = data_;
}

void Marker::start_transfer() { move(kAwaitingBatch, transfer_, kInTransfer); }

void Marker::start_augment() {
  if (augments_) move(kInTransfer, augment_, kInTransfer);
}

void Marker::stop_transfer() { move(kInTransfer, before_step_, kBeforeStep); }

// With `dataloader_iter`, this is the first that is seen of an iteration.
void Marker::start_batch_hook() {
  if (at_ == kBeforeStep || at_ == kNoLoop) return;
  await_batch(before_step_);
  at_ = kBeforeStep;
}

void Marker::start_step() {
  if (at_ == kBeforeStep && trains_) step_.start();
  move(kBeforeStep, trains_ ? step_.phase() : compute_, kInStep);
}

void Marker::start_buffer_broadcast() { move(kInStep, buffer_sync_, kInStep); }

void Marker::resume_step() { move(kInStep, trains_ ? step_.phase() : compute_, kInStep); }

void Marker::stop_step() {
  if (at_ == kInStep) step_.stop();
  move(kInStep, after_step_, kAfterStep);
}

bool Marker::finish_batch(std::optional<int> loader) {
  if (at_ != kBeforeStep && at_ != kAfterStep) return false;
  at_ = kFinished;
  fetch_phase_ = data_;
  finished_batches_ = fetched_in_step_.value_or(1);
  if (finished_batches_ == 0) return false;
  recorder_.count({stage_, loader});
  return true;
}

void Marker::await_batch(Column phase) {
  if (at_ == kAwaitingBatch) {  // A loader without a length fetches twice before its first batch.
    recorder_.mark(phase);
  } else if (at_ != kNoLoop) {
    recorder_.begin(phase);
    at_ = kAwaitingBatch;
    fetched_in_step_.reset();
  }
}

void Marker::move(Place from, Column phase, Place to) {
  if (at_ != from) return;
  recorder_.mark(phase);
  at_ = to;
}

}  // namespace cudatime
