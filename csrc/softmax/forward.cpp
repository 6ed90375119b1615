// Softmax attention in one pass over the keys, with a running maximum and sum per query.
#include <optional>

#include "core/matrix_unit.h"
#include "softmax/results.h"
#include "softmax/rows.h"
#include "softmax/short.h"
#include "softmax/sweep.h"

namespace {

// Pairs round the weights. The wide output also needs what that takes from them.
bool keeps_remainders(const SoftmaxForward& call) { return call.paired && call.wide_output; }

// Many queries, one per lane.
class TiledAttention {
  struct Tile : QueryTile {
    Buffer sums, remainders;  // D x kTile
    ByteQueries rounded;
    float peak[kTile], total[kTile];
    explicit Tile(const SoftmaxForward& call)
        : QueryTile(call),
          sums(whole_vectors(call.value_width()), kTile),
          remainders(keeps_remainders(call) ? whole_vectors(call.value_width()) : 0, kTile),
          rounded(call) {}
  };

  const SoftmaxForward& call_;
  std::vector<Tile> tiles_;
  Buffer key_rows_, value_rows_, remainders_, wide_rows_;
  Buffer value_columns_;  // For the matrix unit, which cannot read a factor transposed.
  Scores scores_;
  std::optional<MatrixUnit> unit_;
  std::optional<ByteProducts> bytes_;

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

  FT_INLINE void add_values(Matrix sums, Matrix weights, const Patch& patch, const float* shrink) {
    if (bytes_) return bytes_->add_lanes(sums, weights, patch, shrink);
    const Index per_row = call_.paired ? 2 : 1;
    if (call_.paired) pair_rows(weights, patch.keys, patch.lanes);
    const Index first = patch.key / per_row;
    const Left values =
        unit_ ? plain(value_columns_.from(0, first)) : transposed(value_rows_.from(first, 0));
    const Product product{sums.from(0, patch.lane),
                          {Onto::kScaleColumns, shrink + patch.lane},
                          values.in_pairs(call_.paired),
                          weights,
                          {call_.value_width(), patch.lanes, ceil_div(patch.keys, per_row)}};
    unit_ ? MatrixUnit::multiply(product) : multiply(product);
  }

  void absorb(Tile& tile, const KeyTile& keys, const Patch& patch, const Dropout& dropout) {
    const auto in_bytes = [&] { bytes_->score_lanes(scores_, tile.rounded, patch); };
    const bool is_allowed = bytes_ ? scores_.compute_by(in_bytes, tile, keys, patch)
                                   : scores_.compute(tile, keys, key_rows_, patch);
    if (!is_allowed) return;
    float shrink[kTile];
    const Index end = patch.lane + patch.lanes;
    Index lane = patch.lane;
    for (; lane + 2 * kLanes <= end; lane += 2 * kLanes) {
      exponentiate<2>(tile, lane, patch.keys, shrink);
    }
    if (lane < end) exponentiate<1>(tile, lane, patch.keys, shrink);
    if (dropout) drop(dropout, tile, keys, patch);
    const Matrix weights = scores_.from(0, patch.lane);
    if (keeps_remainders(call_)) {
      fill(remainders_, patch.keys, patch.lanes, [weights](Index j, Index i) {
        return load(weights[j] + i) - (Vec)rounded_for_pair(load(weights[j] + i));
      });
      add_values(tile.remainders, remainders_, patch, shrink);
    }
    add_values(tile.sums, weights, patch, shrink);
  }

 public:
  explicit TiledAttention(const SoftmaxForward& call)
      : call_(call),
        key_rows_(kTile, call.width()),
        value_rows_(kTile, call.value_width()),
        remainders_(keeps_remainders(call) ? kTile : 0, kTile),
        wide_rows_(keeps_remainders(call) ? kTile : 0, call.value_width()),
        value_columns_(call.on_matrix_unit ? whole_vectors(call.value_width()) : 0, kTile / 2),
        scores_(call) {
    if (call.on_matrix_unit) unit_.emplace();
    if (call.int8) bytes_.emplace(call);
  }

  void run(const QueryBlock& block, const QueryBlock* next, RunningSums* running) {
    const Dropout dropout(call_, block.n, block.h);
    if (bytes_) bytes_->find_centre(block);
    const auto open = [&](Tile& tile, Index number) {
      tile.read(call_, block, number, key_rows_);
      if (bytes_) {
        bytes_->round(tile.rounded, key_rows_, tile.count);
        bytes_->transpose(tile.rounded, tile.count);
      }
      fill(tile.sums, call_.value_width(), tile.count, [](Index, Index) { return Vec{}; });
      tile.remainders.clear();
      std::fill_n(tile.peak, kTile, -kInfinity);
      std::fill_n(tile.total, kTile, 0.f);
    };
    const auto meet = [&](const KeyTile& keys, Tile* tile, const Tile* end) {
      // Only allowed scores keep the NaN.
      bytes_ ? bytes_->read_for_lanes(keys) : keys.read(key_rows_, value_rows_, kNan);
      if (call_.paired) pair_rows(value_rows_, keys.count, call_.value_width());
      if (unit_)
        transpose(value_columns_, value_rows_, ceil_div(keys.count, 2), call_.value_width());
      for (; tile < end; ++tile) {
        tile->for_each_patch(keys,
                             [&](const Patch& patch) { absorb(*tile, keys, patch, dropout); });
      }
    };
    const auto close = [&](const Tile& tile) {
      transpose(value_rows_, tile.sums, call_.value_width(), tile.count);
      if (running)
        return running->add(tile.positions, tile.count, value_rows_, tile.peak, tile.total);
      if (keeps_remainders(call_)) {
        fill(tile.sums, call_.value_width(), tile.count, [&](Index d, Index i) {
          return load(tile.sums[d] + i) + load(tile.remainders[d] + i);
        });
        transpose(wide_rows_, tile.sums, call_.value_width(), tile.count);
      }
      const Matrix sums = value_rows_, wide = keeps_remainders(call_) ? wide_rows_ : value_rows_;
      const HeadResults results(call_, block.n, block.h);
      for (Index i = 0; i < tile.count; ++i) {
        results.write(tile.positions[i], sums[i], wide[i], tile.peak[i], tile.total[i]);
      }
    };
    sweep(call_, block, next, tiles_, {{&call_.k, &call_.v}, {&call_.q}, {&call_.output}}, open,
          meet, close);
  }
};

// Gives each block to the kernel that suits its size, and sets up only those that it needs.
class Attention {
  const SoftmaxForward& call_;
  const Index few_;
  const bool may_be_short_ = ShortAttention::suits(call_);
  std::optional<TiledAttention> tiled_;
  std::optional<ShortAttention> short_;
  std::optional<RowAttention> rows_;

 public:
  Attention(const SoftmaxForward& call, Index few) : call_(call), few_(few) {}

  void operator()(const QueryBlock& block, const QueryBlock* next, RunningSums* running = nullptr) {
    const Span keys = may_be_short_ ? ShortAttention::keys_for(call_, block) : Span{0, -1};
    if (keys.size()) return (short_ ? *short_ : short_.emplace(call_)).run(block, keys, next);
    if (block.count > few_)
      return (tiled_ ? *tiled_ : tiled_.emplace(call_)).run(block, next, running);
    if (!rows_) rows_.emplace(call_, few_);
    rows_->open(block, 1, 0, block.count);
    rows_->meet({call_, block});
    rows_->close(running);
  }
};

// For queries with several groups each. A task is a run of one head's queries.
void attend_by_groups(const SoftmaxForward& call, Index few) {
  const Index heads = call.batch() * call.heads(), threads = threads_for(call.work(), call.threads);
  const Schedule schedule(call, kTile, ceil_div(4, heads));  // The same for any number of threads.
  run_tasks(heads * schedule.parts(), threads, [&] {
    return [&, attention = Attention(call, few), running = RunningSums(call),
            blocks = Blocks()](Index task) mutable {
      const Index head = task / schedule.parts(), part = task % schedule.parts();
      const Index n = head / call.heads(), h = head % call.heads();
      running.start(schedule.queries(part));
      blocks.for_each(schedule, n, h, part, [&](const QueryBlock& block, const QueryBlock* next) {
        attention(block, next, &running);
      });
      running.finish(HeadResults(call, n, h));
    };
  });
}

}  // namespace

void softmax(const SoftmaxForward& call) {
  if (!call.batch() || !call.length()) return;
  prepare_output(call.output);
  if (call.wide_output) prepare_output(call.wide_output);
  const Index few = call.magnifies() ? 0 : kFewQueries;
  const bool is_tiny = call.length() > 1 && call.keys() <= kTile && ShortAttention::suits(call);
  if (call.length() <= few && !is_tiny && !call.cu_seqlens && !call.indices) return decode(call);
  if (call.groups_each()) return attend_by_groups(call, few);
  for_all_blocks(call, [&] { return Attention(call, few); });
}

FT_KERNEL(softmax)
