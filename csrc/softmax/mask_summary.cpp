#include "softmax/mask_summary.h"

MaskSummary::MaskSummary(const Tensor& mask) : mask_(mask) {
  constexpr double kMostCells = 1 << 24;  // Only overlapping strides make a mask this large.
  if (!mask) return;
  double cells = 1;
  for (int axis = 0; axis < 4; ++axis) {
    distinct_[axis] = mask.stride[axis] ? mask.size[axis] : 1;
    cells *= axis < 2 ? distinct_[axis] : ceil_div(distinct_[axis], kTile);
  }
  if (cells <= kMostCells) cells_ = std::vector<std::atomic<uint8_t>>(size_t(cells));
}

unsigned MaskSummary::inspect(Index n, Index h, Index first_query, Index first_key) const {
  const int32_t count = std::min(kTile, distinct_[3] - first_key);
  const Rows rows = Rows::of_matrix(mask_, n, h).columns(first_key, count);
  const Index end = std::min(first_query + kTile, distinct_[2]);
  const Index bytes = count * mask_.element_size();
  const bool adjacent = mask_.stride[3] == 1;
  unsigned allowed = 0, altered = 0;
  for (Index i = first_query; i < end && !(allowed && altered); ++i) {
    // In a cell that is not mixed, the rows mostly repeat.
    if (i > first_query && adjacent &&
        !std::memcmp(rows.address(i), rows.address(first_query), bytes))
      continue;
    float entries[kTile];
    rows.read(i, entries);
    for (int32_t j = 0; j < count; j += kLanes) {
      const Vec added = load(entries + j);
      const unsigned real = (1u << std::min(kLanes, count - j)) - 1;
      allowed |= lanes_not_at_most(added, splat(-kInfinity)) & real;
      altered |= lanes_not_at_most(max(-added, added), Vec{}) & real;
    }
  }
  return (allowed ? +kAllows : 0) | (altered ? +kAlters : 0);
}

unsigned MaskSummary::of(Index n, Index h, Span queries, Span keys) const {
  if (cells_.empty()) return kMixed;
  const auto along = [&](int axis, Index index) { return distinct_[axis] == 1 ? 0 : index; };
  const Index rows = ceil_div(distinct_[2], kTile), columns = ceil_div(distinct_[3], kTile);
  const Index matrix = along(0, n) * distinct_[1] + along(1, h);
  unsigned found = 0;
  for (Index i = along(2, queries.first) / kTile; i <= along(2, queries.last) / kTile; ++i) {
    for (Index j = along(3, keys.first) / kTile; j <= along(3, keys.last) / kTile; ++j) {
      // Threads that race for a cell store the same value.
      std::atomic<uint8_t>& cell = cells_[(matrix * rows + i) * columns + j];
      unsigned flags = cell.load(std::memory_order_relaxed);
      if (!flags)
        cell.store(flags = inspect(n, h, i * kTile, j * kTile), std::memory_order_relaxed);
      if ((found |= flags) == kMixed) return kMixed;
    }
  }
  return found;
}
