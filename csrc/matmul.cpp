// The one matrix product behind every kernel: a tile of sums held in registers.
#include <algorithm>

#include "matrix.h"

namespace {

constexpr int kWidestTile = kRegisters / 8;  // In vectors.

struct Product {
  Matrix c;
  Onto onto;
  Left a;
  Matrix b;
  Extent extent;
};

template <int Rows, int Vectors>
FT_INLINE void tile(const Product& p, Index row, Index column) {
  Vec sums[Rows][Vectors] = {};
  const Index begin = p.a.shape == Left::kUpper ? row : 0;
  const Index end =
      p.a.shape == Left::kLower ? std::min(row + Rows, p.extent.depth) : p.extent.depth;
  const Index row_stride = p.a.row_stride, depth_stride = p.a.depth_stride, b_stride = p.b.stride;
  const float* a = p.a.data + row * row_stride + begin * depth_stride;
  const float* b = p.b[begin] + column;
  for (Index left = end - begin; left > 0; --left, a += depth_stride, b += b_stride) {
    Vec right[Vectors];
    FT_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
    FT_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec entry = splat(a[r * row_stride]);
      FT_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += entry * right[v];
    }
  }

  const Matrix c = p.c.from(row, column);
  const float* factors = p.onto.factors;
  const auto land = [&](auto combine) __attribute__((always_inline)) {
    FT_UNROLL for (int r = 0; r < Rows; ++r) {
      FT_UNROLL for (int v = 0; v < Vectors; ++v) {
        float* target = c[r] + v * kLanes;
        store(target, combine(sums[r][v], target, row + r, column + v * kLanes));
      }
    }
  };
  switch (p.onto.mode) {
    case Onto::kOverwrite:
      return land([](Vec sum, float*, Index, Index) { return sum; });
    case Onto::kAdd:
      return land([](Vec sum, float* old, Index, Index) { return load(old) + sum; });
    case Onto::kScaleRows:
      return land(
          [=](Vec sum, float* old, Index i, Index) { return load(old) * factors[i] + sum; });
    case Onto::kScaleColumns:
      return land(
          [=](Vec sum, float* old, Index, Index j) { return load(old) * load(factors + j) + sum; });
  }
}

template <int Vectors>
__attribute__((noinline)) void strip(const Product& p, Index column) {
  constexpr int kTallest = Vectors * 8 + Vectors < kRegisters && Vectors <= 2 ? 8 : 6;
  const Index rows = p.extent.rows;
  Index row = 0;
  // Two tiles of 4 rows beat one of 6 and one of 2, which waits on its own sums.
  for (; rows - row >= kTallest && (kTallest == 8 || rows - row != 8); row += kTallest) {
    tile<kTallest, Vectors>(p, row, column);
  }
  for (; rows - row >= 4; row += 4) tile<4, Vectors>(p, row, column);
  for (; row < rows; ++row) tile<1, Vectors>(p, row, column);
}

template <int Vectors = kWidestTile>
void strips(const Product& p, Index column, Index vectors) {
  for (; vectors >= Vectors; vectors -= Vectors, column += Vectors * kLanes) {
    strip<Vectors>(p, column);
  }
  if constexpr (Vectors > 1) strips<Vectors - 1>(p, column, vectors);
}

}  // namespace

void matmul(Matrix c, Onto onto, Left a, Matrix b, Extent extent) {
  strips({c, onto, a, b, extent}, 0, ceil_div(extent.columns, kLanes));
}

void transpose(Matrix target, Matrix source, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      Vec block[kLanes];
      FT_UNROLL for (int i = 0; i < kLanes; ++i) {
        block[i] = row + i < rows ? load(source[row + i] + column) : Vec{};
      }
      transpose(block);
      FT_UNROLL for (int i = 0; i < kLanes; ++i) store(target[column + i] + row, block[i]);
    }
  }
}
