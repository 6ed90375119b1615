// The two products of attention for a few queries, with channels in the lanes. Keys and values are
// read where they lie and in their own dtype, once for several queries.
#pragma once

#include "softmax/tiles.h"

// The most queries whose sums share the registers.
constexpr Index kBundle = 4;

using ScoreRow = float[kTile];

// The keys or the values of a tile.
class TileRows {
 public:
  // Bfloat16s are widened in place by a shift and by a mask, which yields the even channels of two
  // vectors and then the odd ones. The other side of a product must be in that order too.
  enum Format { kFloat32, kFloat16, kSplitBfloat16, kInt8, kInt16 };

  const Format format;
  const Index width;
  Index count = 0;
  Index run_bytes = 0;      // Of all located rows, if they lie end to end.
  const char* rows[kTile];  // Beyond `count`, up to whole groups, the first one again.

  explicit TileRows(const Tensor& tensor);
  // Points at the rows in the caller's memory.
  void locate(const KeyTile& keys);
  // If no format fits them there, converts them to floats and points at those.
  void prepare(const KeyTile& keys);
  // The products leave out the scales of integers. This multiplies entry j of each row by one.
  void scale(ScoreRow* table, Index queries) const;
  // Between a row of floats in its natural order, and that in which the products take it.
  void to_own_order(float* row) const;
  void to_natural_order(float* row) const;
  // The bytes of a located row that are worth asking for in advance.
  Index bytes_to_prefetch() const { return bytes_to_prefetch_; }

 private:
  const Tensor& tensor_;
  Buffer converted_;
  Index bytes_to_prefetch_;
};

// scores[i][j] = queries[i] . keys[j], for i < count. Both need room for whole bundles.
// Meanwhile the `next` rows are fetched from memory.
void score_rows(ScoreRow* scores, Matrix queries, Index count, const TileRows& keys,
                const TileRows& next);

// sums[i] += the sum over j of weights[i][j] values[j]; otherwise as above.
void add_rows(Matrix sums, const ScoreRow* weights, Index count, const TileRows& values,
              const TileRows& next);
