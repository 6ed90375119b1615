// Packed weights, and how a row is mixed before it meets them. See backends/int8.py for the format.
#pragma once

#include <algorithm>

#include "int8/rows.h"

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
