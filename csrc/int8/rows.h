// From a row of floats to bytes with one scale. See backends/int8.py for the formats.
#pragma once

#include <algorithm>
#include <limits>

#include "core/tensor.h"

template <int Span>
struct Partner {
  static constexpr int of(int lane) { return lane ^ Span; }
};

template <int Span>
FT_INLINE Vec partners(Vec x) {
  return shuffle<Partner<Span>>(x, x, std::make_integer_sequence<int, kLanes>());
}

// The upper half of the lanes is added to the lower, until one is left.
template <int Span = kLanes / 2, class Vector>
FT_INLINE auto folded(Vector x) {
  if constexpr (Span > 0)
    return folded<Span / 2>(x + (Vector)partners<Span>((Vec)x));
  else
    return x[0];
}

struct Rounded {
  float scale;        // NaN for a row that is not finite.
  int32_t sum, size;  // Of the entries, and of their absolute values.
};

// Within each four lanes, two from the first vector and two from the second.
template <int Parity>
struct Alternate {
  static constexpr int of(int lane) {
    return (lane & -4) + lane % 2 * 2 + Parity + (lane & 2) * kLanes / 2;
  }
};

// The scale with which a row, padded with zeros to whole vectors, fits the type `Whole`. `InPairs`
// bounds the sum of each two neighbours, as byte_dots.h needs it.
template <bool InPairs, class Whole>
FT_INLINE float scale_of(const float* row, Index width) {
  // As integers, so that a NaN is the largest.
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  const auto sizes = [row](Index i) { return (Vec)(load<Ints>(row + i) & 0x7fffffff); };
  const auto peaks_of = [=](Vec a, Vec b) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    if constexpr (!InPairs) return larger((Ints)a, (Ints)b);
    return (Ints)(shuffle<Alternate<0>>(a, b, lanes) + shuffle<Alternate<1>>(a, b, lanes));
  };
  Ints peaks{};
  Index i = 0;
  for (; i + 3 * kLanes < width; i += 4 * kLanes) {
    peaks = larger(peaks, larger(peaks_of(sizes(i), sizes(i + kLanes)),
                                 peaks_of(sizes(i + 2 * kLanes), sizes(i + 3 * kLanes))));
  }
  for (; i < width; i += kLanes) peaks = larger(peaks, peaks_of(sizes(i), Vec{}));
  if (lanes_not_at_most((Vec)peaks, splat(0x1.fffffep127f))) return kNan;
  return std::max(largest((Vec)peaks), 1e-30f) /
         (InPairs ? 126.875f : std::numeric_limits<Whole>::max());
}

// `target` has room for whole vectors.
template <class Whole>
FT_INLINE Rounded round_by(float scale, const float* row, Index width, Whole* target) {
  if (scale != scale) return std::fill_n(target, width, 0), Rounded{kNan, 0, 0};
  const auto whole = [row, inverse = 1 / scale](Index i) {
    return nearest_integers(load(row + i) * inverse);
  };
  const auto size = [](Ints x) { return x < 0 ? -x : x; };
  Bits sums{}, sizes{};
  Index i = 0;
  for (; sizeof(Whole) == 1 && i + 3 * kLanes < width; i += 4 * kLanes) {
    const Ints a = whole(i), b = whole(i + kLanes), c = whole(i + 2 * kLanes),
               d = whole(i + 3 * kLanes);
    sums += (Bits)(a + b + (c + d)), sizes += (Bits)(size(a) + size(b) + (size(c) + size(d)));
    store(target + i, low_bytes(a, b, c, d));
  }
  for (; i < width; i += kLanes) {
    const Ints x = whole(i);
    sums += (Bits)x, sizes += (Bits)size(x);
    if constexpr (sizeof(Whole) == 1) {
      store(target + i, low_bytes(x));
    } else {
      store(target + i, __builtin_convertvector(x, Halves));
    }
  }
  return {scale, int32_t(folded(sums)), int32_t(folded(sizes))};
}

template <bool InPairs = false, class Whole>
Rounded round_row(const float* row, Index width, Whole* target) {
  return round_by(scale_of<InPairs, Whole>(row, width), row, width, target);
}
