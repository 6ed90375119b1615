// Products of small matrices of bytes. Each float's place holds four of them, along the depth.
#pragma once

#include "core/byte_dots.h"
#include "core/matrix.h"
#include "core/upcoming.h"

// Within each 16 bytes, the entries of one half of a and of b, in turns.
template <class Entry, int Half, int... Place>
FT_INLINE Bits zipped(Bits a, Bits b, std::integer_sequence<int, Place...>) {
  typedef Entry Entries __attribute__((vector_size(sizeof(Vec))));
  constexpr int kRun = 16 / sizeof(Entry), kAll = sizeof...(Place);
  constexpr auto source = [](int i) {
    return i / kRun * kRun + (Half * kRun + i % kRun) / 2 + i % 2 * kAll;
  };
#if defined(__clang__)
  return (Bits)__builtin_shufflevector((Entries)a, (Entries)b, source(Place)...);
#else
  return (Bits)__builtin_shuffle((Entries)a, (Entries)b, Entries{source(Place)...});
#endif
}

template <class Entry>
FT_INLINE void zip(Bits& a, Bits& b) {
  constexpr auto places = std::make_integer_sequence<int, sizeof(Vec) / sizeof(Entry)>();
  const Bits low = zipped<Entry, 0>(a, b, places);
  b = zipped<Entry, 1>(a, b, places), a = low;
}

struct DealtToRuns {
  static constexpr int of(int lane) { return lane % 4 * (kLanes / 4) + lane / 4; }
};

// Entry i of the 4 * kLanes targets gets byte `first + i` of each of four rows.
FT_INLINE void interleave(float* target, const char* const* rows, Index first) {
  Bits x[4];
  FT_UNROLL for (int i = 0; i < 4; ++i) {
    const Vec row = load(rows[i] + first);
    x[i] = (Bits)shuffle<DealtToRuns>(row, row, std::make_integer_sequence<int, kLanes>());
  }
  zip<uint8_t>(x[0], x[1]), zip<uint8_t>(x[2], x[3]);
  zip<uint16_t>(x[0], x[2]), zip<uint16_t>(x[1], x[3]);
  store(target, x[0]), store(target + kLanes, x[2]);
  store(target + 2 * kLanes, x[1]), store(target + 3 * kLanes, x[3]);
}

// Asks for the share of the upcoming lines that goes with so much work.
FT_INLINE void fetch_some(Upcoming& upcoming, Index work) {
  if (upcoming.is_empty()) return;
  const Upcoming::Lines lines = upcoming.take(work, work);
  for (Index i = 0; i < lines.count; ++i) prefetch(lines.addresses[i]);
}

enum class Unsigned { kLeft, kRight };

template <class Dots, Unsigned Side, int Height, int Vectors, class Finish>
FT_INLINE void multiply_byte_block(Left a, Matrix b, Index depth, Index row, Index column,
                                   Finish finish) {
  Bits sums[Height][Vectors] = {};
  const float *left = a.data + row * a.row_stride, *right = b.data + column;
  for (Index step = 0; step < depth; ++step, left += a.depth_stride, right += b.stride) {
    Bits held[Vectors];
    FT_UNROLL for (int v = 0; v < Vectors; ++v) held[v] = load<Bits>(right + v * kLanes);
    FT_UNROLL for (int i = 0; i < Height; ++i) {
      const Bits four = Bits{} + load<uint32_t>(left + i * a.row_stride);
      FT_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[i][v] = Side == Unsigned::kLeft ? Dots::add_four(sums[i][v], four, held[v])
                                             : Dots::add_four(sums[i][v], held[v], four);
      }
    }
  }
  FT_UNROLL for (int i = 0; i < Height; ++i) {
    FT_UNROLL for (int v = 0; v < Vectors; ++v) finish(row + i, column + v * kLanes, sums[i][v]);
  }
}

template <class Dots, Unsigned Side, class Finish>
__attribute__((noinline, flatten)) void multiply_bytes_by(Left a, Matrix b, Extent extent,
                                                          Finish finish) {
  Upcoming& upcoming = Upcoming::mine();
  each_strip<kRegisters / 8>(extent.columns, [&](Index column, auto vectors) FT_INLINE_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    const auto block = [&](Index row, auto height) FT_INLINE_LAMBDA {
      fetch_some(upcoming, extent.depth * kVectors);
      multiply_byte_block<Dots, Side, decltype(height)::value, kVectors>(a, b, extent.depth, row,
                                                                         column, finish);
    };
    Index row = 0;
    for (; row + 4 <= extent.rows; row += 4) block(row, std::integral_constant<int, 4>());
    if (extent.rows - row == 3) return block(row, std::integral_constant<int, 3>());
    for (; row < extent.rows; ++row) block(row, std::integral_constant<int, 1>());
  });
}

// Calls finish(row, column, sums) for each vector of a b. The bytes of one side are unsigned, and
// the products of two neighbours must fit 16 bits together.
template <Unsigned Side, class Finish>
FT_INLINE void multiply_bytes(bool fused, Left a, Matrix b, Extent extent, Finish finish) {
  fused ? multiply_bytes_by<FusedDots, Side>(a, b, extent, finish)
        : multiply_bytes_by<PlainDots, Side>(a, b, extent, finish);
}
