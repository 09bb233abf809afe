#pragma once

#include <string>
#include <vector>

#include "marks/step_marker.h"

namespace cudatime {

// Turns what a Trainer's loop does into marks. Lightning's hooks do not come in pairs; the phases
// do. It follows one loop at a time, and outside a loop it ignores all that it is told.
class Marker {
 public:
  // `names` are the phases', by column. The recorder must outlive the marker.
  Marker(Recorder& recorder, const std::vector<std::string>& names);

  StepMarker& step() { return step_; }

  void enter_loop(const std::string& stage, bool augments);
  void leave_loop();
  // Leaves the loop, but the open iteration as it is, for whoever takes the recorder over.
  void abandon_loop();
  void end_iteration();

  // Up to its first batch, since workers start in the background and delay that fetch.
  void start_loader() { fetch_phase_ = loader_start_; }
  void start_loader_in_fetch();

  void start_broadcast() { await_batch(step_sync_); }
  void start_fetch();
  void stop_fetch(bool got_batch);
  void start_transfer();
  void start_augment();
  void stop_transfer();
  void start_batch_hook();
  void start_step();
  void start_buffer_broadcast();
  void resume_step();
  void stop_step();

  // Counts the open iteration, and says whether it is one. It stays open until the next.
  // Told again of the same batch, it says no.
  bool finish_batch(std::optional<int> loader);

  // How many batches the finished iteration took. Empty if none has finished since the last call.
  std::optional<int> take_batches() { return std::exchange(finished_batches_, std::nullopt); }

 private:
  enum Place {
    kNoLoop,
    kNoIteration,
    kAwaitingBatch,
    kInTransfer,
    kBeforeStep,
    kInStep,
    kAfterStep,
    kFinished
  };

  void await_batch(Column phase);
  void move(Place from, Column phase, Place to);

  Recorder& recorder_;
  const Column data_, loader_start_, transfer_, augment_, compute_, buffer_sync_, step_sync_,
      before_step_, after_step_;
  StepMarker step_;

  std::string stage_;
  bool trains_ = false;
  bool augments_ = false;
  Place at_ = kNoLoop;
  Column fetch_phase_;
  std::optional<int> fetched_in_step_;  // By a step that takes `dataloader_iter`, if it has tried.
  std::optional<int> finished_batches_;
};

}  // namespace cudatime
