// Working memory that costs nothing to get: a decoding step calls hundreds of short kernels.
#pragma once

#include <vector>

#include "core/tensor.h"

// Hands out a block that its thread keeps, then the heap. A thread may have one at a time.
class Scratch {
  static constexpr Index kKept = 1 << 19, kLine = 16;  // Floats. Only touched pages take memory.
  Index used_ = 0;
  std::vector<Buffer> overflow_;

 public:
  // One that may live beside another.
  static Scratch on_heap() {
    Scratch scratch;
    scratch.used_ = kKept;
    return scratch;
  }

  // Uninitialised. Rows are an odd number of cache lines apart, and so spread over the cache.
  Matrix take(Index rows, Index columns) {
    static thread_local const Buffer kept(1, kKept);
    const Index stride = (ceil_div(columns, kLine) | 1) * kLine;
    if (rows > (kKept - used_) / stride) return overflow_.emplace_back(rows, columns);
    return {kept.data + std::exchange(used_, used_ + rows * stride), stride};
  }
  float* take(Index columns) { return take(1, columns).data; }
};

// prepare_output for a contiguous (rows, width) tensor, which may be absent.
inline void prepare_table(Tensor table) {
  table.size[2] = table.size[3] = 1;
  prepare_output(table);
}
