// Loops over the rows of a chunk or a state that are too thin for `matmul`.
#pragma once

#include "core/tensor.h"

// Calls finish(column, the sum of term(i, column) over i < count) for each vector of a row.
template <class Term, class Finish>
FT_INLINE void sum_rows(Index count, Index width, Term term, Finish finish) {
  each_strip<8>(width, [&](Index column, auto vectors) FT_INLINE_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    Vec sums[kVectors] = {};
    for (Index i = 0; i < count; ++i) {
      FT_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += term(i, column + v * kLanes);
    }
    FT_UNROLL for (int v = 0; v < kVectors; ++v) finish(column + v * kLanes, sums[v]);
  });
}

// Where a chunk's results go: one head's rows of a contiguous tensor.
struct Destination {
  Rows rows;
  bool streamed;  // See `is_worth_streaming`.

  Destination(const Tensor& tensor, Index n, Index h)
      : rows(Rows::of_head(tensor, n, h)), streamed(is_worth_streaming(tensor)) {}

  // Row start + t becomes entries(t, column). `spare` is for converting, and `entries` may read it.
  template <class Entries>
  FT_INLINE void write(Index start, Index count, Matrix spare, Entries entries) const {
    const bool direct = rows.is_whole_vectors();
    const Matrix target = direct ? rows.in_place(start) : spare;
    if (!streamed) {
      fill(target, count, rows.width, entries);
      for (Index t = 0; !direct && t < count; ++t) rows.write(start + t, spare[t]);
      return;
    }
    constexpr int kLine = 16;  // Floats.
    for (Index t = 0, width = rows.width; t < count; ++t) {
      for (Index line = 0; line < width; line += kLine) {
        FT_UNROLL for (int i = 0; i < kLine; i += kLanes) {
          stream(target[t] + line + i, entries(t, line + i));
        }
      }
    }
  }

  void write_zeros(Index start, Index count, Matrix spare) const {
    write(start, count, spare, [](Index, Index) { return Vec{}; });
  }
};

// One head's numbers in a tensor (N,L,G) or (N,L,G,1), as floats padded to whole vectors.
inline void read_gates(const Tensor& gates, Index n, Index g, Index start, Index count,
                       float* target) {
  const Index step = gates.stride[1] * gates.element_size();
  Rows{gates.address(n, start, g), gates.dtype, 0, step, count}.read(0, target);
}

// One head's row of a float32 tensor (N,G,E).
inline Rows key_sum_row(const Tensor& key_sums, Index n, Index g) {
  return {key_sums.address(n, g), Dtype::kFloat32, 0, key_sums.stride[2] * 4, key_sums.size[2]};
}
