// From a row of floats to bytes with one scale. See backends/int8.py for the formats.
#pragma once

#include <algorithm>

#include "core/tensor.h"

constexpr Index kBlockOutputs = 16, kBlockLine = 4 * kBlockOutputs;  // A line holds 4 inputs each.

// The packed weights, (outputs / 16, depth / 4 + 1, 16, 4). The last line of a block is scales.
struct Packed {
  const Tensor& tensor;

  Index depth() const { return 4 * (tensor.size[1] - 1); }
  Index block_bytes() const { return tensor.stride[0]; }
  const char* line(Index output, Index number) const {
    return tensor.address(output / kBlockOutputs, number, output % kBlockOutputs);
  }
  const char* scales(Index output) const { return line(output, depth() / 4); }
};

inline Index mixed_together(Index depth) { return std::min<Index>(depth & -depth, 256); }

// +-1 for the channels from `first` on. They repeat after 256.
inline const float* signs(Index first) {
  static const auto table = [] {
    struct {
      float entries[256];
    } made;
    for (uint32_t i = 0; i < 256; ++i)
      made.entries[i] = (i + 1) * (i + 1) * (i + 1) * 2654435761u >> 31 ? -1 : 1;
    return made;
  }();
  return table.entries + first % 256;
}

template <int Span>
struct Partner {
  static constexpr int of(int lane) { return lane ^ Span; }
};

template <int Span>
FT_INLINE Vec partners(Vec x) {
  return shuffle<Partner<Span>>(x, x, std::make_integer_sequence<int, kLanes>());
}

template <int Span = 1>
FT_INLINE Vec hadamard_lanes(Vec x) {
  if constexpr (Span < kLanes) {
    return hadamard_lanes<2 * Span>(partners<Span>(x) +
                                    x * (lane_numbers() & Span ? splat(-1) : splat(1)));
  }
  return x;
}

// target = the Hadamard transform of each run of Size entries, which entry(i) gives in vectors.
template <int Size, class Entry>
FT_INLINE void hadamard(float* target, Index depth, Entry entry) {
  constexpr int kVectors = Size / kLanes;
  for (Index start = 0; start < depth; start += Size) {
    Vec x[kVectors];
    FT_UNROLL for (int v = 0; v < kVectors; ++v) x[v] = hadamard_lanes(entry(start + v * kLanes));
    FT_UNROLL for (int span = 1; span < kVectors; span *= 2) {
      FT_UNROLL for (int pair = 0; pair < kVectors / 2; ++pair) {
        const int low = pair / span * 2 * span + pair % span;
        const Vec a = x[low], b = x[low + span];
        x[low] = a + b, x[low + span] = a - b;
      }
    }
    FT_UNROLL for (int v = 0; v < kVectors; ++v) store(target + start + v * kLanes, x[v]);
  }
}

// As `_spread` in backends/int8.py.
template <class Entry>
FT_INLINE void spread(float* target, Index depth, Entry entry) {
  const Index size = mixed_together(depth), third = depth % 3 ? 0 : depth / 3;
  size == 64    ? hadamard<64>(target, depth, entry)
  : size == 128 ? hadamard<128>(target, depth, entry)
                : hadamard<256>(target, depth, entry);
  for (float* x = target; x < target + third; x += kLanes) {
    const Vec a = load(x), b = load(x + third), c = load(x + 2 * third);
    store(x, a - 2 * (b + c));
    store(x + third, b - 2 * (a + c));
    store(x + 2 * third, c - 2 * (a + b));
  }
}

struct Rounded {
  float scale;  // NaN for a row that is not finite.
  int32_t sum;
};

// Both rows have room for whole vectors, and the floats are padded with zeros. `InPairs` bounds the
// sum of each two neighbours, as byte_dots.h needs it.
template <bool InPairs = false>
Rounded round_row(const float* row, Index width, int8_t* target) {
  Ints peaks{};  // As integers, so that a NaN is the largest.
  for (Index i = 0; i < width; i += kLanes) {
    Ints size = load<Ints>(row + i) & 0x7fffffff;
    if constexpr (InPairs) size = (Ints)((Vec)size + partners<1>((Vec)size)) & 0x7fffffff;
    peaks = size > peaks ? size : peaks;
  }
  if (lanes_not_at_most((Vec)peaks, splat(0x1.fffffep127f))) {
    std::fill_n(target, width, 0);
    return {kNan, 0};
  }
  const float scale = std::max(largest((Vec)peaks), 1e-30f) / (InPairs ? 126.875f : 127),
              inverse = 1 / scale;
  Ints sums{};
  for (Index i = 0; i < width; i += kLanes) {
    const Ints whole = nearest_integers(load(row + i) * inverse);
    sums += whole;
    store(target + i, low_bytes(whole));
  }
  int32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
  return {scale, total};
}
