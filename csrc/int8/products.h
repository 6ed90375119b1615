// Rounded rows times packed weights. The sums over a whole depth stay in registers, as exact
// integers. Then land(row, column, vector) takes them, times the row's scale.
#pragma once

#include <atomic>

#include "core/byte_dots.h"
#include "core/matrix_unit.h"
#include "dense/scratch.h"
#include "int8/packed.h"

enum class Dots : uint64_t { kPlain = word("plain"), kFused = word("fused"), kUnit = word("unit") };

constexpr Index kTaskRows = 192, kSquare = 32;  // The first is whole tiles of any kind.
constexpr Index kPanel = 64;
constexpr int kLinesAtOnce = 4;          // In one turn of a tile's loop. Any depth has a multiple.
constexpr int kWidest = kRegisters / 8;  // Vectors in a tile of several rows.

// Rows that are rounded for a product, as by `split_rows` in backends/int8.py. After them come the
// remainders of those that were rounded too coarsely.
class Factors {
  const Dots dots_;
  const Index fewest_steps_;

  FT_INLINE void set(Index row, Index owner, float scale, const float* source, Index depth) {
    rounded[row] = round_by(scale, source, depth, (*this)[row]), owners[row] = owner;
    if (dots_ == Dots::kPlain) PlainDots::append_excess((*this)[row], depth);
  }

 public:
  const Matrix bytes;
  // Set it to the number of rows before the first `round`. Threads may then round different rows.
  std::atomic<Index> count{0};
  Rounded rounded[2 * kTaskRows];
  int32_t owners[2 * kTaskRows];  // The row that each is a part of.

  Factors(Scratch& scratch, Index rows, Index depth, Dots dots, Index fewest_steps)
      : dots_(dots),
        fewest_steps_(fewest_steps),
        bytes(scratch.take(2 * rows + kSquare, depth / (dots == Dots::kPlain ? 2 : 4))) {}

  int8_t* operator[](Index row) const { return reinterpret_cast<int8_t*>(bytes[row]); }

  static FT_INLINE float scale_for(const float* source, Index depth) {
    return scale_of<true, int8_t>(source, depth);
  }

  // It may overwrite the source.
  void round(Index row, float scale, float* source, Index depth) {
    set(row, row, scale, source, depth);
    if (!rounded[row].size || rounded[row].size >= fewest_steps_ * depth) return;
    for (Index e = 0; e < depth; e += kLanes) {
      const Vec kept = from_int8(load<Bytes>((*this)[row] + e)) * rounded[row].scale;
      store(source + e, load(source + e) - unfused(kept));
    }
    set(count++, row, scale_for(source, depth), source, depth);
  }
};

// Up to kPanel outputs of a weight, in blocks of lines.
struct Panel {
  const char* data;
  Index block_bytes, lines, columns;
  uintptr_t next;  // The panel that is fetched meanwhile, or 0.

  const char* column(size_t j) const {
    return data + j / kBlockOutputs * block_bytes + j % kBlockOutputs * 4;
  }
};

// Spreads the fetching of the next panel evenly over the work on this one, so that neither the
// memory nor the arithmetic idles. A line of each block is due whenever `period` sums have
// advanced.
struct Fetch {
  static constexpr Index kNever = Index{1} << 60;
  uintptr_t line;
  Index period, due;

  FT_INLINE void advance(Index sums, int lines, Index block_bytes) {
    if ((due -= sums) >= 0) return;
    due += period;
    FT_UNROLL for (int i = 0; i < lines; ++i, line += kBlockLine) {
      FT_UNROLL for (int b = 0; b < kPanel / kBlockOutputs; ++b) prefetch(line + b * block_bytes);
    }
  }
};

template <class Way, int Tall, int Wide, class Land>
__attribute__((noinline)) void tile(const Factors& x, const Panel& weight, Index row, Index column,
                                    Fetch& shared_fetch, const Land& land) {
  Fetch fetch = shared_fetch;
  const char* columns[Wide];
  FT_UNROLL for (int v = 0; v < Wide; ++v) columns[v] = weight.column(column + v * kLanes);
  const Index lines = weight.lines;
  const int8_t* const first = x[row];
  const Index stride = 4 * x.bytes.stride;
  const Rounded* const rounded = x.rounded + row;
  Bits sums[Tall][Wide];
  FT_UNROLL for (int r = 0; r < Tall; ++r) {
    const uint32_t excess = Way::kKeepsOffset ? uint32_t(rounded[r].sum) * kWeightOffset : 0;
    FT_UNROLL for (int v = 0; v < Wide; ++v) sums[r][v] = Bits{} - excess;
  }
  for (Index line = 0; line < lines; line += kLinesAtOnce) {
    fetch.advance(Tall * Wide * kLanes, kLinesAtOnce, weight.block_bytes);
    FT_UNROLL for (int step = 0; step < kLinesAtOnce; step += Way::kLines) {
      Bits stored[Wide][Way::kLines];
      FT_UNROLL for (int v = 0; v < Wide; ++v) {
        FT_UNROLL for (int i = 0; i < Way::kLines; ++i) {
          stored[v][i] = load<Bits>(columns[v] + (line + step + i) * kBlockLine);
        }
      }
      FT_UNROLL for (int r = 0; r < Tall; ++r) {
        const int8_t* factors = first + r * stride + 4 * (line + step);
        FT_UNROLL for (int v = 0; v < Wide; ++v) {
          sums[r][v] = Way::add(sums[r][v], stored[v], factors, 4 * lines);
        }
      }
    }
  }
  shared_fetch = fetch;
  const Land own = land;  // No store can change a copy, so it stays in registers.
  FT_UNROLL for (int r = 0; r < Tall; ++r) {
    const float scale = rounded[r].scale;
    FT_UNROLL for (int v = 0; v < Wide; ++v) {
      own(row + r, column + v * kLanes, __builtin_convertvector((Ints)sums[r][v], Vec) * scale);
    }
  }
}

// The tiles of `tall` <= Tall rows.
template <class Way, int Tall, class Land>
FT_INLINE void strip(const Factors& x, const Panel& weight, Index row, Index tall, Fetch& fetch,
                     const Land& land) {
  if constexpr (Tall > 1) {
    if (tall < Tall) return strip<Way, Tall - 1>(x, weight, row, tall, fetch, land);
  }
  constexpr int kWide = Tall == 1 ? 4 : kWidest;
  Index j = 0;
  for (; j + kWide * kLanes <= weight.columns; j += kWide * kLanes) {
    tile<Way, Tall, kWide>(x, weight, row, j, fetch, land);
  }
  for (; j < weight.columns; j += kLanes) tile<Way, Tall, 1>(x, weight, row, j, fetch, land);
}

// Covers the rows with as few strips as can be, of even heights: a low one waits for its loads.
template <class Way, class Land>
void cover(const Factors& x, Index rows, const Panel& weight, const Land& land) {
  Fetch fetch{weight.next, rows * weight.columns, weight.next ? 0 : Fetch::kNever};
  Index strips = ceil_div(rows, Way::kRows);
  for (Index row = 0, tall; strips; row += tall, --strips) {
    tall = strips > Way::kRows ? Way::kRows : ceil_div(rows - row, strips);
    strip<Way, Way::kRows>(x, weight, row, tall, fetch, land);
  }
}

template <class Land>
void cover_on_unit(const Factors& x, Index rows, const Panel& weight, const Land& land) {
  alignas(64) float square[kSquare][kSquare];
  for (Index row = 0; row < rows; row += kSquare) {
    for (Index column = 0; column < weight.columns; column += kSquare) {
      const Index columns = std::min(kSquare, weight.columns - column);
      const char* block = weight.column(column);
      MatrixUnit::multiply_bytes({square[0], kSquare}, x[row], 4 * x.bytes.stride, block,
                                 block + (columns > kBlockOutputs ? weight.block_bytes : 0),
                                 4 * weight.lines);
      for (Index i = 0; i < std::min(kSquare, rows - row); ++i) {
        const Rounded rounded = x.rounded[row + i];
        for (Index j = 0; j < columns; j += kLanes) {
          const Bits sums = load<Bits>(square[i] + j) - uint32_t(rounded.sum) * kWeightOffset;
          land(row + i, column + j, __builtin_convertvector((Ints)sums, Vec) * rounded.scale);
        }
      }
    }
  }
}

// With kUnit, a MatrixUnit must be alive.
template <class Land>
void multiply_bytes(Dots dots, const Factors& x, const Panel& weight, Land land) {
  const Index rows = x.count;
  dots == Dots::kUnit    ? cover_on_unit(x, rows, weight, land)
  : dots == Dots::kFused ? cover<FusedDots>(x, rows, weight, land)
                         : cover<PlainDots>(x, rows, weight, land);
}
