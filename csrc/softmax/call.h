// The arguments of the softmax kernels.
#pragma once

#include <algorithm>

#include "core/tensor.h"

constexpr Index kTile = 64;
// So many queries with several groups each are sorted together. Their sums stay in the cache.
constexpr Index kLongestPart = 64 * kTile;

struct Span {
  Index first, last;  // Both included.

  Index size() const { return std::max<Index>(last - first + 1, 0); }
};

// See `Softmax` in backends/calls.py. Here the masks are expanded, "no limit" is a far one, and a
// softcap of 0 is none.
struct SoftmaxCall {
  FT_FIELDS(
  Tensor q, k, v, mask, sinks, alibi, distance_bias, key_mask, cu_seqlens, groups, indices;
  Index seed, first, last, offset, dropout_threshold;
  double scale, softcap, dropout_gain, self_bias;
  Index threads;
  Index paired;  // Whether tiles are multiplied as pairs of bfloat16s. Only in a forward pass.
  Index on_matrix_unit;  // Whether a `MatrixUnit` multiplies those pairs.
  Index int8;  // Whether both products are of bytes. `k` and `v` are then both floats or both kInt8.
  Index fused_dots;  // Whether `FusedDots` multiplies those.
  )

  Index batch() const { return q.size[0]; }
  Index length() const { return q.size[1]; }
  Index heads() const { return q.size[2]; }
  Index width() const { return q.size[3]; }
  Index depth() const { return paired ? width() / 2 : width(); }
  Index keys() const { return k.size[1]; }
  Index key_heads() const { return k.size[2]; }
  Index value_width() const { return v.channels(); }
  Index group() const { return heads() / key_heads(); }
  Index groups_each() const { return groups.size[3]; }  // 0 for the 3-D form, which has one.
  // The backward pass sums scores as the tiles do, and a large scale magnifies any other rounding.
  bool magnifies() const { return !(-1 <= scale && scale <= 1); }

  // The keys of query i's packed sequence, or all of them.
  Span sequence(Index i) const {
    if (!cu_seqlens) return {0, keys() - 1};
    const Index* bounds = &cu_seqlens.at<Index>(0);
    const Index* after = std::upper_bound(bounds, bounds + cu_seqlens.size[0], i);
    return {after[-1], after[0] - 1};
  }
  // The keys of its sequence that the window allows to query i. Both ends grow with i.
  Span reach(Index i, Span sequence) const {
    return {std::clamp(i + first, sequence.first, sequence.last + 1),
            std::clamp(i + last, sequence.first - 1, sequence.last)};
  }
  // Roughly the multiplications of a forward pass.
  double work() const {
    const Index seen = indices ? indices.size[3] * std::max<Index>(groups_each(), 1)
                               : std::clamp<Index>(last - first + 1, 0, keys());
    // A lone query costs as much as several, since reading its keys takes longer than using them.
    return double(batch()) * heads() * (length() + 4) * (seen + 16) * (width() + value_width());
  }
};

struct SoftmaxForward : SoftmaxCall {
  FT_MORE_FIELDS(SoftmaxCall,
  Tensor output;
  Tensor lse, peak, total, wide_output;  // Optional. `peak` and `total` go together.
  )
};
void softmax(const SoftmaxForward& call);
