#pragma once

#include "marks/recorder.h"

namespace cudatime {

// Cuts a training step into forward, backward and the optimizer, with any number of passes and
// updates. Outside a step it ignores all.
//
// Under manual optimization nothing announces a forward pass, so what follows a backward may be
// clipping or the next loss. It counts as the optimizer's, unless a backward comes next.
class StepMarker {
 public:
  struct Phases {
    Column forward, backward, optimizer;
  };

  StepMarker(Recorder& recorder, const Phases& phases) : recorder_(recorder), phases_(phases) {}

  Column phase() const { return phase_; }

  void start() {
    phase_ = phases_.forward;
    has_updated_ = false;
    start_forward();
  }

  void stop() {
    // Beside so many that take no time, each real update would look like a stall.
    if (phase_ == phases_.optimizer && !has_updated_) recorder_.fold(phase_, phases_.backward);
    phase_ = kNoPhase;
  }

  void start_forward() { enter(phases_.forward); }

  // Lightning also runs an empty closure for a plain `step()`, which needs no mark.
  void start_closure() {
    if (!may_be_forward_) start_forward();
  }

  void start_backward() {
    if (phase_ == phases_.optimizer && may_be_forward_) recorder_.relabel(phases_.forward);
    enter(phases_.backward);
  }

  void expect_update() { enter(phases_.optimizer, true); }

  void start_update() {
    has_updated_ = true;
    enter(phases_.optimizer);
  }

 private:
  void enter(Column phase, bool may_be_forward = false) {
    if (phase_ == kNoPhase) return;
    recorder_.mark(phase);
    phase_ = phase;
    may_be_forward_ = may_be_forward;
  }

  Recorder& recorder_;
  const Phases phases_;
  Column phase_ = kNoPhase;
  bool may_be_forward_ = false;
  bool has_updated_ = false;
};

}  // namespace cudatime
