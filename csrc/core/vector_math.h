// Arithmetic on whole vectors, for any instruction set.
#pragma once

#include <limits>

#include "core/simd.h"

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index whole_vectors(Index count) { return ceil_div(count, kLanes) * kLanes; }

FT_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// e^x for x < 88, within a few units in the last place. Exactly 1 at 0 and 0 below -88; keeps NaN.
FT_INLINE Vec exp(Vec x) {
  // Adding this rounds to an integer n, and leaves n's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = max(splat(-88.f), x);
  const Vec rounded = x * 1.442695041f + kRounder;
  const Vec r = x - (rounded - kRounder) * 0.693147181f;
  // A minimax fit of e^r on |r| <= ln(2)/2.
  constexpr float kTerms[] = {0.041897930f, 0.166676362f, 0.499991495f, 0.999999707f, 1.f};
  Vec sum = splat(0.008290315f);
  FT_UNROLL for (float term : kTerms) sum = sum * r + term;
  return sum * (Vec)((Bits)rounded << 23);
}

// Within a few units in the last place, near 0 too: -m / (m + 2), where m = e^(-2|x|) - 1.
FT_INLINE Vec tanh(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // As in exp.
  const Bits sign = (Bits)x & 0x80000000;
  const Vec y = max(splat(-40.f), -2 * (Vec)((Bits)x ^ sign));
  const Vec rounded = y * 1.442695041f + kRounder, power = (Vec)((Bits)rounded << 23);
  const Vec r = y - (rounded - kRounder) * 0.693147181f;
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f};  // (e^r - 1) / r
  Vec sum = splat(1.f / 5040);
  FT_UNROLL for (float term : kTerms) sum = sum * r + term;
  const Vec m = power * r * sum + (power - 1);
  return (Vec)(((Bits)(m / (m + 2)) & 0x7fffffff) | sign);
}

// A bijection in which each input bit flips about half of the output bits.
template <class Word>
FT_INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

FT_INLINE Vec from_bfloat16(Halves halves) { return (Vec)(widen(halves) << 16); }

FT_INLINE Halves to_bfloat16(Vec vector) {
  const Bits bits = (Bits)vector, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(vector == vector ? rounded : Bits{} + 0x7fc0, Halves);
}

// Rounded to bfloat16, which is left in the upper half of each lane. Ties go away from zero.
FT_INLINE Bits rounded_for_pair(Vec vector) { return ((Bits)vector + 0x8000) & 0xffff0000; }

// Seen as a 2 x 2 arrangement of blocks of `Span` lanes, transposes the pair of vectors.
template <int Span>
struct Exchange {
  struct Low {
    static constexpr int of(int lane) { return lane & Span ? kLanes + lane - Span : lane; }
  };
  struct High {
    static constexpr int of(int lane) { return lane & Span ? kLanes + lane : lane + Span; }
  };
  static FT_INLINE void apply(Vec& a, Vec& b) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    const Vec low = shuffle<Low>(a, b, lanes);
    b = shuffle<High>(a, b, lanes);
    a = low;
  }
};

template <int Span = kLanes / 2>
FT_INLINE void transpose(Vec (&rows)[kLanes]) {
  FT_UNROLL for (int row = 0; row < kLanes; ++row) {
    if (!(row & Span)) Exchange<Span>::apply(rows[row], rows[row + Span]);
  }
  if constexpr (Span > 1) transpose<Span / 2>(rows);
}

// Lane i of the result is the sum of rows[i]. The rows are overwritten.
template <int Span = kLanes / 2>
FT_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  FT_UNROLL for (int row = 0; row < Span; ++row) {
    Exchange<Span>::apply(rows[row], rows[row + Span]);
    rows[row] += rows[row + Span];
  }
  if constexpr (Span > 1) return sum_each<Span / 2>(rows);
  return rows[0];
}

template <int Span = kLanes / 2, class Combine>
FT_INLINE float reduce(Vec vector, Combine combine) {
  Vec other = vector;
  Exchange<Span>::apply(vector, other);
  vector = combine(vector, other);
  if constexpr (Span > 1) return reduce<Span / 2>(vector, combine);
  return vector[0];
}

FT_INLINE float sum(Vec vector) {
  return reduce(vector, [](Vec a, Vec b) { return a + b; });
}

FT_INLINE float largest(Vec vector) {
  return reduce(vector, [](Vec a, Vec b) { return max(a, b); });
}

// The dot product of two padded rows, not yet summed across lanes.
FT_INLINE Vec products(const float* a, const float* b, Index width) {
  Vec total{};
  for (Index column = 0; column < width; column += kLanes) {
    total += load(a + column) * load(b + column);
  }
  return total;
}

// Whether a padded row has no NaN or infinity. Its entries may be pairs of bfloat16s.
FT_INLINE bool is_finite(const float* row, Index width, bool paired = false) {
  Vec zeros{};
  for (Index column = 0; column < width; column += kLanes) {
    const Bits bits = load<Bits>(row + column);
    zeros += (Vec)bits * 0.f;
    if (paired) zeros += (Vec)(bits << 16) * 0.f;
  }
  return !lanes_not_at_most(zeros, Vec{});
}

// Whether a padded row is all zeros. It mostly is not, and then its first vector tells.
FT_INLINE bool is_zero(const float* row, Index width) {
  for (Index column = 0; column < width; column += kLanes) {
    const Vec entries = load(row + column);
    if (lanes_not_at_most(max(-entries, entries), Vec{})) return false;
  }
  return true;
}

FT_INLINE void add_to(float* target, Vec vector) { store(target, load(target) + vector); }
