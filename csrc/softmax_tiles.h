// What the softmax kernels share: which queries go together, which keys they meet, their scores.
//
// Scores are held keys x queries, with one query per vector lane. Maxima and sums then run down
// the lanes, and keys and values are left factors, which need no transposing and no padding.
#pragma once

#include <algorithm>
#include <vector>

#include "tensor.h"

constexpr Index kTile = 64;

// See `Softmax` in backends/calls.py. Here the masks are expanded, and "no limit" is a far one.
struct SoftmaxCall {
  Tensor q, k, v, mask, key_mask, cu_seqlens, groups, indices;
  Index seed, first, last, dropout_threshold;
  double scale, dropout_gain, self_bias;
  Index threads;
  Index paired;  // Whether tiles are multiplied as pairs of bfloat16s. Only in a forward pass.

  Index batch() const { return q.size[0]; }
  Index length() const { return q.size[1]; }
  Index heads() const { return q.size[2]; }
  Index width() const { return q.size[3]; }
  Index depth() const { return paired ? width() / 2 : width(); }
  Index keys() const { return k.size[1]; }
  Index value_width() const { return v.size[3]; }
  Index key_head(Index h) const { return h / (heads() / k.size[2]); }

  struct Span {
    Index first, last;  // Both included.
  };
  // The keys that the window and the packing allow to query i. Both ends grow with i.
  Span reach(Index i) const;
  // Roughly the multiplications of a forward pass.
  double work() const;
};

struct SoftmaxForward : SoftmaxCall {
  Tensor output, peak, total;
};
void softmax(const SoftmaxForward& call);

// Queries of one sample and head that go through their keys together.
struct QueryBlock {
  Index n, h, count;
  Index start;            // The position of the first, if they are consecutive;
  const int32_t* listed;  // or else all their positions,
  Index group;            // and their row of `indices`: -1 if they have none.

  Index position(Index i) const { return listed ? listed[i] : start + i; }
  void announce(Upcoming& upcoming, Index tile, Tensors tensors) const;
};

// Cuts each head's queries into blocks, and the blocks into parts of about equal work.
class Schedule {
  const SoftmaxCall& call_;
  Index block_size_;
  std::vector<Index> bounds_;  // Of each part: in blocks, or in groups if keys are listed.

 public:
  Schedule(const SoftmaxCall& call, Index largest_block, Index wanted_parts);
  Index parts() const { return bounds_.size() - 1; }
  SoftmaxCall::Span keys_of(Index part) const;
  // Refills `blocks`. Listed positions point into `order`.
  void list(Index n, Index h, Index part, std::vector<QueryBlock>& blocks,
            std::vector<int32_t>& order) const;
};

// Steps through a block's keys, up to kTile at a time. Padding is left out, so it is never read.
class KeyTile {
  const SoftmaxCall* call_;
  const QueryBlock* block_;
  Index cursor_ = 0, end_ = 0;

 public:
  Index count = 0;
  bool ascending;
  int32_t positions[kTile];

  KeyTile(const SoftmaxCall& call, const QueryBlock& block);
  bool next();
  void announce(Upcoming& upcoming, Tensors tensors) const;
  void read_keys(Matrix target) const;
  void read_values(Matrix target) const;
  // One query's entries of the mask, as floats to add.
  void read_mask(Index query, Index begin, Index end, float* target) const;
};

// The dropout bits of query i and key j are mix(row_seed(i) ^ column_seed(j)) >> 8.
class Dropout {
  uint32_t head_, columns_, threshold_;

 public:
  Dropout(const SoftmaxCall& call, const QueryBlock& block)
      : head_(mix(uint32_t(call.seed + block.n * call.heads() + block.h))),
        columns_(mix(~uint32_t(call.seed))),
        threshold_(call.dropout_threshold) {}

  explicit operator bool() const { return threshold_; }
  template <class Word>
  Word row_seed(Word query) const {
    return mix(head_ + query);
  }
  template <class Word>
  Word column_seed(Word key) const {
    return mix(columns_ + key);
  }
  FT_INLINE Ints kept(Bits seeds) const { return (Ints)(mix(seeds) >> 8) >= int32_t(threshold_); }
};

// The part of a tile's scores that is worth computing.
struct Patch {
  Index lane, lanes;  // Queries, in whole vectors.
  Index key, keys;
  bool ragged;  // Whether some of these keys are beyond some query's reach.
};

// Up to kTile queries of a block, transposed.
struct QueryTile {
  Index count = 0;
  int32_t positions[kTile], first[kTile], last[kTile];
  Buffer transposed;  // E x kTile, times the scale unless paired

  explicit QueryTile(const SoftmaxCall& call) : transposed(whole_vectors(call.width()), kTile) {}
  // Takes the block's tile of this number, and leaves its scaled rows in `rows`.
  void read(const SoftmaxCall& call, const QueryBlock& block, Index number, Matrix rows);

  Index last_key() const { return last[count - 1]; }

  template <class Visit>
  void for_each_patch(const KeyTile& keys, Visit visit) const {
    const int32_t *begin = keys.positions, *end = begin + keys.count;
    if (!keys.ascending) return visit(Patch{0, whole_vectors(count), 0, keys.count, true});
    if (first[count - 1] <= begin[0] && end[-1] <= last[0]) {
      return visit(Patch{0, whole_vectors(count), 0, keys.count, false});
    }
    // Along the edge of a window, narrow strips of queries each take only the keys they reach.
    constexpr Index kStrip = 2 * kLanes;
    for (Index lane = 0; lane < count; lane += kStrip) {
      const Index lanes = std::min(kStrip, count - lane), final = lane + lanes - 1;
      if (last[final] < begin[0] || first[lane] > end[-1]) continue;
      const int32_t* low = std::lower_bound(begin, end, first[lane]);
      const int32_t* high = std::upper_bound(low, end, last[final]);
      if (low == high) continue;
      low -= (low - begin) % 2;  // Values may be held in pairs.
      const bool ragged = first[final] > low[0] || high[-1] > last[lane];
      visit(Patch{lane, whole_vectors(lanes), low - begin, high - low, ragged});
    }
  }
};

// The scores of one patch, with -inf where a key is not allowed.
class Scores : public Buffer {
  const SoftmaxCall& call_;
  Buffer mask_rows_, bias_;

  bool read_mask(const QueryTile& queries, const KeyTile& keys, const Patch& patch);

 public:
  explicit Scores(const SoftmaxCall& call);
  // Fills rows 0..patch.keys at the patch's own lanes. False if the mask forbids all of it.
  bool compute(const QueryTile& queries, const KeyTile& keys, Matrix key_rows, const Patch& patch);
};
