// What a dense mask does to each tile, so that most tiles need not read it.
#pragma once

#include <atomic>
#include <vector>

#include "softmax/call.h"

// One byte for each cell of kTile x kTile entries, filled in by the first thread that asks.
// Samples and heads that share the mask's memory share its cells.
class MaskSummary {
 public:
  // What some entry does. Every entry does one or both.
  enum : unsigned { kAllows = 1, kAlters = 2, kMixed = kAllows | kAlters };

  explicit MaskSummary(const Tensor& mask);
  // The flags of all the cells that these queries and keys touch.
  unsigned of(Index n, Index h, Span queries, Span keys) const;

 private:
  const Tensor& mask_;
  Index distinct_[4];  // Entries along each axis: 1 if it is expanded.
  mutable std::vector<std::atomic<uint8_t>> cells_;

  unsigned inspect(Index n, Index h, Index first_query, Index first_key) const;
};
