// What the kernels share that go through (rows, width) tensors row by row.
#pragma once

#include <cmath>

#include "core/runtime.h"
#include "dense/scratch.h"

struct DropoutCall {
  FT_FIELDS(
  Index seed;
  double dropout;  // Below 1.
  Index threads;
  )
};

// The bits of entry (i, j) are those that attention draws for query i and key j of its first head.
class RowDropout {
  static constexpr int kBits = 24;
  const uint32_t rows_;
  const int32_t threshold_;
  const float gain_;
  const Index width_;
  float* const columns_;  // Holds the bits of each column's seed.

 public:
  RowDropout(const DropoutCall& call, Index width, Scratch& scratch)
      : rows_(mix(uint32_t(call.seed))),
        threshold_(std::lrint(call.dropout * (1 << kBits))),
        gain_(1 / (1 - call.dropout)),
        width_(call.dropout ? width : 0),
        columns_(scratch.take(width_)) {
    const Bits first = (Bits)lane_numbers() + mix(~uint32_t(call.seed));
    for (Index j = 0; j < width_; j += kLanes) store(columns_ + j, mix(first + uint32_t(j)));
  }

  // It multiplies, as torch does, so a NaN that is dropped stays.
  void apply(Index i, float* row) const {
    const uint32_t seed = mix(rows_ + uint32_t(i));
    const Ints threshold = Ints{} + threshold_;
    const Vec gain = splat(gain_);
    const float* columns = columns_;
    for (Index j = 0, end = width_; j < end; j += kLanes) {
      const Ints bits = (Ints)(mix(load<Bits>(columns + j) ^ seed) >> (32 - kBits));
      store(row + j, load(row + j) * (bits >= threshold ? gain : Vec{}));
    }
  }
};

// Row i as padded floats: where it lies if it can be, else in `spare`.
inline const float* row_of(Rows rows, Index i, float* spare) {
  return rows.view(i, 1, {spare, 0}).data;
}

inline void add_row(float* target, const float* source, Index width) {
  for (Index j = 0; j < width; j += kLanes) add_to(target + j, load(source + j));
}

inline Index threads_for_rows(const Tensor& table, Index available) {
  constexpr double kWorkPerEntry = 8;  // In multiplications.
  return threads_for(kWorkPerEntry * table.size[0] * table.size[1], available);
}

// Calls Worker(call)(i) for each row of `table`, with one worker to a thread.
template <class Worker, class Call>
void each_row(const Call& call, const Tensor& table) {
  constexpr Index kTaskEntries = 1 << 15;
  const Index rows = table.size[0], share = ceil_div(kTaskEntries, table.size[1]);
  run_tasks(ceil_div(rows, share), threads_for_rows(table, call.threads), [&] {
    return [&, worker = Worker(call)](Index task) mutable {
      for (Index i = task * share; i < std::min(rows, (task + 1) * share); ++i) worker(i);
    };
  });
}
