#include "softmax/rows.h"

#include "core/runtime.h"
#include "softmax/results.h"
#include "softmax/scores.h"

namespace {

// A cache is cut into pieces by its length alone, so the number of threads changes no result.
constexpr Index kShortestPiece = 4 * kTile, kMostPieces = 16;

constexpr Index whole_bundles(Index rows) { return ceil_div(rows, kBundle) * kBundle; }

}  // namespace

RowAttention::RowAttention(const SoftmaxForward& call, Index rows)
    : call_(call),
      keys_(call.k),
      values_(call.v),
      rounded_(call),
      memory_(whole_bundles(rows) + 2, state_width(call) + call.width()),
      total_at_(whole_vectors(call.value_width())),
      peak_at_(total_at_ + kLanes),
      state_(memory_.from(2, 0)),
      queries_(memory_.from(2, state_width(call))),
      spare_row_(memory_[0]),
      zeros_(memory_[1]) {
  memory_.clear();
  if (call.int8) bytes_.emplace(call);
}

void RowAttention::open(const QueryBlock& block, Index heads, Index first, Index count) {
  n_ = block.n, count_ = count;
  const float scale = call_.scale;
  for (Index row = 0; row < count; ++row) {
    const Index position = block.position((first + row) / heads);
    heads_[row] = block.heads ? block.heads[row] : block.h + (first + row) % heads;
    places_.place(row, call_, position, block.sequence);
    float* query = queries_[row];
    Rows::of_head(call_.q, n_, heads_[row]).read(position, query);
    for (Index e = 0; e < call_.width(); e += kLanes) store(query + e, load(query + e) * scale);
    if (!bytes_) keys_.to_own_order(query);
  }
  if (bytes_) bytes_->find_centre(block), bytes_->round(rounded_, queries_, count);
  reset();
}

void RowAttention::reset() {
  fill(state_, count_, peak_at_, [](Index, Index) { return Vec{}; });
  for (Index row = 0; row < count_; ++row) store(state_[row] + peak_at_, splat(-kInfinity));
}

bool RowAttention::read_mask(const KeyTile& keys) {
  bool allows = false;
  for (Index row = 0; row < count_; ++row) {
    allows |= keys.read_mask(heads_[row], places_.positions[row], 0, keys.count, bias_[row]);
  }
  return allows;
}

void RowAttention::apply_rule(const KeyTile& keys) {
  for (Index row = 0; row < count_; ++row) {
    const ScoreRule rule(call_, heads_[row]);
    const DistanceBias bias(call_, heads_[row]);
    const PlaceVector query = PlaceVector::of(places_, row);
    for (Index j = 0; j < keys.count; j += kLanes) {
      const Ints key = load<Ints>(keys.positions + j);
      Vec score = load(scores_[row] + j);
      if (call_.softcap) score = rule.capped(score);
      if (call_.distance_bias) score += bias.between(query.position, key);
      score = rule.biased(score, query, key);
      if (call_.mask) score = rule.masked(score, load(bias_[row] + j));
      store(scores_[row] + j, rule.within_reach(score, query, key));
    }
  }
}

// A weight of 0 does not keep a NaN out. So a value that is hidden from some row becomes zeros if
// it is not finite, and the rows that may see it get the NaN through their scores.
void RowAttention::hide_values(const KeyTile& keys) {
  for (Index start = 0; start < keys.count; start += kLanes) {
    unsigned seen = 0, hidden = 0;
    for (Index row = 0; row < count_; ++row) {
      const unsigned lanes = lanes_not_at_most(load(scores_[row] + start), splat(-kInfinity));
      seen |= lanes, hidden |= ~lanes;
    }
    hidden &= (1u << std::min<Index>(kLanes, keys.count - start)) - 1;
    for (; hidden; hidden &= hidden - 1) {
      const Index lane = __builtin_ctz(hidden), j = start + lane;
      if (seen >> lane & 1) {
        keys.rows_of(call_.v, j).read(keys.positions[j], spare_row_);
        if (is_finite(spare_row_, call_.value_width())) continue;
        for (Index row = 0; row < count_; ++row) {
          if (scores_[row][j] != -kInfinity) scores_[row][j] = kNan;
        }
      }
      values_.rows[j] = reinterpret_cast<char*>(zeros_);
    }
  }
}

// Makes the row's peak at least as high as any lane, and returns what to subtract before exp.
FT_INLINE Vec RowAttention::raise_peak(Index row, Vec peak) {
  float* state = state_[row];
  const Vec earlier = load(state + peak_at_);
  if (!lanes_not_at_most(peak, earlier)) return shift_for(earlier);
  peak = splat(largest(peak));
  const Vec shrink = exp(earlier - peak);
  for (Index d = 0; d < peak_at_; d += kLanes) store(state + d, load(state + d) * shrink);
  store(state + peak_at_, peak);
  return peak;
}

FT_INLINE void RowAttention::exponentiate(Index row, const KeyTile& keys) {
  float* scores = scores_[row];
  const Index count = keys.count, tail = count / kLanes * kLanes;
  if (tail < count) {
    const Ints real = lane_numbers() < int32_t(count - tail);
    store(scores + tail, real ? load(scores + tail) : splat(-kInfinity));
  }
  Vec peak = splat(-kInfinity), total{};
  for (Index j = 0; j < count; j += kLanes) peak = max(load(scores + j), peak);
  const Vec shift = raise_peak(row, peak);
  for (Index j = 0; j < count; j += kLanes) {
    const Vec weight = exp(load(scores + j) - shift);
    total += weight;
    store(scores + j, weight);
  }
  add_to(state_[row] + total_at_, total);

  if (!call_.dropout_threshold) return;
  const Dropout dropout(call_, n_, heads_[row]);
  const uint32_t seed = dropout.row_seed<uint32_t>(places_.positions[row]);
  for (Index j = 0; j < count; j += kLanes) {
    const Ints kept = dropout.kept(seed ^ dropout.column_seed(load<Bits>(keys.positions + j)));
    store(scores + j, kept ? load(scores + j) : Vec{});
  }
}

FT_INLINE bool RowAttention::is_within_reach(const KeyTile& keys) const {
  return keys.ascending && places_.first[count_ - 1] <= keys.positions[0] &&
         keys.positions[keys.count - 1] <= places_.last[0];
}

void RowAttention::meet_in_bytes(KeyTile keys, bool plain) {
  for (keys.next(); keys.count;) {
    KeyTile following = keys;
    following.next();
    if (!call_.mask || read_mask(keys)) {
      bytes_->read_for_rows(keys, following);
      bytes_->score_rows(scores_, rounded_, count_);
      if (!plain || !is_within_reach(keys)) apply_rule(keys);
      for (Index row = 0; row < count_; ++row) exponentiate(row, keys);
      bytes_->add_rows(state_, scores_, count_);
    }
    keys = following;
  }
}

// The values are fetched while the keys are used, and the next keys while the values are.
void RowAttention::meet(KeyTile keys) {
  const bool plain =
      !call_.mask && !call_.softcap && !call_.distance_bias && !ScoreRule::has_biases(call_);
  if (bytes_) return meet_in_bytes(keys, plain);
  const auto advance = [&] {
    while (keys.next() && call_.mask && !read_mask(keys)) {
    }
    keys_.locate(keys);
  };
  for (advance(); keys.count;) {
    values_.locate(keys);
    keys_.prepare(keys);
    score_rows(scores_, queries_, count_, keys_, values_);
    keys_.scale(scores_, count_);
    values_.prepare(keys);
    const bool within_reach = is_within_reach(keys);
    if (!plain || !within_reach) apply_rule(keys);
    if (call_.mask || !within_reach) hide_values(keys);
    for (Index row = 0; row < count_; ++row) exponentiate(row, keys);
    values_.scale(scores_, count_);
    advance();
    add_rows(state_, scores_, count_, values_, keys_);
  }
}

void RowAttention::save(Matrix target) const {
  fill(target, count_, state_width(call_),
       [&](Index row, Index d) { return load(state_[row] + d); });
}

void RowAttention::merge(Matrix saved) {
  for (Index row = 0; row < count_; ++row) {
    const Vec peak = load(saved[row] + peak_at_), share = exp(peak - raise_peak(row, peak));
    for (Index d = 0; d < peak_at_; d += kLanes) {
      add_to(state_[row] + d, load(saved[row] + d) * share);
    }
  }
}

void RowAttention::close(RunningSums* running) {
  for (Index row = 0; row < count_; ++row) {
    float* sums = state_[row];
    if (!bytes_) values_.to_natural_order(sums);
    const float total = sum(load(sums + total_at_));
    if (running) {
      running->add(places_.positions + row, 1, state_.from(row, 0), sums + peak_at_, &total);
    } else {
      HeadResults(call_, n_, heads_[row])
          .write(places_.positions[row], sums, sums, sums[peak_at_], total);
    }
  }
}

// A unit is up to kMostRows rows of one key head. A task takes it through one piece of the keys,
// and the task that finishes last merges the pieces, in their order.
void decode(const SoftmaxForward& call, const Tensor* owners) {
  const Index group = call.group(), rows = call.length() * group;
  const Index unit_rows = std::min(rows, RowAttention::kMostRows);
  const Index units_per_head = ceil_div(rows, unit_rows);
  const Index units_per_sample = call.key_heads() * units_per_head;
  const Index units = call.batch() * units_per_sample;

  QueryBlock all_queries{0, 0, call.length(), call.sequence(0), 0};
  all_queries.owners = owners;
  const Span keys = all_queries.reach(call);
  const Index shortest = call.int8 ? 4 * kShortestPiece : kShortestPiece;  // As many bytes.
  const Index pieces = std::clamp<Index>(keys.size() / shortest, 1, kMostPieces);
  const Index piece_size = ceil_div(keys.size(), pieces * kTile) * kTile;
  const Index shared_units = pieces > 1 ? units : 0;
  const Buffer saved(shared_units * pieces * unit_rows, RowAttention::state_width(call));
  std::vector<std::atomic<Index>> finished(shared_units);

  run_tasks(units * pieces, threads_for(call.work(), call.threads), [&] {
    return [&, attention = RowAttention(call, unit_rows)](Index task) mutable {
      // The heads of a piece follow one another, because their keys may be neighbours in memory.
      const Index in_sample = task % units_per_sample, piece = task / units_per_sample % pieces;
      QueryBlock block = all_queries;
      block.n = task / units_per_sample / pieces, block.h = in_sample / units_per_head * group;
      const Index first_row = in_sample % units_per_head * unit_rows;
      const Index first_key = keys.first + piece * piece_size;
      attention.open(block, group, first_row, std::min(unit_rows, rows - first_row));
      attention.meet({call, block, {first_key, std::min(first_key + piece_size - 1, keys.last)}});
      if (pieces > 1) {
        const Index unit = block.n * units_per_sample + in_sample;
        const auto state_of = [&](Index i) {
          return saved.from((unit * pieces + i) * unit_rows, 0);
        };
        attention.save(state_of(piece));
        if (++finished[unit] < pieces) return;
        attention.reset();
        for (Index i = 0; i < pieces; ++i) attention.merge(state_of(i));
      }
      attention.close();
    };
  });
}
