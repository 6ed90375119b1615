// The best keys of each query. Scores come in the softmax kernel's tiles; one vector comparison
// against each query's weakest candidate so far rejects nearly all of them.
#include "softmax/sweep.h"

namespace {

struct Arguments : SoftmaxCall {
  FT_MORE_FIELDS(SoftmaxCall,
  Tensor best;  // int64 (N,H,L,top)
  )
};

// A score and a position in one integer, ordered by the score. 0 is below every candidate.
using Candidate = uint64_t;

Candidate candidate(float score, int32_t position) {
  if (score != score) score = kInfinity;  // A NaN must be chosen, or it would not show.
  const uint32_t bits = load<uint32_t>(&score);
  return Candidate(bits ^ (uint32_t(int32_t(bits) >> 31) | 1u << 31)) << 32 | ~uint32_t(position);
}

float score_of(Candidate candidate) {
  const uint32_t ordered = candidate >> 32;
  const uint32_t bits = ordered ^ (uint32_t(int32_t(~ordered) >> 31) | 1u << 31);
  return candidate ? load<float>(&bits) : -kInfinity;
}

// Replaces the weakest of a min-heap. One slot past its end holds a candidate above all others.
FT_INLINE void replace_weakest(Candidate* heap, Index size, Candidate entrant) {
  Index at = 0;
  for (Index child = 1; child < size; child = 2 * at + 1) {
    child += heap[child + 1] < heap[child];
    if (entrant <= heap[child]) break;
    heap[at] = heap[child];
    at = child;
  }
  heap[at] = entrant;
}

class Selection {
  struct Tile : QueryTile {
    std::vector<Candidate> heaps;
    float weakest[kTile];
    explicit Tile(const Arguments& call)
        : QueryTile(call), heaps(kTile * (call.best.size[3] + 1)) {}
  };

  const Arguments& call_;
  const Index top_;
  std::vector<Tile> tiles_;
  Buffer key_rows_;
  Scores scores_;

  Candidate* heap(Tile& tile, Index query) const { return &tile.heaps[query * (top_ + 1)]; }

  void absorb(Tile& tile, const KeyTile& keys, const Patch& patch) {
    if (!scores_.compute(tile, keys, key_rows_, patch)) return;
    const Index end = std::min(patch.lane + patch.lanes, tile.count);
    for (Index lane = patch.lane; lane < end; lane += kLanes) {
      const unsigned real = (1u << std::min<Index>(kLanes, end - lane)) - 1;
      const Vec weakest = load(tile.weakest + lane);
      // Listing the hits first keeps an unpredictable branch out of the loop over keys.
      uint32_t hits[kTile + 1];
      Index found = 0;
      for (Index j = 0; j < patch.keys; ++j) {
        const unsigned lanes = lanes_not_at_most(load(scores_[j] + lane), weakest) & real;
        hits[found] = lanes | uint32_t(j) << 16;
        found += lanes != 0;
      }
      for (Index hit = 0; hit < found; ++hit) {
        const Index j = hits[hit] >> 16;
        for (unsigned lanes = hits[hit] & 0xffff; lanes; lanes &= lanes - 1) {
          const Index i = lane + __builtin_ctz(lanes);
          const Candidate entrant = candidate(scores_[j][i], keys.positions[patch.key + j]);
          if (entrant > *heap(tile, i)) replace_weakest(heap(tile, i), top_, entrant);
        }
      }
    }
    for (Index i = patch.lane; i < end; ++i) tile.weakest[i] = score_of(*heap(tile, i));
  }

 public:
  explicit Selection(const Arguments& call)
      : call_(call), top_(call.best.size[3]), key_rows_(kTile, call.width()), scores_(call) {}

  void operator()(const QueryBlock& block, const QueryBlock* next) {
    const auto open = [&](Tile& tile, Index number) {
      tile.read(call_, block, number, key_rows_);
      std::fill_n(tile.weakest, kTile, -kInfinity);
      for (Index i = 0; i < tile.count; ++i) *std::fill_n(heap(tile, i), top_, 0) = ~Candidate{0};
    };
    const auto meet = [&](const KeyTile& keys, Tile* tile, const Tile* end) {
      keys.read_keys(key_rows_);
      for (; tile < end; ++tile) {
        tile->for_each_patch(keys, [&](const Patch& patch) { absorb(*tile, keys, patch); });
      }
    };
    const auto close = [&](Tile& tile) {
      for (Index i = 0; i < tile.count; ++i) {
        const Candidate* chosen = heap(tile, i);
        Index* best = &call_.best.at<Index>(block.n, block.h, tile.positions[i]);
        for (Index slot = 0; slot < top_; ++slot) best[slot] = int32_t(~uint32_t(chosen[slot]));
      }
    };
    sweep(call_, block, next, tiles_, {{&call_.k}, {&call_.q}, {}}, open, meet, close);
  }
};

void top_keys(const Arguments& call) {
  if (call.best.bytes()) for_all_blocks(call, [&] { return Selection(call); });
}

}  // namespace

FT_KERNEL(top_keys)
