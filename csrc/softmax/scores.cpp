#include "softmax/scores.h"

#include "core/matrix_unit.h"

Scores::Scores(const SoftmaxCall& call)
    : Buffer(kTile, kTile),
      call_(call),
      mask_rows_(call.mask ? kTile : 0, kTile),
      bias_(call.mask ? kTile : 0, kTile) {}

// Returns the patch's flags, as in MaskSummary. If it is mixed, `bias_` holds its entries.
unsigned Scores::read_mask(const QueryTile& queries, const KeyTile& keys, const Patch& patch) {
  const QueryBlock& block = keys.block();
  const Index count = std::min(patch.lanes, queries.count - patch.lane);
  const Index end = patch.key + patch.keys;
  const int32_t* positions = queries.positions + patch.lane;
  if (block.summary) {
    const unsigned flags = block.summary->of(block.n, block.h, {positions[0], positions[count - 1]},
                                             {keys.positions[patch.key], keys.positions[end - 1]});
    if (flags != MaskSummary::kMixed) return flags;
  }
  const Index rows = call_.mask.stride[2] ? count : 1;
  bool allows = false;
  for (Index i = 0; i < rows; ++i) {
    allows |= keys.read_mask(block.h, positions[i], patch.key, end, mask_rows_[i]);
  }
  if (!allows) return MaskSummary::kAlters;
  if (rows == 1) {
    fill(bias_.from(0, patch.lane), patch.keys, patch.lanes,
         [row = mask_rows_[0]](Index j, Index) { return splat(row[j]); });
  } else {
    transpose(bias_.from(0, patch.lane), mask_rows_, rows, patch.keys);
  }
  return MaskSummary::kMixed;
}

void Scores::add_distance_bias(const QueryTile& queries, const KeyTile& keys, const Patch& patch) {
  const DistanceBias bias(call_, keys.block().h);
  const Matrix own = from(0, patch.lane);
  const int32_t *query = queries.positions + patch.lane, *key = keys.positions + patch.key;
  if (keys.block().listed || !keys.is_consecutive(patch.key, patch.key + patch.keys)) {
    return fill(own, patch.keys, patch.lanes, [=](Index j, Index i) {
      return load(own[j] + i) + bias.between(load<Ints>(query + i), Ints{} + key[j]);
    });
  }
  // Each diagonal has one distance, so a key's biases are a run of this line.
  float line[2 * kTile];
  const Index last = patch.keys - 1;
  for (Index i = 0; i < last + patch.lanes; ++i) line[i] = bias.between(*query + i, key[last]);
  fill(own, patch.keys, patch.lanes,
       [own, run = line + last](Index j, Index i) { return load(own[j] + i) + load(run + i - j); });
}

bool Scores::compute(const QueryTile& queries, const KeyTile& keys, Matrix key_rows,
                     const Patch& patch, Matrix cap_slopes) {
  const float scale = call_.scale;
  const Product product{from(0, patch.lane),
                        call_.paired ? Onto{Onto::kOverwriteScaled, &scale} : kOverwrite,
                        plain(key_rows.from(patch.key, 0)).in_pairs(call_.paired),
                        queries.transposed.from(0, patch.lane),
                        {patch.keys, patch.lanes, call_.depth()}};
  return compute_by(
      [&] { call_.on_matrix_unit ? MatrixUnit::multiply(product) : multiply(product); }, queries,
      keys, patch, cap_slopes);
}

void Scores::apply_rule(const QueryTile& queries, const KeyTile& keys, const Patch& patch,
                        unsigned flags, Matrix cap_slopes) {
  const Matrix own = from(0, patch.lane);
  const ScoreRule rule(call_, keys.block().h);
  if (call_.softcap) {
    fill(own, patch.keys, patch.lanes,
         [=](Index j, Index i) FT_INLINE_LAMBDA { return rule.capped(load(own[j] + i)); });
  }
  if (cap_slopes.data) {
    fill(cap_slopes.from(0, patch.lane), patch.keys, patch.lanes,
         [=](Index j, Index i) { return rule.slope_of_cap(load(own[j] + i)); });
  }
  if (call_.distance_bias) add_distance_bias(queries, keys, patch);

  const bool masked = flags & MaskSummary::kAlters, biased = ScoreRule::has_biases(call_);
  if (!masked && !biased && !patch.ragged) return;
  const Matrix scores = *this, bias = bias_;
  for (Index lane = patch.lane; lane < patch.lane + patch.lanes; lane += kLanes) {
    const PlaceVector query = PlaceVector::across(queries, lane);
    for (Index j = 0, end = patch.keys; j < end; ++j) {
      const Ints key = Ints{} + keys.positions[patch.key + j];
      Vec score = load(scores[j] + lane);
      if (biased) score = rule.biased(score, query, key);
      if (masked) score = rule.masked(score, load(bias[j] + lane));
      store(scores[j] + lane, rule.within_reach(score, query, key));
    }
  }
}
