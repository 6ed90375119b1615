// Softmax attention in one pass over the keys, with a running maximum and sum per query.
#include "runtime.h"
#include "softmax_tiles.h"

namespace {

struct Arguments : SoftmaxCall {
  Tensor output, peak, total;
};

// Each tile of keys is copied once and then serves this many queries.
constexpr Index kLargestBlock = 8 * kTile;
// Up to this many queries are faster one by one than in a vector that is mostly empty.
constexpr Index kFewQueries = kLanes / 4;

// What to subtract before exp. A row that has met no key yet has the peak -inf.
FT_INLINE Vec shift_for(Vec peak) { return peak == splat(-kInfinity) ? Vec{} : peak; }

void finish_row(const Arguments& call, const QueryBlock& block, Index position, const float* sums,
                float peak, float total) {
  const float factor = total == 0 ? 0 : float(call.dropout_gain) / total;
  Rows::of_head(call.output, block.n, block.h).write(position, sums, factor);
  call.peak.at<float>(block.n, block.h, position) = peak == -kInfinity ? 0 : peak;
  call.total.at<float>(block.n, block.h, position) = total;
}

// Many queries, one per lane.
class TiledAttention {
  struct Tile : QueryTile {
    Buffer sums;  // D x kTile
    float peak[kTile], total[kTile];
    explicit Tile(const SoftmaxCall& call)
        : QueryTile(call), sums(whole_vectors(call.value_width()), kTile) {}
  };

  const Arguments& call_;
  std::vector<Tile> tiles_;
  Buffer key_rows_, value_rows_;
  Scores scores_;

  // Turns scores into exp(score - peak), and gives the factor by which earlier sums shrink.
  template <int Vectors>
  FT_INLINE void exponentiate(Tile& tile, Index lane, Index keys, float* shrink) {
    const Matrix scores = scores_.from(0, lane);
    Vec peak[Vectors], total[Vectors];
    FT_UNROLL for (int v = 0; v < Vectors; ++v) peak[v] = load(tile.peak + lane + v * kLanes);
    for (Index j = 0; j < keys; ++j) {
      FT_UNROLL for (int v = 0; v < Vectors; ++v) peak[v] =
          max(load(scores[j] + v * kLanes), peak[v]);
    }
    FT_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Index at = lane + v * kLanes;
      store(shrink + at, exp(load(tile.peak + at) - shift_for(peak[v])));
      store(tile.peak + at, peak[v]);
      peak[v] = shift_for(peak[v]);
      total[v] = Vec{};
    }
    for (Index j = 0; j < keys; ++j) {
      FT_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec weight = exp(load(scores[j] + v * kLanes) - peak[v]);
        total[v] += weight;
        store(scores[j] + v * kLanes, weight);
      }
    }
    FT_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Index at = lane + v * kLanes;
      store(tile.total + at, load(tile.total + at) * load(shrink + at) + total[v]);
    }
  }

  void drop(const Dropout dropout, const Tile& tile, const KeyTile& keys, const Patch patch) {
    uint32_t columns[kTile];
    for (Index j = 0; j < patch.keys; ++j) {
      columns[j] = dropout.column_seed<uint32_t>(keys.positions[patch.key + j]);
    }
    const Matrix weights = scores_;
    for (Index lane = patch.lane; lane < patch.lane + patch.lanes; lane += kLanes) {
      const Bits rows = dropout.row_seed(load<Bits>(tile.positions + lane));
      for (Index j = 0; j < patch.keys; ++j) {
        store(weights[j] + lane, dropout.kept(rows ^ columns[j]) ? load(weights[j] + lane) : Vec{});
      }
    }
  }

  void absorb(Tile& tile, const KeyTile& keys, const Patch& patch, const Dropout& dropout) {
    if (!scores_.compute(tile, keys, key_rows_, patch)) return;
    float shrink[kTile];
    const Index end = patch.lane + patch.lanes;
    Index lane = patch.lane;
    for (; lane + 2 * kLanes <= end; lane += 2 * kLanes) {
      exponentiate<2>(tile, lane, patch.keys, shrink);
    }
    if (lane < end) exponentiate<1>(tile, lane, patch.keys, shrink);
    if (dropout) drop(dropout, tile, keys, patch);
    matmul(tile.sums.from(0, patch.lane), {Onto::kScaleColumns, shrink + patch.lane},
           transposed(value_rows_.from(patch.key, 0)), scores_.from(0, patch.lane),
           {call_.value_width(), patch.lanes, patch.keys});
  }

 public:
  explicit TiledAttention(const Arguments& call)
      : call_(call),
        key_rows_(kTile, call.width()),
        value_rows_(kTile, call.value_width()),
        scores_(call) {}

  void run(const QueryBlock& block) {
    const size_t count = ceil_div(block.count, kTile);
    while (tiles_.size() < count) tiles_.emplace_back(call_);
    for (size_t t = 0; t < count; ++t) {
      Tile& tile = tiles_[t];
      tile.read(call_, block, t, key_rows_);
      tile.sums.clear();
      std::fill_n(tile.peak, kTile, -kInfinity);
      std::fill_n(tile.total, kTile, 0.f);
    }
    const Dropout dropout(call_, block);
    for (KeyTile keys(call_, block); keys.next();) {
      keys.read(call_.k, key_rows_);
      keys.read(call_.v, value_rows_);
      for (size_t t = 0; t < count; ++t) {
        Tile& tile = tiles_[t];
        tile.for_each_patch(keys, [&](const Patch& patch) { absorb(tile, keys, patch, dropout); });
      }
    }
    for (size_t t = 0; t < count; ++t) {
      const Tile& tile = tiles_[t];
      transpose(value_rows_, tile.sums, call_.value_width(), tile.count);
      for (Index i = 0; i < tile.count; ++i) {
        finish_row(call_, block, tile.positions[i], value_rows_[i], tile.peak[i], tile.total[i]);
      }
    }
  }
};

// One query, with its channels in the lanes: decoding, and keys that are listed per query.
class RowAttention {
  const Arguments& call_;
  Buffer query_, sums_, converted_;
  const float* rows_[kTile];
  float scores_[kTile], bias_[kTile];

  // Points `rows_` at the keys or values, in place if they are floats in whole vectors.
  void locate(const Rows source, const KeyTile& keys) {
    const bool in_place = source.is_whole_vectors();
    for (Index j = 0; j < keys.count; ++j) {
      if (!in_place) source.read(keys.positions[j], converted_[j]);
      rows_[j] =
          in_place ? reinterpret_cast<float*>(source.address(keys.positions[j])) : converted_[j];
    }
    std::fill(rows_ + keys.count, rows_ + whole_vectors(keys.count), rows_[0]);
  }

  // Fills `scores_`, and returns the largest.
  float score(const KeyTile& keys, int32_t position) {
    if (call_.mask) keys.read_mask(position, 0, keys.count, bias_);
    const SoftmaxCall::Span reach = call_.reach(position);
    const Vec forbidden = splat(-kInfinity);
    Vec peak = forbidden;
    for (Index j = 0; j < keys.count; j += kLanes) {
      Vec dots[kLanes] = {};
      for (Index e = 0; e < call_.width(); e += kLanes) {
        const Vec query = load(query_.data + e);
        FT_UNROLL for (int i = 0; i < kLanes; ++i) dots[i] += query * load(rows_[j + i] + e);
      }
      Vec score = sum_each(dots) * float(call_.scale);
      if (call_.mask) score = load(bias_ + j) == forbidden ? forbidden : score + load(bias_ + j);
      const Ints at = load<Ints>(keys.positions + j);
      score = at == position ? score + float(call_.self_bias) : score;
      score = at < int32_t(reach.first) ? forbidden : score;
      score = at > int32_t(reach.last) ? forbidden : score;
      score = lane_numbers() < int32_t(keys.count - j) ? score : forbidden;
      store(scores_ + j, score);
      peak = max(score, peak);
    }
    return largest(peak);
  }

  template <int Vectors>
  FT_INLINE void add_values(Index& column, Index keys, Vec shrink) {
    for (; column + Vectors * kLanes <= whole_vectors(call_.value_width());
         column += Vectors * kLanes) {
      Vec sums[Vectors] = {};
      for (Index j = 0; j < keys; ++j) {
        FT_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[v] += scores_[j] * load(rows_[j] + column + v * kLanes);
        }
      }
      FT_UNROLL for (int v = 0; v < Vectors; ++v) {
        float* target = sums_.data + column + v * kLanes;
        store(target, load(target) * shrink + sums[v]);
      }
    }
    if constexpr (Vectors > 1) add_values<Vectors / 2>(column, keys, shrink);
  }

  void attend(const QueryBlock& block, int32_t position) {
    const Dropout dropout(call_, block);
    const Index key_head = call_.key_head(block.h);
    Rows::of_head(call_.q, block.n, block.h).read(position, query_.data);
    sums_.clear();
    Vec peak = splat(-kInfinity), total{};
    for (KeyTile keys(call_, block); keys.next();) {
      locate(Rows::of_head(call_.k, block.n, key_head), keys);
      const Vec earlier = peak;
      peak = max(splat(score(keys, position)), peak);
      const Vec shift = shift_for(peak), shrink = exp(earlier - shift);
      total *= shrink;
      for (Index j = 0; j < keys.count; j += kLanes) {
        Vec weight = exp(load(scores_ + j) - shift);
        total += weight;
        if (dropout) {
          const Bits columns = dropout.column_seed(load<Bits>(keys.positions + j));
          weight = dropout.kept(dropout.row_seed<uint32_t>(position) ^ columns) ? weight : Vec{};
        }
        store(scores_ + j, weight);
      }
      locate(Rows::of_head(call_.v, block.n, key_head), keys);
      Index column = 0;
      add_values<4>(column, keys.count, shrink);
    }
    finish_row(call_, block, position, sums_.data, peak[0], sum(total));
  }

 public:
  explicit RowAttention(const Arguments& call)
      : call_(call),
        query_(1, call.width()),
        sums_(1, call.value_width()),
        converted_(kTile, std::max(call.width(), call.value_width())) {}

  void run(const QueryBlock& block) {
    for (Index i = 0; i < block.count; ++i) attend(block, block.position(i));
  }
};

void softmax(const Arguments& call) {
  const Index heads = call.batch() * call.heads();
  if (!heads || !call.length()) return;
  prepare_output(call.output);
  const Index threads = threads_for(call.work(), call.threads);
  const Schedule schedule(call, kLargestBlock, threads == 1 ? 1 : ceil_div(8 * threads, heads));
  run_tasks(heads * schedule.parts(), threads, [&] {
    return
        [&, tiled = TiledAttention(call), rows = RowAttention(call),
         blocks = std::vector<QueryBlock>(), order = std::vector<int32_t>()](Index task) mutable {
          const Index head = task / schedule.parts();
          schedule.list(head / call.heads(), head % call.heads(), task % schedule.parts(), blocks,
                        order);
          for (const QueryBlock& block : blocks) {
            block.count <= kFewQueries ? rows.run(block) : tiled.run(block);
          }
        };
  });
}

}  // namespace

FT_KERNEL(softmax)
