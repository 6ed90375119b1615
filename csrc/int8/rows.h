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

// As `ordered_dot` in backends/int8.py, for a multiple of 64 floats.
FT_INLINE float ordered_dot(const float* a, const void* b, Index width) {
  constexpr int kVectors = 64 / kLanes;
  Vec sums[kVectors] = {};
  for (Index e = 0; e < width; e += 64) {
    FT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index at = e + v * kLanes;
      sums[v] += unfused(load(a + at) * load(static_cast<const char*>(b) + 4 * at));
    }
  }
  FT_UNROLL for (int span = kVectors / 2; span > 0; span /= 2) {
    FT_UNROLL for (int v = 0; v < span; ++v) sums[v] += sums[v + span];
  }
  return folded(sums[0]);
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
  float scale;        // NaN for a row that is not finite.
  int32_t sum, size;  // Of the entries, and of their absolute values.
};

// Both rows have room for whole vectors, and the floats are padded with zeros. `InPairs` bounds the
// sum of each two neighbours, as byte_dots.h needs it.
template <bool InPairs = false, class Whole>
Rounded round_row(const float* row, Index width, Whole* target) {
  Ints peaks{};  // As integers, so that a NaN is the largest.
  for (Index i = 0; i < width; i += kLanes) {
    Ints size = load<Ints>(row + i) & 0x7fffffff;
    if constexpr (InPairs) size = (Ints)((Vec)size + partners<1>((Vec)size)) & 0x7fffffff;
    peaks = size > peaks ? size : peaks;
  }
  if (lanes_not_at_most((Vec)peaks, splat(0x1.fffffep127f))) {
    std::fill_n(target, width, 0);
    return {kNan, 0, 0};
  }
  const float scale = std::max(largest((Vec)peaks), 1e-30f) /
                      (InPairs ? 126.875f : std::numeric_limits<Whole>::max()),
              inverse = 1 / scale;
  Bits sums{}, sizes{};
  for (Index i = 0; i < width; i += kLanes) {
    const Ints whole = nearest_integers(load(row + i) * inverse);
    sums += (Bits)whole, sizes += (Bits)(whole < 0 ? -whole : whole);
    if constexpr (sizeof(Whole) == 1) {
      store(target + i, low_bytes(whole));
    } else {
      store(target + i, __builtin_convertvector(whole, Halves));
    }
  }
  return {scale, int32_t(folded(sums)), int32_t(folded(sizes))};
}
