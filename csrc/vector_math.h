// Arithmetic on whole vectors, for any instruction set.
#pragma once

#include <limits>

#include "simd.h"

constexpr float kInfinity = std::numeric_limits<float>::infinity();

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

FT_INLINE void add_to(float* target, Vec vector) { store(target, load(target) + vector); }
