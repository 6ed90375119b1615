// Gradients of softmax attention. The weights P are computed again from each row's peak and sum:
//   dV = P^T dY,   dS = P * (dY V^T - rowsum(dY * Y)),   dQ = dS K,   dK = dS^T Q.
#include <numeric>

#include "softmax_sweep.h"

namespace {

struct Arguments : SoftmaxCall {
  Tensor output, peak, total, d_output;
  Tensor dq;
  Tensor dk, dv;  // Float32.
  // Float32 zeros, expanded like the mask. If tasks share entries, each thread has its own copy.
  Tensor d_mask;
  Index d_mask_copy_stride;
};

// Where a task sums the gradients of its keys and values.
struct KeySums {
  Rows dk, dv;
  Index first;  // The position of their row 0.
};

class Gradients {
  struct Tile : QueryTile {
    Buffer rows, dy, dy_transposed, dq_transposed;
    float peak[kTile], inverse_total[kTile], baseline[kTile];
    explicit Tile(const SoftmaxCall& call)
        : QueryTile(call),
          rows(kTile, call.width()),
          dy(kTile, call.value_width()),
          dy_transposed(whole_vectors(call.value_width()), kTile),
          dq_transposed(whole_vectors(call.width()), kTile) {}
  };

  const Arguments& call_;
  std::vector<Tile> tiles_;
  Buffer key_rows_, value_rows_, dk_, dv_, d_scores_;
  Scores weights_;

  void read(Tile& tile, const QueryBlock& block, Index number) {
    tile.read(call_, block, number, tile.rows);
    tile.dq_transposed.clear();
    const Rows dy = Rows::of_head(call_.d_output, block.n, block.h);
    const Rows y = Rows::of_head(call_.output, block.n, block.h);
    for (float* row : {tile.peak, tile.inverse_total, tile.baseline}) std::fill_n(row, kTile, 0.f);
    for (Index i = 0; i < tile.count; ++i) {
      const Index position = tile.positions[i];
      dy.read(position, tile.dy[i]);
      y.read(position, value_rows_[0]);
      tile.baseline[i] = sum(products(tile.dy[i], value_rows_[0], y.width));
      tile.peak[i] = call_.peak.at<float>(block.n, block.h, position);
      const float total = call_.total.at<float>(block.n, block.h, position);
      tile.inverse_total[i] = total == 0 ? 0 : 1 / total;
    }
    transpose(tile.dy_transposed, tile.dy, tile.count, dy.width);
  }

  // Scores become the weights after dropout, and dY V^T becomes dS.
  template <bool Drops>
  void differentiate(const Tile& tile, const KeyTile& keys, const Patch patch,
                     const Dropout dropout) {
    uint32_t columns[kTile];
    for (Index j = 0; Drops && j < patch.keys; ++j) {
      columns[j] = dropout.column_seed<uint32_t>(keys.positions[patch.key + j]);
    }
    const Matrix weights = weights_, d_scores = d_scores_;
    const Vec gain = splat(call_.dropout_gain);
    for (Index lane = patch.lane; lane < patch.lane + patch.lanes; lane += kLanes) {
      const Vec peak = load(tile.peak + lane), inverse = load(tile.inverse_total + lane);
      const Vec baseline = load(tile.baseline + lane);
      const Bits rows = dropout.row_seed(load<Bits>(tile.positions + lane));
      for (Index j = 0; j < patch.keys; ++j) {
        // The forward pass may have summed this score in another order, and so rounded it lower.
        const Vec excess = -max(Vec{}, peak - load(weights[j] + lane));
        Vec weight = exp(excess) * inverse, factor = splat(1);
        if constexpr (Drops) factor = dropout.kept(rows ^ columns[j]) ? gain : Vec{};
        store(d_scores[j] + lane, weight * (load(d_scores[j] + lane) * factor - baseline));
        store(weights[j] + lane, weight * factor);
      }
    }
  }

  void absorb(Tile& tile, const KeyTile& keys, const Patch& patch, const Dropout& dropout,
              const Rows& d_mask) {
    if (!weights_.compute(tile, keys, key_rows_, patch)) return;
    const Index width = call_.width(), value_width = call_.value_width();
    const Index queries = std::min(patch.lanes, tile.count - patch.lane);
    const Matrix d_scores = d_scores_.from(0, patch.lane);
    matmul(d_scores, kOverwrite, plain(value_rows_.from(patch.key, 0)),
           tile.dy_transposed.from(0, patch.lane), {patch.keys, patch.lanes, value_width});
    dropout ? differentiate<true>(tile, keys, patch, dropout)
            : differentiate<false>(tile, keys, patch, dropout);
    matmul(dv_.from(patch.key, 0), kAdd, plain(weights_.from(0, patch.lane)),
           tile.dy.from(patch.lane, 0), {patch.keys, value_width, queries});
    matmul(dk_.from(patch.key, 0), kAdd, plain(d_scores), tile.rows.from(patch.lane, 0),
           {patch.keys, width, queries});
    matmul(tile.dq_transposed.from(0, patch.lane), kAdd, transposed(key_rows_.from(patch.key, 0)),
           d_scores, {width, patch.lanes, patch.keys});
    for (Index i = 0; call_.d_mask && i < queries; ++i) {
      char* row = d_mask.address(tile.positions[patch.lane + i]);
      for (Index j = 0; j < patch.keys; ++j) {
        char* entry = row + keys.positions[patch.key + j] * d_mask.column_bytes;
        *reinterpret_cast<float*>(entry) += d_scores[j][i];
      }
    }
  }

 public:
  explicit Gradients(const Arguments& call)
      : call_(call),
        key_rows_(kTile, call.width()),
        value_rows_(kTile, call.value_width()),
        dk_(kTile, call.width()),
        dv_(kTile, call.value_width()),
        d_scores_(kTile, kTile),
        weights_(call) {}

  void run(const QueryBlock& block, const QueryBlock* next, const KeySums& sums, Index mask_copy) {
    const Dropout dropout(call_, block);
    Rows d_mask = Rows::of_matrix(call_.d_mask, block.n, block.h);
    d_mask.data += mask_copy * call_.d_mask_copy_stride * sizeof(float);
    const auto open = [&](Tile& tile, Index number) { read(tile, block, number); };
    const auto meet = [&](const KeyTile& keys, Tile* tile, const Tile* end) {
      keys.read_keys(key_rows_);
      keys.read_values(value_rows_);
      dk_.clear(keys.count);
      dv_.clear(keys.count);
      for (; tile < end; ++tile) {
        tile->for_each_patch(
            keys, [&](const Patch& patch) { absorb(*tile, keys, patch, dropout, d_mask); });
      }
      for (Index j = 0; j < keys.count; ++j) {
        sums.dk.add(keys.positions[j] - sums.first, dk_[j]);
        sums.dv.add(keys.positions[j] - sums.first, dv_[j]);
      }
    };
    const auto close = [&](const Tile& tile) {
      const Rows dq = Rows::of_head(call_.dq, block.n, block.h);
      transpose(key_rows_, tile.dq_transposed, dq.width, tile.count);
      for (Index i = 0; i < tile.count; ++i) dq.write(tile.positions[i], key_rows_[i], call_.scale);
    };
    sweep(call_, block, next, tiles_,
          {{&call_.k, &call_.v, &call_.dk, &call_.dv},
           {&call_.q, &call_.d_output, &call_.output},
           {&call_.dq}},
          open, meet, close);
  }
};

// The sums of a part other than the first, which alone may write to the result while others run.
struct SpareSums {
  Buffer dk, dv;
  SoftmaxCall::Span keys;

  SpareSums(const SoftmaxCall& call, SoftmaxCall::Span span)
      : dk(std::max<Index>(span.last - span.first + 1, 0), call.width()),
        dv(std::max<Index>(span.last - span.first + 1, 0), call.value_width()),
        keys(span) {
    dk.clear();
    dv.clear();
  }
};

void softmax_backward(const Arguments& call) {
  const Index key_heads = call.k.size[2], units = call.batch() * key_heads;
  const Index threads = threads_for(3 * call.work(), call.threads);
  prepare_output(call.dq);
  fill_with_zeros(call.dk, threads);
  fill_with_zeros(call.dv, threads);
  if (!units || !call.length()) return;
  const Schedule schedule(call, kLargestBlock,
                          units >= 3 * threads ? 1 : threads / std::gcd(units, threads));
  const Index parts = schedule.parts(), jobs = units * parts, group = call.heads() / key_heads;
  std::vector<std::unique_ptr<SpareSums>> spares(parts > 1 ? jobs : 0);
  const auto result_sums = [&](Index unit) {
    const Index n = unit / key_heads, g = unit % key_heads;
    return KeySums{Rows::of_head(call.dk, n, g), Rows::of_head(call.dv, n, g), 0};
  };

  // With copies of the mask's gradient, a task is a fixed share of the jobs and owns one copy.
  const Index tasks = call.d_mask_copy_stride ? std::min(threads, jobs) : jobs;
  run_tasks(tasks, threads, [&] {
    return [&, gradients = Gradients(call), blocks = Blocks()](Index task) mutable {
      for (Index job = task; job < jobs; job += tasks) {
        const Index unit = job / parts, part = job % parts;
        KeySums sums = result_sums(unit);
        if (part) {
          const auto& spare = spares[job] =
              std::make_unique<SpareSums>(call, schedule.keys_of(part));
          sums = {Rows::of_buffer(spare->dk, call.width()),
                  Rows::of_buffer(spare->dv, call.value_width()), spare->keys.first};
        }
        for (Index member = 0; member < group; ++member) {
          blocks.for_each(schedule, unit / key_heads, unit % key_heads * group + member, part,
                          [&](const QueryBlock& block, const QueryBlock* next) {
                            gradients.run(block, next, sums, task);
                          });
        }
      }
    };
  });

  run_tasks(parts > 1 ? units : 0, threads, [&] {
    return [&](Index unit) {
      const KeySums sums = result_sums(unit);
      for (Index part = 1; part < parts; ++part) {
        const SpareSums& spare = *spares[unit * parts + part];
        for (Index j = spare.keys.first; j <= spare.keys.last; ++j) {
          sums.dk.add(j, spare.dk[j - spare.keys.first]);
          sums.dv.add(j, spare.dv[j - spare.keys.first]);
        }
      }
    };
  });
}

}  // namespace

FT_KERNEL(softmax_backward)
