// The gradients of one chunk. Those of the queries need the state S before the chunk, and those of
// the keys and values the gradient R of the state after it.
#pragma once

#include "scan/chunk.h"

// Whether some gradient needs S and R at once. A gate per channel could do without, but would
// decay each pair of a query and a key twice.
inline bool needs_both_states(const ScanBackward& call) {
  return call.beta || call.d_log_decay || call.gated();
}

class Gradients {
 public:
  explicit Gradients(const ScanBackward& call);

  // Writes dq. If the call is not causal, `chunk` is not looked at, and `d_state`, if given, gets
  // what the queries add to it.
  void of_queries(const Stream& stream, Range tokens, const Chunk& chunk, const State& state,
                  State* d_state);
  // Writes dk and dv, and if the call is causal takes R back across the chunk.
  // Given S, it also writes dq and the gates' gradients.
  void of_keys(const Stream& stream, const Chunk& chunk, const State* state, State& d_state);
  // Takes R back across the tokens, and writes nothing. Not for the delta rule.
  void carry_back(const Stream& stream, Range tokens, const Decay& decay, State& d_state);

 private:
  const ScanBackward& call_;
  const Index width_, value_width_;
  Features queries_;
  Buffer d_numerators_, outputs_, rows_transposed_, product_transposed_;
  float d_denominators_[kChunk];
  Buffer dq_, dk_, dk_within_, du_, square_, scratch_;
  // d log_decay at t = the sum of `later` from t on, of `earlier` before t, and `throughout`.
  Buffer later_, earlier_, throughout_;

  template <class Visit>
  FT_INLINE void each_vector(Index count, Visit visit) const {
    for (Index t = 0, width = width_; t < count; ++t) {
      for (Index e = 0; e < width; e += kLanes) visit(t, e);
    }
  }
  Range query_heads(const Stream& stream) const {
    return {stream.g * call_.group(), (stream.g + 1) * call_.group()};
  }

  // gradients.cpp
  void times_memory(Buffer& target, Matrix rows, const State& state, Index count);
  bool read_queries(const Stream& stream, Index h, Range tokens);
  void write_query_gradient(const Stream& stream, Index h, Range tokens, bool any);
  void add_reads(State& d_state, const Decay& decay, Matrix queries, Index count);
  void differentiate_reads(const State& state, const Decay& decay, Index count);
  void differentiate_affinities(const Chunk& chunk);
  void differentiate_writes(const Chunk& chunk, const State& d_state);
  void write_key_gradients(const Stream& stream, const Chunk& chunk);

  // gates.cpp
  void differentiate_pairs(const Chunk& chunk, Matrix queries, bool strict);
  void differentiate_gated(const Chunk& chunk, Matrix queries);
  void differentiate_correction(const Stream& stream, const Chunk& chunk, const State& state,
                                State& d_state);
  void start_decay_gradient(const Chunk& chunk, const State& state, const State& d_state);
  void write_decay_gradient(const Stream& stream, const Chunk& chunk);
  void write_zero_gate_gradients(const Stream& stream, Range tokens);
};
