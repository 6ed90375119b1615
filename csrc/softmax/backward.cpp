// Gradients of softmax attention. The weights P are computed again from each row's peak and sum:
//   dV = P^T dY,   dS = P * (dY V^T - rowsum(dY * Y) + d_lse),   dQ = dS K,   dK = dS^T Q.
#include <cmath>

#include "softmax/sweep.h"
#include "softmax/turns.h"

namespace {

struct Arguments : SoftmaxCall {
  FT_MORE_FIELDS(SoftmaxCall,
  Tensor output;  // Float32, or the rows of dS would not sum to zero.
  Tensor peak, total, d_output;
  Tensor d_lse;  // Optional, as are the last two.
  Tensor dq;  // Float32 zeros if each query has several groups.
  Tensor dk, dv;   // Float32.
  Tensor d_mask;   // Float32 zeros, expanded like the mask.
  Tensor d_sinks;  // (N,H,L): what each query adds to it.
  )
};

class Gradients {
  struct Tile : QueryTile {
    Buffer rows, dy, dy_transposed, dq_transposed;
    float peak[kTile], inverse_total[kTile], baseline[kTile], d_lse[kTile];
    bool idle = false;  // Whether all its queries are.
    explicit Tile(const SoftmaxCall& call)
        : QueryTile(call),
          rows(kTile, call.width()),
          dy(kTile, call.value_width()),
          dy_transposed(whole_vectors(call.value_width()), kTile),
          dq_transposed(whole_vectors(call.width()), kTile) {}
  };

  const Arguments& call_;
  std::vector<Tile> tiles_;
  Buffer key_rows_, value_rows_, dk_, dv_, d_scores_, cap_slopes_, d_mask_rows_;
  Scores weights_;
  const Turns::Job* job_ = nullptr;  // If other threads add to the same sums.

  void read(Tile& tile, const QueryBlock& block, Index number) {
    tile.read(call_, block, number, tile.rows);
    fill(tile.dq_transposed, call_.width(), tile.count, [](Index, Index) { return Vec{}; });
    const Rows dy = Rows::of_head(call_.d_output, block.n, block.h);
    const Rows y = Rows::of_head(call_.output, block.n, block.h);
    for (float* row : {tile.peak, tile.inverse_total, tile.baseline, tile.d_lse}) {
      std::fill_n(row, kTile, 0.f);
    }
    tile.idle = true;
    for (Index i = 0; i < tile.count; ++i) {
      const Index position = tile.positions[i];
      dy.read(position, tile.dy[i]);
      y.read(position, value_rows_[0]);
      tile.baseline[i] = sum(products(tile.dy[i], value_rows_[0], y.width));
      tile.peak[i] = call_.peak.at<float>(block.n, block.h, position);
      const float total = call_.total.at<float>(block.n, block.h, position);
      tile.inverse_total[i] = 1 / total;
      if (call_.d_lse) tile.d_lse[i] = call_.d_lse.at<float>(block.n, position, block.h);
      const float outflow = tile.d_lse[i] - tile.baseline[i];
      // A query without keys or without a gradient is padding, whatever it holds. Under a mask, a
      // NaN goes through the weights alone, so that it reaches only the keys that are allowed.
      const bool idle = total == 0 || (tile.d_lse[i] == 0 && is_zero(tile.dy[i], dy.width));
      const bool lost = call_.mask && !(std::isfinite(outflow) && std::isfinite(total));
      tile.idle &= idle;
      if (call_.d_sinks) {
        const float weight = std::exp(call_.sinks.at<float>(block.h) - tile.peak[i]) / total;
        call_.d_sinks.at<float>(block.n, block.h, position) = idle ? 0 : weight * outflow;
      }
      if (!idle && !lost) continue;
      tile.inverse_total[i] = idle ? 0 : kNan;
      tile.baseline[i] = tile.peak[i] = tile.d_lse[i] = 0;
      std::fill_n(tile.dy[i], dy.width, 0.f);
      for (Index e = 0; e < call_.width(); ++e) tile.rows[i][e] = tile.transposed[e][i] = 0;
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
      const Vec baseline = load(tile.baseline + lane), d_lse = load(tile.d_lse + lane);
      const Bits rows = dropout.row_seed(load<Bits>(tile.positions + lane));
      for (Index j = 0; j < patch.keys; ++j) {
        // The forward pass may have summed this score in another order, and so rounded it lower.
        const Vec score = load(weights[j] + lane), excess = -max(Vec{}, peak - score);
        Vec weight = score == -kInfinity ? Vec{} : exp(excess) * inverse, factor = splat(1);
        if constexpr (Drops) factor = dropout.kept(rows ^ columns[j]) ? gain : Vec{};
        // A weight of 1 cannot move. Its difference is rounding error, which the scale multiplies.
        const Vec slope = weight == 1 ? Vec{} : weight;
        const Vec d_score = slope * (load(d_scores[j] + lane) * factor - baseline) + weight * d_lse;
        store(d_scores[j] + lane, score == -kInfinity ? Vec{} : d_score);
        store(weights[j] + lane, weight * factor);
      }
    }
  }

  void wait_for_turn(const KeyTile& keys) const {
    if (job_) job_->wait_for(keys.positions[keys.count - 1] + 1);
  }

  void add_to_d_mask(const Tile& tile, const KeyTile& keys, const Patch& patch, Index queries) {
    const Rows d_mask = Rows::of_matrix(call_.d_mask, keys.block().n, keys.block().h);
    const int32_t *rows = tile.positions + patch.lane, *columns = keys.positions + patch.key;
    const bool adjacent = d_mask.column_bytes == sizeof(float) &&
                          keys.is_consecutive(patch.key, patch.key + patch.keys);
    transpose(d_mask_rows_, d_scores_.from(0, patch.lane), patch.keys, queries);
    // If all the keys share an entry, being past some of them is not enough.
    job_ && !d_mask.column_bytes ? job_->wait_for(Turns::kEnd) : wait_for_turn(keys);
    for (Index i = 0; i < queries; ++i) {
      if (adjacent) d_mask.columns(columns[0], patch.keys).add(rows[i], d_mask_rows_[i]);
      for (Index j = 0; !adjacent && j < patch.keys; ++j) {
        char* entry = d_mask.address(rows[i]) + columns[j] * d_mask.column_bytes;
        *reinterpret_cast<float*>(entry) += d_mask_rows_[i][j];
      }
    }
  }

  void absorb(Tile& tile, const KeyTile& keys, const Patch& patch, const Dropout& dropout) {
    if (tile.idle || !weights_.compute(tile, keys, key_rows_, patch, cap_slopes_)) return;
    const Index width = call_.width(), value_width = call_.value_width();
    const Index queries = std::min(patch.lanes, tile.count - patch.lane);
    const Matrix d_scores = d_scores_.from(0, patch.lane);
    matmul(d_scores, kOverwrite, plain(value_rows_.from(patch.key, 0)),
           tile.dy_transposed.from(0, patch.lane), {patch.keys, patch.lanes, value_width});
    dropout ? differentiate<true>(tile, keys, patch, dropout)
            : differentiate<false>(tile, keys, patch, dropout);
    if (call_.d_mask) add_to_d_mask(tile, keys, patch, queries);
    if (call_.softcap) {
      const Matrix slopes = cap_slopes_.from(0, patch.lane);
      fill(d_scores, patch.keys, patch.lanes, [=](Index j, Index i) {
        const Vec d_score = load(d_scores[j] + i);
        return d_score == 0 ? d_score : d_score * load(slopes[j] + i);  // A hidden one may be NaN.
      });
    }
    matmul(dv_.from(patch.key, 0), kAdd, plain(weights_.from(0, patch.lane)),
           tile.dy.from(patch.lane, 0), {patch.keys, value_width, queries});
    matmul(dk_.from(patch.key, 0), kAdd, plain(d_scores), tile.rows.from(patch.lane, 0),
           {patch.keys, width, queries});
    matmul(tile.dq_transposed.from(0, patch.lane), kAdd, transposed(key_rows_.from(patch.key, 0)),
           d_scores, {width, patch.lanes, patch.keys});
  }

 public:
  explicit Gradients(const Arguments& call)
      : call_(call),
        key_rows_(kTile, call.width()),
        value_rows_(kTile, call.value_width()),
        dk_(kTile, call.width()),
        dv_(kTile, call.value_width()),
        d_scores_(kTile, kTile),
        cap_slopes_(call.softcap ? kTile : 0, kTile),
        d_mask_rows_(call.d_mask ? kTile : 0, kTile),
        weights_(call) {}

  void operator()(const QueryBlock& block, const QueryBlock* next,
                  const Turns::Job* job = nullptr) {
    job_ = job;
    if (job) job->move_to(block.reach(call_).first);
    const Dropout dropout(call_, block.n, block.h);
    const auto open = [&](Tile& tile, Index number) { read(tile, block, number); };
    const auto meet = [&](const KeyTile& keys, Tile* tile, const Tile* end) {
      if (job) job->move_to(keys.positions[0]);
      keys.read(key_rows_, value_rows_, 0);  // Whoever saw a NaN has it in their total.
      dk_.clear(keys.count);
      dv_.clear(keys.count);
      for (; tile < end; ++tile) {
        tile->for_each_patch(keys,
                             [&](const Patch& patch) { absorb(*tile, keys, patch, dropout); });
      }
      const Rows dk = keys.rows_of(call_.dk), dv = keys.rows_of(call_.dv);
      wait_for_turn(keys);
      for (Index j = 0; j < keys.count; ++j) {
        dk.add(keys.positions[j], dk_[j]);
        dv.add(keys.positions[j], dv_[j]);
      }
      if (job) job->move_to(keys.positions[keys.count - 1] + 1);
    };
    const auto close = [&](const Tile& tile) {
      const Rows dq = Rows::of_head(call_.dq, block.n, block.h);
      transpose(key_rows_, tile.dq_transposed, dq.width, tile.count);
      const bool adds = call_.groups_each();
      for (Index i = 0; i < tile.count; ++i) {
        (adds ? Rows::of_buffer(key_rows_, dq.width) : dq)
            .write(adds ? i : tile.positions[i], key_rows_[i], call_.scale);
        if (adds) dq.add(tile.positions[i], key_rows_[i]);
      }
    };
    sweep(call_, block, next, tiles_,
          {{&call_.k, &call_.v, &call_.dk, &call_.dv},
           {&call_.q, &call_.d_output, &call_.output},
           {&call_.dq}},
          open, meet, close);
  }
};

// The heads that add to the same sums form a chain: those of a key head, and any that share the
// gradient of a mask.
struct Chains {
  Index samples, heads;  // In each.
  Index per_sample, count;

  explicit Chains(const Arguments& call)
      : samples(call.d_mask && !call.d_mask.stride[0] ? call.batch() : 1),
        heads(call.d_mask && !call.d_mask.stride[1] ? call.heads() : call.group()),
        per_sample(call.heads() / heads),
        count(call.batch() / samples * per_sample) {}

  Index members() const { return samples * heads; }
  Index sample(Index chain, Index member) const { return chain / per_sample + member / heads; }
  Index head(Index chain, Index member) const {
    return chain % per_sample * heads + member % heads;
  }
};

void run_whole_chains(const Arguments& call, const Chains& chains, Index threads) {
  const Schedule schedule(call, kLargestBlock, 1);
  run_tasks(chains.count, threads, [&] {
    return [&, gradients = Gradients(call), blocks = Blocks()](Index chain) mutable {
      for (Index member = 0; member < chains.members(); ++member) {
        for (Index part = 0; part < schedule.parts(); ++part) {
          blocks.for_each(schedule, chains.sample(chain, member), chains.head(chain, member), part,
                          std::ref(gradients));
        }
      }
    };
  });
}

// The last blocks go first. Under a window, a block then starts behind those that it must follow.
void run_blocks_in_turn(const Arguments& call, const Chains& chains, Index threads) {
  const Schedule schedule(call, kLargestBlock, ceil_div(threads, chains.count * chains.members()));
  const Index jobs = schedule.blocks() * chains.members();
  Turns turns(chains.count, jobs);
  run_tasks(chains.count * jobs, threads, [&] {
    return [&, gradients = Gradients(call)](Index) mutable {
      const Turns::Job job(turns);
      const Index member = job.number % chains.members();
      const Index number = schedule.blocks() - 1 - job.number / chains.members();
      gradients(
          schedule.block(chains.sample(job.chain, member), chains.head(job.chain, member), number),
          nullptr, &job);
    };
  });
}

void softmax_backward(const Arguments& call) {
  constexpr Index kChainsPerThread = 3;  // With so many, it matters little how they divide.
  const Index threads = threads_for(3 * call.work(), call.threads);
  call.groups_each() ? fill_with_zeros(call.dq, threads) : prepare_output(call.dq);
  fill_with_zeros(call.dk, threads);
  fill_with_zeros(call.dv, threads);
  if (!call.batch() || !call.length()) return;
  const Chains chains(call);
  // Listed keys come in no order, so their blocks cannot follow one another.
  if (call.indices || chains.count % threads == 0 || chains.count >= kChainsPerThread * threads) {
    run_whole_chains(call, chains, threads);
  } else {
    run_blocks_in_turn(call, chains, threads);
  }
}

}  // namespace

FT_KERNEL(softmax_backward)
