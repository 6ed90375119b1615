// The blocks of keys that each query attends to. See `TopBlocks` in backends/calls.py.
#include <limits>
#include <vector>

#include "core/runtime.h"
#include "core/tensor.h"
#include "select/summary.h"

namespace {

struct Arguments {
  FT_FIELDS(
  Tensor q, k, members, spans;
  Tensor best;
  Index centres, recent, threads;
  )

  Index blocks() const { return members.size[1]; }
  Index width() const { return q.size[3]; }
};

constexpr Index kQueries = 64, kBlocksAtOnce = 6;
constexpr int32_t kBarred = std::numeric_limits<int32_t>::min();
constexpr int32_t kForced = std::numeric_limits<int32_t>::max();

// An integer that is ordered as the float is.
FT_INLINE Ints rank_of(Vec score) {
  const Ints bits = (Ints)(score + 0.f);
  return bits ^ (bits >> 31 & kForced);
}

class Choice {
  const Arguments& call_;
  Buffer rows_, turned_, products_, scores_;
  int32_t first_[kQueries], own_[kQueries], last_[kQueries];

  // Each block's best product with each query. A NaN counts as infinite.
  void score(Matrix centres, Index blocks, Index queries) {
    const Index each = call_.centres;
    for (Index start = 0; start < blocks; start += kBlocksAtOnce) {
      const Index count = std::min(kBlocksAtOnce, blocks - start);
      matmul(products_, kOverwrite, plain(centres.from(start * each, 0)), turned_,
             {count * each, whole_vectors(queries), call_.width()});
      fill(scores_.from(start, 0), count, queries, [&](Index b, Index lane) {
        Vec best = splat(-kInfinity);
        for (Index c = 0; c < each; ++c) {
          const Vec product = load(products_[b * each + c] + lane);
          best = product == product ? max(best, product) : splat(kInfinity);
        }
        return best;
      });
    }
  }

  // In each lane a rank that just enough blocks reach, or else the highest that enough do.
  Ints threshold(Index lane, Index blocks, int32_t wanted) const {
    Ints found = Ints{} + kBarred;
    Vec unsettled = splat(1);
    for (int bit = 31; bit >= 0 && lanes_not_at_most(unsettled, Vec{}); --bit) {
      const Ints tried = (Ints)((Bits)found + (1u << bit));
      Ints count{};
      _Pragma("GCC unroll 4") for (Index b = 0; b < blocks; ++b) {
        count -= load<Ints>(scores_[b] + lane) >= tried;
      }
      found = count >= wanted ? tried : found;
      unsettled = count == wanted ? Vec{} : unsettled;
    }
    return found;
  }

  void choose(Index lane, Index queries, Index low, Index blocks, Index* best) {
    const Ints first = load<Ints>(first_ + lane), own = load<Ints>(own_ + lane);
    const Ints last = load<Ints>(last_ + lane);
    const int32_t recent = call_.recent, wanted = call_.best.size[3];
    for (Index b = 0; b < blocks; ++b) {
      const Ints block = Ints{} + int32_t(low + b);
      const Ints forced = (block == first) | ((block >= own - recent) & (block <= own + recent));
      const Ints rank = forced ? Ints{} + kForced : rank_of(load(scores_[b] + lane));
      store(scores_[b] + lane, ((block < first) | (block > last)) ? Ints{} + kBarred : rank);
    }
    const Ints least = threshold(lane, blocks, wanted);
    Ints ties = Ints{} + wanted;  // How many at the threshold there is room for.
    for (Index b = 0; b < blocks; ++b) ties += load<Ints>(scores_[b] + lane) > least;
    Index taken[kLanes] = {};
    for (Index b = 0; b < blocks; ++b) {
      const Ints rank = load<Ints>(scores_[b] + lane);
      const Ints tied = (rank == least) & (ties > 0) & (rank != kBarred);
      ties += tied;
      unsigned lanes = lanes_not_at_most((rank > least) | tied ? splat(1) : Vec{}, Vec{});
      for (lanes &= (1u << queries) - 1; lanes; lanes &= lanes - 1) {
        const int i = __builtin_ctz(lanes);
        best[i * wanted + taken[i]++] = low + b;
      }
    }
    for (Index i = 0; i < queries; ++i)
      std::fill(best + i * wanted + taken[i], best + (i + 1) * wanted, -1);
  }

 public:
  explicit Choice(const Arguments& call)
      : call_(call),
        rows_(kQueries, call.width()),
        turned_(whole_vectors(call.width()), kQueries),
        products_(kBlocksAtOnce * call.centres, kQueries),
        scores_(call.blocks(), kQueries) {}

  void run(Index n, Index h, Index start, Matrix centres) {
    const Index count = std::min(kQueries, call_.q.size[1] - start);
    Index low = call_.blocks(), high = -1;
    for (Index i = 0; i < kQueries; ++i) {
      const auto span = [&](int end) {
        return call_.spans.at<Index>(n, start + std::min(i, count - 1), end);
      };
      first_[i] = span(0), own_[i] = span(1), last_[i] = span(2);
      low = std::min<Index>(low, first_[i]), high = std::max<Index>(high, last_[i]);
    }
    low = std::max<Index>(low, 0);
    const Index blocks = std::max<Index>(std::min(high + 1, call_.blocks()) - low, 0);
    transpose(turned_, Rows::of_head(call_.q, n, h).view(start, count, rows_), count,
              call_.width());
    score(centres.from(low * call_.centres, 0), blocks, count);
    for (Index lane = 0; lane < count; lane += kLanes) {
      Index* best = &call_.best.at<Index>(n, h, start + lane);
      choose(lane, std::min<Index>(kLanes, count - lane), low, blocks, best);
    }
  }
};

void top_blocks(const Arguments& call) {
  if (!call.best.data) return;
  const Index batch = call.q.size[0], heads = call.q.size[2], key_heads = call.k.size[2];
  const Index blocks = call.blocks(), tiles = ceil_div(call.q.size[1], kQueries);
  const Index threads = threads_for(double(call.k.bytes()) + call.q.bytes(), call.threads);
  const Index size = call.members.size[2];
  const Buffer centres(batch * key_heads * blocks * call.centres, call.width());
  run_tasks(batch * key_heads * blocks, threads, [&] {
    return [&, summary = Summary(size, call.width(), call.centres)](Index task) mutable {
      const Index head = task / blocks, n = head / key_heads;
      const Rows keys = Rows::of_head(call.k, n, head % key_heads);
      summary.start();
      for (Index slot = 0; slot < size; ++slot) {
        const Index j = call.members.at<Index>(n, task % blocks, slot);
        if (j >= 0 && j < call.k.size[1]) summary.add(keys, j);
      }
      summary.finish(centres.from(task * call.centres, 0));
    };
  });
  prepare_output(call.best);
  run_tasks(batch * heads * tiles, threads, [&] {
    return [&, choice = Choice(call)](Index task) mutable {
      const Index head = task / tiles, key_head = head / (heads / key_heads);
      choice.run(head / heads, head % heads, task % tiles * kQueries,
                 centres.from(key_head * blocks * call.centres, 0));
    };
  });
}

}  // namespace

FT_KERNEL(top_blocks)
