// What the scan's two passes share. A chunk's queries meet its own keys through a small matrix of
// affinities, and all earlier keys through the state. The delta rule is the same scan on other
// values: it writes u = beta (v - what the state already recalls for the key).
#pragma once

#include <algorithm>
#include <vector>

#include "scan_streams.h"

// The memory S and the key sum z, or their gradients.
struct State {
  Buffer memory, key_sum;

  explicit State(const ScanCall& call)
      : memory(call.width(), call.value_width()), key_sum(1, call.width()) {}
  void copy(const State& other);
  void scale(const float* row_factors, const ScanCall& call);
  // Absent tensors read as zeros.
  void read(const Tensor& memories, const Tensor& key_sums, const Stream& stream);
  void write(const Tensor& memories, const Tensor& key_sums, const Stream& stream) const;
};

// What a segment does to any state: it scales each row by `decay`, then adds itself.
struct Summary : State {
  Buffer decay;

  explicit Summary(const ScanCall& call);
  void apply_to(State& state, const ScanCall& call) const;
};

// The features of a chunk's queries or keys.
struct Features : Buffer {
  float inverse_norms[kChunk];

  explicit Features(const ScanCall& call) : Buffer(kChunk, call.width()) {}
  void read(Feature feature, const Rows& source, Index start, Index count);
  // Takes the gradient of the features back to the input, in place, and writes it.
  // Rows that are not `real` get zeros. Null means that all are.
  void write_gradient(Feature feature, Matrix gradient, const Rows& target, Index start,
                      Index count, const bool* real) const;
};

// Products of a chunk's decays. A decay per head is held as one vector of equal lanes.
class Decay {
  const ScanCall& call_;
  const Index column_mask_;

 public:
  Buffer step, from_start, to_end;  // kChunk x E: at t, from the start through t, and after t
  Buffer across;                    // 1 x E: over the whole chunk
  Buffer between;                   // kChunk x kChunk: after j through i, if the decay is per head

  explicit Decay(const ScanCall& call);
  explicit operator bool() const { return bool(call_.log_decay); }
  void read(const Stream& stream, Index start, Index count, const bool* real);
  FT_INLINE Vec at(const Matrix& factors, Index t, Index e) const {
    return load(factors[t] + (e & column_mask_));
  }
  // rows * factors, in `target`; or the rows themselves if there is no decay.
  Matrix scaled(Matrix rows, const Matrix& factors, Index count, Matrix target) const;
  // How a product lands on a state that crosses this chunk.
  Onto onto() const { return *this ? Onto{Onto::kScaleRows, across.data} : kAdd; }
};

// The keys and values of up to kChunk tokens.
struct Chunk {
  const ScanCall& call;
  Index start = 0, count = 0;
  bool real[kChunk], any_real = false;
  Features keys;
  Buffer values;  // What is written to the state: v, or u.
  Decay decay;
  // For the delta rule: u = beta * errors, and the affinities between keys.
  float beta[kChunk];
  Buffer errors, overlaps;

  explicit Chunk(const ScanCall& call);
  // Takes the next tokens of a range. `scratch` is kChunk x E, here and below.
  void read(const Stream& stream, Index from, const State& state, Matrix scratch);
  // target[i][j] = q_i . k_j, decayed from j to i, for j <= i; else 0.
  void affinities(Matrix queries, Matrix target) const;
  void write_to(State& state, Matrix scratch) const;
  // Keeps the lower triangle of a chunk's matrix, from `skipped` diagonals down, and decays it.
  void keep_lower(Matrix square, int skipped) const;

 private:
  void correct_values(const State& state, Matrix scratch);
};

// Runs the state over a stream's keys. If given, `decay` is multiplied by the decay of them all.
void absorb(const Stream& stream, Chunk& chunk, State& state, Matrix scratch,
            float* decay = nullptr);

// Each segment's summary, if the streams are segmented.
std::vector<Summary> summarize(const Streams& streams);

// The state that a stream starts from. Returns the keys that it must yet absorb before the first
// query reads it: all of them, if the call is neither causal nor summarized.
Range initial_state(const Streams& streams, const std::vector<Summary>& summaries, Index task,
                    State& state);
