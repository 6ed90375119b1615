// From a row of floats to bytes with one scale. See backends/int8.py for the formats.
#pragma once

#include <algorithm>
#include <limits>

#include "core/tensor.h"

constexpr Index kBlockOutputs = 16, kBlockLine = 4 * kBlockOutputs;  // A line holds 4 inputs each.

// The packed weights, (outputs / 16 + 1, depth / 4 + 2, 16, 4). The last two lines of a block are
// floats for its outputs, and the last block is floats for the inputs.
struct Packed {
  const Tensor& tensor;

  Index depth() const { return 4 * (tensor.size[1] - 2); }
  Index block_bytes() const { return tensor.stride[0]; }
  const char* line(Index output, Index number) const {
    return tensor.data + output / kBlockOutputs * block_bytes() + number * kBlockLine +
           output % kBlockOutputs * 4;
  }
  const char* scales(Index output) const { return line(output, depth() / 4); }
  const char* shares(Index output) const { return scales(output) + kBlockLine; }
  const char* factors() const { return tensor.address(tensor.size[0] - 1); }
  const char* centre() const { return factors() + 4 * depth(); }
  Index fewest_steps() const { return uint8_t(centre()[4 * depth()]); }

  // What remains of `unmixed` in backends/int8.py, once the row is spread.
  void unmix(float* row, float scale, float share) const {
    const char *factors = this->factors(), *centre = this->centre();
    for (Index e = 0, end = depth(); e < end; e += kLanes) {
      store(row + e, unfused(load(row + e) * (load(factors + 4 * e) * scale)) +
                         unfused(load(centre + 4 * e) * share));
    }
  }
};

inline Index mixed_together(Index depth) { return std::min<Index>(depth & -depth, 256); }

// Row i as floats, with zeros up to `depth`: where it lies if it can be, else in `spare`.
FT_INLINE const float* padded_row(const Rows& rows, Index i, Index depth, float* spare) {
  if (rows.width == depth) return rows.view(i, 1, {spare, 0}).data;
  std::fill(spare + rows.width, spare + depth, 0.f);
  rows.read(i, spare);
  return spare;
}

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

// As `ordered_dot` in backends/int8.py. It takes the terms of 64 channels after another.
struct OrderedSum {
  static constexpr int kVectors = 64 / kLanes;
  Vec sums[kVectors] = {};

  // The terms of a row's vector of this number.
  FT_INLINE void add(int vector, Vec terms) { sums[vector % kVectors] += unfused(terms); }

  FT_INLINE float total() {
    FT_UNROLL for (int span = kVectors / 2; span > 0; span /= 2) {
      FT_UNROLL for (int v = 0; v < span; ++v) sums[v] += sums[v + span];
    }
    return folded(sums[0]);
  }
};

// For a multiple of 64 floats.
FT_INLINE float ordered_dot(const float* a, const float* b, Index width) {
  OrderedSum dot;
  for (Index e = 0; e < width; e += 64) {
    FT_UNROLL for (int v = 0; v < dot.kVectors; ++v) {
      dot.add(v, load(a + e + v * kLanes) * load(b + e + v * kLanes));
    }
  }
  return dot.total();
}

// The Hadamard transform of Count vectors as one. Level by level, so that no step waits for the
// one before it.
template <int Count, int Span = 1>
FT_INLINE void hadamard(Vec* x) {
  if constexpr (Span < kLanes) {
    const Vec signs = lane_numbers() & Span ? splat(-1) : splat(1);
    FT_UNROLL for (int v = 0; v < Count; ++v) x[v] = partners<Span>(x[v]) + x[v] * signs;
  } else {
    constexpr int kApart = Span / kLanes;
    FT_UNROLL for (int pair = 0; pair < Count / 2; ++pair) {
      const int low = pair / kApart * 2 * kApart + pair % kApart;
      const Vec a = x[low], b = x[low + kApart];
      x[low] = a + b, x[low + kApart] = a - b;
    }
  }
  if constexpr (2 * Span < Count * kLanes) hadamard<Count, 2 * Span>(x);
}

// target = the Hadamard transform of each run of Size entries.
template <int Size, class Entry>
FT_INLINE void transform_runs(float* target, Index depth, Entry entry) {
  constexpr int kVectors = Size / kLanes, kTogether = std::min(kVectors, kRegisters / 4);
  for (Index start = 0; start < depth; start += Size) {
    Vec x[kVectors];
    FT_UNROLL for (int first = 0; first < kVectors; first += kTogether) {
      FT_UNROLL for (int v = first; v < first + kTogether; ++v) x[v] = entry(start, v);
      hadamard<kTogether>(x + first);
    }
    if constexpr (kTogether < kVectors) hadamard<kVectors, kTogether * kLanes>(x);
    FT_UNROLL for (int v = 0; v < kVectors; ++v) store(target + start + v * kLanes, x[v]);
  }
}

// As `_spread` in backends/int8.py. entry(start, v) gives vector v of the run from `start` on.
template <class Entry>
FT_INLINE void spread(float* target, Index depth, Entry entry) {
  const Index size = mixed_together(depth), third = depth % 3 ? 0 : depth / 3;
  size == 64    ? transform_runs<64>(target, depth, entry)
  : size == 128 ? transform_runs<128>(target, depth, entry)
                : transform_runs<256>(target, depth, entry);
  for (float* start = target; start < target + third; start += 4 * kLanes) {
    FT_UNROLL for (int v = 0; v < 4; ++v) {
      float* x = start + v * kLanes;
      const Vec a = load(x), b = load(x + third), c = load(x + 2 * third);
      store(x, a - 2 * (b + c));
      store(x + third, b - 2 * (a + c));
      store(x + 2 * third, c - 2 * (a + b));
    }
  }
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
