// From products to scores: the cap, the biases and the masks.
#pragma once

#include "softmax/tiles.h"

// What to subtract before exp. A row that has met no key yet has the peak -inf.
FT_INLINE Vec shift_for(Vec peak) { return peak == splat(-kInfinity) ? Vec{} : peak; }

// The `Places` of the queries that a vector of scores belongs to.
struct PlaceVector {
  Ints position, first, last, nearest;
  Vec beyond;

  // One query in each lane.
  static FT_INLINE PlaceVector across(const Places& p, Index i) {
    return {load<Ints>(p.positions + i), load<Ints>(p.first + i), load<Ints>(p.last + i),
            load<Ints>(p.nearest + i), load(p.beyond + i)};
  }
  // The same query in all lanes.
  static FT_INLINE PlaceVector of(const Places& p, Index i) {
    return {Ints{} + p.positions[i], Ints{} + p.first[i], Ints{} + p.last[i], Ints{} + p.nearest[i],
            splat(p.beyond[i])};
  }
};

// One head's row of `distance_bias`.
class DistanceBias {
  const float* middle_;
  Index radius_, stride_, offset_;

 public:
  DistanceBias(const SoftmaxCall& call, Index h)
      : radius_(call.distance_bias.size[1] / 2),
        stride_(call.distance_bias.stride[1]),
        offset_(call.offset) {
    middle_ = call.distance_bias ? &call.distance_bias.at<float>(h, radius_) : nullptr;
  }

  FT_INLINE float between(Index query, Index key) const {
    return middle_[std::clamp(key - query - offset_, -radius_, radius_) * stride_];
  }
  FT_INLINE Vec between(Ints queries, Ints keys) const {
    alignas(64) float biases[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) biases[lane] = between(queries[lane], keys[lane]);
    return load(biases);
  }
};

// The steps from a scaled product to a score, in their order, for one head.
class ScoreRule {
  // Beyond these, a cap or its inverse would push scores out of range, and changes nothing more.
  static constexpr double kSmallestCap = 1e-30, kLargestCap = 1e30;
  float cap_, inverse_cap_, slope_, self_bias_;

 public:
  ScoreRule(const SoftmaxCall& call, Index h)
      : cap_(std::clamp(call.softcap, kSmallestCap, kLargestCap)),
        inverse_cap_(1 / cap_),
        slope_(call.alibi ? call.alibi.at<float>(h) : 0),
        self_bias_(call.self_bias) {}

  static bool has_biases(const SoftmaxCall& call) { return call.alibi || call.self_bias; }

  // Only if the call has a softcap.
  FT_INLINE Vec capped(Vec score) const { return cap_ * tanh(score * inverse_cap_); }
  FT_INLINE Vec slope_of_cap(Vec capped) const {
    const Vec share = capped * inverse_cap_;
    return 1 - share * share;
  }

  FT_INLINE Vec biased(Vec score, const PlaceVector& query, Ints key) const {
    if (slope_) {
      const Vec apart = __builtin_convertvector((Ints)((Bits)query.nearest - (Bits)key), Vec);
      score -= slope_ * (max(-apart, apart) + query.beyond);
    }
    if (self_bias_) score = key == query.position ? score + self_bias_ : score;
    return score;
  }

  // -inf hides even a NaN.
  static FT_INLINE Vec masked(Vec score, Vec added) {
    return added == splat(-kInfinity) ? added : score + added;
  }

  static FT_INLINE Vec within_reach(Vec score, const PlaceVector& query, Ints key) {
    const Bits outside = ((Bits)key - (Bits)query.first) | ((Bits)query.last - (Bits)key);
    return (Ints)outside < 0 ? splat(-kInfinity) : score;
  }
};

// The scores of one patch, with -inf where a key is not allowed.
//
// They are held keys x queries, with one query per vector lane. Maxima and sums then run down the
// lanes, and keys and values are left factors, which need no transposing and no padding.
class Scores : public Buffer {
  const SoftmaxCall& call_;
  Buffer mask_rows_, bias_;

  unsigned read_mask(const QueryTile& queries, const KeyTile& keys, const Patch& patch);
  void apply_rule(const QueryTile& queries, const KeyTile& keys, const Patch& patch, unsigned flags,
                  Matrix cap_slopes);
  void add_distance_bias(const QueryTile& queries, const KeyTile& keys, const Patch& patch);

 public:
  explicit Scores(const SoftmaxCall& call);
  // Fills rows 0..patch.keys at the patch's own lanes. False if the mask forbids all of it.
  // Under a softcap, `cap_slopes` gets its derivative in the same places, if it has memory.
  bool compute(const QueryTile& queries, const KeyTile& keys, Matrix key_rows, const Patch& patch,
               Matrix cap_slopes = {});
  // The same, where multiply() puts the scaled products in those places.
  template <class Multiply>
  bool compute_by(Multiply multiply, const QueryTile& queries, const KeyTile& keys,
                  const Patch& patch, Matrix cap_slopes = {}) {
    const unsigned flags = call_.mask ? read_mask(queries, keys, patch) : +MaskSummary::kAllows;
    if (!(flags & MaskSummary::kAllows)) return false;
    multiply();
    apply_rule(queries, keys, patch, flags, cap_slopes);
    return true;
  }
};
