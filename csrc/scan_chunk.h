// What the scan's two passes share. A chunk's queries meet its own keys through a small matrix of
// affinities, and all earlier keys through the state. The delta rule is the same scan on other
// values: it writes u = beta (v - what the state already recalls for the key).
#pragma once

#include <algorithm>
#include <vector>

#include "tensor.h"

constexpr Index kChunk = kLanes == 16 ? 32 : 16;

enum class Feature : int64_t { kIdentity, kElu, kUnit };

// See `Scan` in backends/calls.py. Here beta is float32, as is a log_decay of one channel.
struct ScanCall {
  Tensor q, k, v, log_decay, beta, memory, key_sum, key_mask, cu_seqlens;
  Feature feature;
  Index causal, normalize;
  double scale, eps;
  Index threads;

  Index width() const { return q.size[3]; }
  Index value_width() const { return v.size[3]; }
  Index key_heads() const { return k.size[2]; }
  Index group() const { return q.size[2] / k.size[2]; }
  Index sequences() const { return cu_seqlens ? cu_seqlens.size[0] - 1 : q.size[0]; }
  bool gated() const { return log_decay.size[3] > 1; }  // Whether the decay differs by channel.
};

struct ScanForward : ScanCall {
  Tensor output, final_memory, final_key_sum, denominators;
};
void scan(const ScanForward& call);

struct Range {
  Index begin, end;
};

// One sequence and key head, or one of the segments that threads cut it into.
struct Stream {
  Index sequence, n, g;
  Range queries, keys;
  Index chunk;  // Tokens that are taken at a time.

  Stream neighbor(Index offset) const { return {sequence, n, g + offset, queries, keys, chunk}; }
};

// Lists a stream's rows of these tensors, for the chunk at `start`, as upcoming.
void announce(const ScanCall& call, const Stream& stream, Index start, Tensors by_key,
              Tensors by_query = {});

// Cuts the call into streams. Long sequences are segmented only if threads would otherwise idle.
struct Streams {
  const ScanCall& call;
  Index chunk, threads, segments = 1;

  Streams(const ScanCall& call, Index chunk);
  Index count() const { return call.sequences() * call.key_heads() * segments; }
  Stream operator[](Index task) const;
  // How many neighboring heads a thread can take together, without leaving another thread idle.
  Index bundle() const;
};

// Calls visit(stream, its place in the bundle, start, count) on each chunk of a range, for `heads`
// streams from `first` on. The heads take turns, as their rows lie side by side: memory delivers
// those much faster than one head's rows, which have gaps between them.
template <class Visit>
FT_INLINE void each_chunk(const ScanCall& call, const Stream& first, Index heads, Range range,
                          Tensors by_key, Tensors by_query, Visit visit) {
  for (Index start = range.begin; start < range.end; start += first.chunk) {
    for (Index i = 0; i < heads; ++i) {
      const bool last = i + 1 == heads;
      announce(call, first.neighbor(last ? 0 : i + 1), last ? start + first.chunk : start, by_key,
               by_query);
      visit(first.neighbor(i), i, start, std::min(first.chunk, range.end - start));
    }
  }
}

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
  // Rows that are not `real` become zero, unread. Null means all.
  void read(Feature feature, const Rows& source, Index start, Index count, const bool* real);
  // Takes the gradient of the features back to the input, in place, and writes it.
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

// Runs each of a bundle's states over its stream's keys.
void absorb(const Stream& first, Index heads, Chunk& chunk, State* states, Matrix scratch);

// Each segment's summary, if the streams are segmented.
std::vector<Summary> summarize(const Streams& streams);

// The states that a bundle's first queries read from: after all keys, if the call is not causal.
void initial_states(const Streams& streams, const std::vector<Summary>& summaries, Index task,
                    Index heads, Chunk& chunk, State* states, Matrix scratch);
