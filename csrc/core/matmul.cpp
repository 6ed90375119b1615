// The one matrix product behind every kernel: a tile of sums held in registers.
#include <algorithm>

#include "core/matrix.h"
#include "core/upcoming.h"

namespace {

constexpr int kWidestTile = kRegisters / 8;  // In vectors.

template <bool Paired>
FT_INLINE Vec multiply_add(Vec sum, const float* left, Vec right) {
#if defined(FT_PAIR_DOTS)
  if constexpr (Paired) return dot_pairs(sum, Bits{} + load<uint32_t>(left), right);
#endif
  return sum + splat(*left) * right;
}

template <bool Paired, int Rows, int Vectors>
FT_INLINE void tile(const Product& p, Index row, Index column, Upcoming& upcoming) {
  Vec sums[Rows][Vectors] = {};
  const Index begin = p.a.shape == Left::kUpper ? row : 0;
  const Index end =
      p.a.shape == Left::kLower ? std::min(row + Rows, p.extent.depth) : p.extent.depth;
  const Index row_stride = p.a.row_stride, depth_stride = p.a.depth_stride, b_stride = p.b.stride;
  const float* a = p.a.data + row * row_stride + begin * depth_stride;
  const float* b = p.b[begin] + column;
  const auto step = [&]() FT_INLINE_LAMBDA {
    Vec right[Vectors];
    FT_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
    FT_UNROLL for (int r = 0; r < Rows; ++r) {
      FT_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = multiply_add<Paired>(sums[r][v], a + r * row_stride, right[v]);
      }
    }
    a += depth_stride, b += b_stride;
  };
  const Index steps = std::max<Index>(end - begin, 0);
  const Upcoming::Lines lines = upcoming.take(steps, steps * Rows * Vectors);
  for (Index i = 0; i < lines.count; ++i) prefetch(lines.addresses[i]), step();
  for (Index i = lines.count; i < steps; ++i) step();

  // Sets each vector of the tile to combine(its sum, what was there, row, column).
  const auto land = [&, c = p.c.from(row, column)](auto combine,
                                                   bool streamed = false) FT_INLINE_LAMBDA {
    float* target = c.data;
    FT_UNROLL for (int r = 0; r < Rows; ++r, target += c.stride) {
      FT_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = combine(sums[r][v], target + v * kLanes, r, v * kLanes);
      }
      FT_UNROLL for (int v = 0; v < Vectors; ++v) {
        streamed ? stream(target + v * kLanes, sums[r][v]) : store(target + v * kLanes, sums[r][v]);
      }
    }
  };
  const float* factors = p.onto.factors;
  switch (p.onto.mode) {
    case Onto::kOverwrite:
      return land([](Vec sum, float*, int, int) { return sum; });
    case Onto::kOverwriteScaled:
      return land([factor = *factors](Vec sum, float*, int, int) { return sum * factor; });
    case Onto::kOverwriteRows:
      return land([scale = factors + row](Vec sum, float*, int i, int) { return sum * scale[i]; });
    case Onto::kAdd:
      return land([](Vec sum, float* old, int, int) { return load(old) + sum; });
    case Onto::kScaleRows:
      return land([scale = factors + row](Vec sum, float* old, int i, int) {
        return load(old) * scale[i] + sum;
      });
    case Onto::kScaleColumns:
      return land([scale = factors + column](Vec sum, float* old, int, int j) {
        return load(old) * load(scale + j) + sum;
      });
    case Onto::kScaledSum:
      const auto scaled_sum = [scale = factors + row, addend = p.onto.addend.from(row, column)](
                                  Vec sum, float*, int i, int j) {
        return (load(addend[i] + j) + sum) * scale[i];
      };
      return p.onto.streamed ? land(scaled_sum, true) : land(scaled_sum);
  }
}

template <bool Paired, int Vectors>
__attribute__((noinline)) void strip(const Product& p, Index column) {
  constexpr int kTallest = Vectors * 8 + Vectors < kRegisters && Vectors <= 2 ? 8 : 6;
  const Index rows = p.extent.rows;
  Upcoming& upcoming = Upcoming::mine();
  Index row = 0;
  // Two tiles of 4 rows beat one of 6 and one of 2, which waits on its own sums.
  for (; rows - row >= kTallest && (kTallest == 8 || rows - row != 8); row += kTallest) {
    tile<Paired, kTallest, Vectors>(p, row, column, upcoming);
  }
  for (; rows - row >= 4; row += 4) tile<Paired, 4, Vectors>(p, row, column, upcoming);
  if (rows - row >= 2) tile<Paired, 2, Vectors>(p, std::exchange(row, row + 2), column, upcoming);
  if (row < rows) tile<Paired, 1, Vectors>(p, row, column, upcoming);
}

template <bool Paired, int Vectors = kWidestTile>
void strips(const Product& p, Index column, Index vectors) {
  for (; vectors >= Vectors; vectors -= Vectors, column += Vectors * kLanes) {
    strip<Paired, Vectors>(p, column);
  }
  if constexpr (Vectors > 1) strips<Paired, Vectors - 1>(p, column, vectors);
}

}  // namespace

// Not inline, or the compiler would look the thread's address up again for every tile.
__attribute__((noinline)) Upcoming& Upcoming::mine() {
  static thread_local Upcoming upcoming;
  return upcoming;
}

void multiply(const Product& product) {
  const Index vectors = ceil_div(product.extent.columns, kLanes);
#if defined(FT_PAIR_DOTS)
  if (product.a.paired) return strips<true>(product, 0, vectors);
#endif
  strips<false>(product, 0, vectors);
}

void lower_dots(Matrix target, Matrix a, Matrix b, Index rows, Index width) {
  constexpr int kWide = 4, kTall = kLanes / kWide;
  for (Index i = 0; i < rows; i += kTall) {
    for (Index j = 0; j < i + kTall; j += kWide) {
      Vec sums[kLanes] = {};
      for (Index e = 0; e < width; e += kLanes) {
        Vec right[kWide];
        FT_UNROLL for (int c = 0; c < kWide; ++c) right[c] = load(b[j + c] + e);
        FT_UNROLL for (int r = 0; r < kTall; ++r) {
          const Vec left = load(a[i + r] + e);
          FT_UNROLL for (int c = 0; c < kWide; ++c) sums[r * kWide + c] += left * right[c];
        }
      }
      float block[kTall][kWide];
      store(block, sum_each(sums));
      FT_UNROLL for (int r = 0; r < kTall; ++r)
          std::memcpy(target[i + r] + j, block[r], sizeof block[r]);
    }
  }
}

void pair_rows(Matrix m, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += 2) {
    for (Index column = 0; column < columns; column += kLanes) {
      const Bits low = rounded_for_pair(load(m[row] + column));
      const Bits high = row + 1 < rows ? rounded_for_pair(load(m[row + 1] + column)) : Bits{};
      store(m[row / 2] + column, low >> 16 | high);
    }
  }
}

void transpose(Matrix target, Matrix source, Index rows, Index columns) {
  const auto transpose_rows = [&](Index row, Index count) FT_INLINE_LAMBDA {
    for (Index column = 0; column < columns; column += kLanes) {
      Vec block[kLanes];
      const float* from = source[row] + column;
      FT_UNROLL for (int i = 0; i < kLanes; ++i) {
        block[i] = i < count ? load(from + i * source.stride) : Vec{};
      }
      transpose(block);
      float* to = target[column] + row;
      FT_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * target.stride, block[i]);
    }
  };
  Index row = 0;
  for (; row + kLanes <= rows; row += kLanes) transpose_rows(row, kLanes);
  if (row < rows) transpose_rows(row, rows - row);
}
