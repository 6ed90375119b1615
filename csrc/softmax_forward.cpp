// Softmax attention in one pass over the keys, with a running maximum and sum per query.
#include "softmax_sweep.h"

namespace {

// Up to this many queries are faster one by one than in a vector that is mostly empty.
constexpr Index kFewQueries = kLanes / 4;

// What to subtract before exp. A row that has met no key yet has the peak -inf.
FT_INLINE Vec shift_for(Vec peak) { return peak == splat(-kInfinity) ? Vec{} : peak; }

void finish_rows(const SoftmaxForward& call, const QueryBlock& block, Index count,
                 const int32_t* positions, Matrix sums, const float* peaks, const float* totals) {
  const Rows output = Rows::of_head(call.output, block.n, block.h);
  float *peak = &call.peak.at<float>(block.n, block.h),
        *total = &call.total.at<float>(block.n, block.h);
  const float gain = call.dropout_gain;
  for (Index i = 0; i < count; ++i) {
    output.write(positions[i], sums[i], totals[i] == 0 ? 0 : gain / totals[i]);
    peak[positions[i]] = peaks[i] == -kInfinity ? 0 : peaks[i];
    total[positions[i]] = totals[i];
  }
}

// Many queries, one per lane.
class TiledAttention {
  struct Tile : QueryTile {
    Buffer sums;  // D x kTile
    float peak[kTile], total[kTile];
    explicit Tile(const SoftmaxCall& call)
        : QueryTile(call), sums(whole_vectors(call.value_width()), kTile) {}
  };

  const SoftmaxForward& call_;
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
    const Matrix weights = scores_.from(0, patch.lane);
    const Index per_row = call_.paired ? 2 : 1;
    if (call_.paired) pair_rows(weights, patch.keys, patch.lanes);
    matmul(tile.sums.from(0, patch.lane), {Onto::kScaleColumns, shrink + patch.lane},
           transposed(value_rows_.from(patch.key / per_row, 0)).in_pairs(call_.paired), weights,
           {call_.value_width(), patch.lanes, ceil_div(patch.keys, per_row)});
  }

 public:
  explicit TiledAttention(const SoftmaxForward& call)
      : call_(call),
        key_rows_(kTile, call.width()),
        value_rows_(kTile, call.value_width()),
        scores_(call) {}

  void run(const QueryBlock& block, const QueryBlock* next) {
    const Dropout dropout(call_, block);
    const auto open = [&](Tile& tile, Index number) {
      tile.read(call_, block, number, key_rows_);
      tile.sums.clear();
      std::fill_n(tile.peak, kTile, -kInfinity);
      std::fill_n(tile.total, kTile, 0.f);
    };
    const auto meet = [&](const KeyTile& keys, Tile* tile, const Tile* end) {
      keys.read_keys(key_rows_);
      keys.read_values(value_rows_);
      for (; tile < end; ++tile) {
        tile->for_each_patch(keys,
                             [&](const Patch& patch) { absorb(*tile, keys, patch, dropout); });
      }
    };
    const auto close = [&](const Tile& tile) {
      transpose(value_rows_, tile.sums, call_.value_width(), tile.count);
      finish_rows(call_, block, tile.count, tile.positions, value_rows_, tile.peak, tile.total);
    };
    sweep(call_, block, next, tiles_, {{&call_.k, &call_.v}, {&call_.q}, {&call_.output}}, open,
          meet, close);
  }
};

// One query, with its channels in the lanes: decoding, and keys that are listed per query.
class RowAttention {
  const SoftmaxForward& call_;
  Buffer query_, sums_, converted_;
  const float* rows_[kTile];
  float scores_[kTile], bias_[kTile];

  // Points `rows_` at the keys or values, in place if they are floats in whole vectors.
  void locate(const Rows source, const KeyTile& keys) {
    const bool in_place = source.is_whole_vectors();
    for (Index j = 0; j < keys.count; ++j) {
      if (!in_place) source.read(keys.positions[j], converted_[j]);
      rows_[j] = in_place ? source.in_place(keys.positions[j]).data : converted_[j];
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
    const float row_peak = peak[0], row_total = sum(total);
    finish_rows(call_, block, 1, &position, sums_, &row_peak, &row_total);
  }

 public:
  explicit RowAttention(const SoftmaxForward& call)
      : call_(call),
        query_(1, call.width()),
        sums_(1, call.value_width()),
        converted_(kTile, std::max(call.width(), call.value_width())) {}

  void run(const QueryBlock& block) {
    for (Index i = 0; i < block.count; ++i) attend(block, block.position(i));
  }
};

}  // namespace

void softmax(const SoftmaxForward& call) {
  prepare_output(call.output);
  for_all_blocks(call, [&] {
    return [tiled = TiledAttention(call), rows = RowAttention(call)](
               const QueryBlock& block, const QueryBlock* next) mutable {
      block.count <= kFewQueries ? rows.run(block) : tiled.run(block, next);
    };
  });
}

FT_KERNEL(softmax)
