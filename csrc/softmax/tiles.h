// What the softmax kernels share: which queries go together, and which keys they meet.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "softmax/call.h"
#include "softmax/mask_summary.h"

// Queries of one sample, head and packed sequence that go through their keys together.
struct QueryBlock {
  Index n, h, count;
  Span sequence;
  Index start;                           // The position of the first, if they are consecutive;
  const int32_t* listed = nullptr;       // or else all their positions,
  Index group = -1;                      // and their row of `indices`: -1 if they have none.
  const MaskSummary* summary = nullptr;  // Only for consecutive queries under a mask.
  // Int64 (N,K), for `decode` alone: the sample that holds each of the first K keys and values.
  // Beams share a past in this way.
  const Tensor* owners = nullptr;
  const Index* heads = nullptr;  // For a `RowAttention`, if they are not those from h on.

  Index position(Index i) const { return listed ? listed[i] : start + i; }
  // For consecutive queries: from the first key of the first to the last key of the last.
  Span reach(const SoftmaxCall& call) const {
    return {call.reach(start, sequence).first, call.reach(start + count - 1, sequence).last};
  }
  void announce(Upcoming& upcoming, Index tile, Index end_tile, Tensors tensors) const;
};

// Cuts each head's queries into blocks, and the blocks into parts of about equal work.
// No block joins two packed sequences: a weight of 0 would not keep a NaN out.
class Schedule {
  const SoftmaxCall& call_;
  const MaskSummary summary_;
  std::vector<Index> starts_;  // Of each block, and then the length; unless keys are listed.
  std::vector<Index> bounds_;  // Of each part: in blocks; if keys are listed, in groups or queries.

  void list_by_group(Index n, Index h, Span queries, Span groups, std::vector<QueryBlock>& blocks,
                     std::vector<int32_t>& order) const;

 public:
  Schedule(const SoftmaxCall& call, Index largest_block, Index wanted_parts);
  Index parts() const { return bounds_.size() - 1; }
  // The queries of a part, if each has several groups.
  Span queries(Index part) const { return {bounds_[part], bounds_[part + 1] - 1}; }
  // Refills `blocks`. Listed positions point into `order`.
  void list(Index n, Index h, Index part, std::vector<QueryBlock>& blocks,
            std::vector<int32_t>& order) const;

  // Unless keys are listed: the blocks of a head, whatever their part.
  Index blocks() const { return starts_.size() - 1; }
  QueryBlock block(Index n, Index h, Index number) const;
};

// Steps through a block's keys, up to kTile at a time. Padding is left out, so it is never read,
// and so are tiles that the mask hides from the whole block.
class KeyTile {
  const SoftmaxCall* call_;
  const QueryBlock* block_;
  Index cursor_ = 0, end_ = 0;
  const Span *later_ = nullptr, *no_later_ = nullptr;

  Index start_of_tile(Index position) const;
  void skip_padding();
  bool take_run();
  void take_one_by_one();
  void read_rows(const Rows& source, Matrix target) const;

 public:
  Index count = 0;
  bool ascending = false;
  int32_t positions[kTile];

  KeyTile(const SoftmaxCall& call, const QueryBlock& block);
  // Only these keys, for consecutive queries.
  KeyTile(const SoftmaxCall& call, const QueryBlock& block, Span keys);
  // Likewise for ascending spans, each of which ends in a real key.
  KeyTile(const SoftmaxCall& call, const QueryBlock& block, const Span* begin, const Span* end)
      : call_(&call), block_(&block), later_(begin), no_later_(end), ascending(true) {}

  bool next();
  const QueryBlock& block() const { return *block_; }
  Rows rows_of(const Tensor& tensor) const {
    return Rows::of_head(tensor, block_->n, block_->h / call_->group());
  }
  // The sample that holds the tile's key j.
  Index owner(Index j) const {
    const Tensor* owners = block_->owners;
    const bool is_listed = owners && positions[j] < owners->size[1];
    return is_listed ? owners->at<Index>(block_->n, positions[j]) : block_->n;
  }
  Rows rows_of(const Tensor& tensor, Index j) const {
    return Rows::of_head(tensor, owner(j), block_->h / call_->group());
  }
  bool is_consecutive(Index begin, Index end) const {
    return ascending && positions[end - 1] - positions[begin] == end - 1 - begin;
  }

  void announce(Upcoming& upcoming, Tensors tensors) const;
  void read_keys(Matrix target) const;
  // Keys and values. A mask must hide even a NaN, which a weight of 0 does not. So under a mask, a
  // token that is not finite gets a value of zeros and a key of `filler`.
  void read(Matrix keys, Matrix values, float filler) const;
  // One query's entries of the mask, as floats to add, and -inf up to a whole vector. Returns
  // whether they allow any key.
  bool read_mask(Index h, Index query, Index begin, Index end, float* target) const;
};

// The dropout bits of query i and key j are mix(row_seed(i) ^ column_seed(j)) >> 8.
class Dropout {
  uint32_t head_, columns_, threshold_;

 public:
  Dropout(const SoftmaxCall& call, Index n, Index h)
      : head_(mix(uint32_t(call.seed + n * call.heads() + h))),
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

// Where up to kTile queries stand among the keys.
struct Places {
  int32_t positions[kTile], first[kTile], last[kTile];
  // For ALiBi: the key that is nearest to a query, and how far beyond that key the query stands.
  int32_t nearest[kTile];
  float beyond[kTile];

  FT_INLINE void place(Index i, const SoftmaxCall& call, Index position, Span sequence) {
    const Span reach = call.reach(position, sequence);
    positions[i] = position, first[i] = reach.first, last[i] = reach.last;
    if (!call.alibi) return;
    const Index among_keys = position + call.offset;
    nearest[i] = std::clamp<Index>(among_keys, 0, call.keys());
    beyond[i] = std::abs(among_keys - nearest[i]);
  }
  void leave_empty(Index i) { positions[i] = first[i] = nearest[i] = beyond[i] = 0, last[i] = -1; }
};

// The part of a tile's scores that is worth computing.
struct Patch {
  Index lane, lanes;  // Queries, in whole vectors.
  Index key, keys;
  bool ragged = false;  // Whether some of these keys are beyond some query's reach.
};

// Up to kTile queries of a block, transposed.
struct QueryTile : Places {
  Index count = 0;
  Buffer transposed;  // E x kTile, times the scale unless paired

  explicit QueryTile(const SoftmaxCall& call) : transposed(whole_vectors(call.width()), kTile) {}
  // Takes the block's tile of this number, and unless paired leaves its scaled rows in `rows`.
  void read(const SoftmaxCall& call, const QueryBlock& block, Index number, Matrix rows);

  Index last_key() const { return last[count - 1]; }

  template <class Visit>
  void for_each_patch(const KeyTile& keys, Visit visit) const {
    const int32_t *begin = keys.positions, *end = begin + keys.count;
    if (!keys.ascending) {
      const auto [low, high] = std::minmax_element(begin, end);
      const bool ragged = first[count - 1] > *low || *high > last[0];
      return visit(Patch{0, whole_vectors(count), 0, keys.count, ragged});
    }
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
      low -= (low - begin) % 4;  // Values may be held in pairs or in fours.
      const bool ragged = first[final] > low[0] || high[-1] > last[lane];
      visit(Patch{lane, whole_vectors(lanes), low - begin, high - low, ragged});
    }
  }
};
