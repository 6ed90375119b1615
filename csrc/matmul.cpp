// The one matrix product behind every kernel: a tile of sums held in registers.
#include <algorithm>

#include "matrix.h"
#include "upcoming.h"

namespace {

constexpr int kWidestTile = kRegisters / 8;  // In vectors.

struct Product {
  Matrix c;
  Onto onto;
  Left a;
  Matrix b;
  Extent extent;
  Upcoming& upcoming;
};

template <bool Paired>
FT_INLINE Vec multiply_add(Vec sum, const float* left, Vec right) {
#if defined(FT_PAIR_DOTS)
  if constexpr (Paired) return dot_pairs(sum, Bits{} + load<uint32_t>(left), right);
#endif
  return sum + splat(*left) * right;
}

template <bool Paired, int Rows, int Vectors>
FT_INLINE void tile(const Product& p, Index row, Index column) {
  Vec sums[Rows][Vectors] = {};
  const Index begin = p.a.shape == Left::kUpper ? row : 0;
  const Index end =
      p.a.shape == Left::kLower ? std::min(row + Rows, p.extent.depth) : p.extent.depth;
  const Index row_stride = p.a.row_stride, depth_stride = p.a.depth_stride, b_stride = p.b.stride;
  const float* a = p.a.data + row * row_stride + begin * depth_stride;
  const float* b = p.b[begin] + column;
  const auto step = [&]() __attribute__((always_inline)) {
    Vec right[Vectors];
    FT_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
    FT_UNROLL for (int r = 0; r < Rows; ++r) {
      FT_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = multiply_add<Paired>(sums[r][v], a + r * row_stride, right[v]);
      }
    }
    a += depth_stride, b += b_stride;
  };
  Index steps = std::max<Index>(end - begin, 0);
  const Upcoming::Lines lines = p.upcoming.take(steps);
  const Index spare_steps = steps - lines.count;
  for (Index i = 0; i < lines.count; ++i) {
    prefetch(lines.addresses[i]), step(), --steps;
    if (i < spare_steps) step(), --steps;
  }
  for (; steps > 0; --steps) step();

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
    case Onto::kOverwriteScaled:
      return land([factor = *factors](Vec sum, float*, Index, Index) { return sum * factor; });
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

template <bool Paired, int Vectors>
__attribute__((noinline)) void strip(const Product& p, Index column) {
  constexpr int kTallest = Vectors * 8 + Vectors < kRegisters && Vectors <= 2 ? 8 : 6;
  const Index rows = p.extent.rows;
  Index row = 0;
  // Two tiles of 4 rows beat one of 6 and one of 2, which waits on its own sums.
  for (; rows - row >= kTallest && (kTallest == 8 || rows - row != 8); row += kTallest) {
    tile<Paired, kTallest, Vectors>(p, row, column);
  }
  for (; rows - row >= 4; row += 4) tile<Paired, 4, Vectors>(p, row, column);
  for (; row < rows; ++row) tile<Paired, 1, Vectors>(p, row, column);
}

template <bool Paired, int Vectors = kWidestTile>
void strips(const Product& p, Index column, Index vectors) {
  for (; vectors >= Vectors; vectors -= Vectors, column += Vectors * kLanes) {
    strip<Paired, Vectors>(p, column);
  }
  if constexpr (Vectors > 1) strips<Paired, Vectors - 1>(p, column, vectors);
}

}  // namespace

Upcoming& Upcoming::mine() {
  static thread_local Upcoming upcoming;
  return upcoming;
}

void matmul(Matrix c, Onto onto, Left a, Matrix b, Extent extent) {
  const Product product{c, onto, a, b, extent, Upcoming::mine()};
  const Index vectors = ceil_div(extent.columns, kLanes);
#if defined(FT_PAIR_DOTS)
  if (a.paired) return strips<true>(product, 0, vectors);
#endif
  strips<false>(product, 0, vectors);
}

void pair_rows(Matrix m, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += 2) {
    for (Index column = 0; column < columns; column += kLanes) {
      const Bits low = load<Bits>(m[row] + column) + 0x8000;
      const Bits high = row + 1 < rows ? load<Bits>(m[row + 1] + column) + 0x8000 : Bits{};
      store(m[row / 2] + column, low >> 16 | (high & 0xffff0000));
    }
  }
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
