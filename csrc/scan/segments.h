// Several threads on one stream: each first finds what its segment does to any state.
#pragma once

#include <vector>

#include "scan/state.h"

// A segment scales each row of a state by `decay`, then adds itself.
struct Summary : State {
  Buffer decay;

  explicit Summary(const ScanCall& call);
  void apply_to(State& state) const;
};

// Each segment's summary, if the streams are segmented.
std::vector<Summary> summarize(const Streams& streams);

// The state that a stream starts from. Returns the keys that it must yet absorb before the first
// query reads it: all of them, if the call is neither causal nor summarized.
Range initial_state(const Streams& streams, const std::vector<Summary>& summaries, Index task,
                    State& state);
