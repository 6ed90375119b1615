// What the kernels share that go through (rows, width) tensors row by row.
#pragma once

#include <cmath>

#include "core/runtime.h"
#include "dense/scratch.h"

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
  const Index rows = table.size[0], threads = threads_for_rows(table, call.threads);
  const Index share = std::min(ceil_div(kTaskEntries, table.size[1]), rows / threads + 1);
  run_tasks(ceil_div(rows, share), threads, [&] {
    return [&, worker = Worker(call)](Index task) mutable {
      for (Index i = task * share; i < std::min(rows, (task + 1) * share); ++i) worker(i);
    };
  });
}
