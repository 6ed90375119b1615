// Both products of attention in bytes. backends/portable/_int8_softmax.py says how they round.
#pragma once

#include "softmax/row_products.h"

// Up to kTile queries as bytes.
struct ByteQueries {
  Buffer bytes;  // A row for each query; or, once `transpose` has run, a column.
  float scales[kTile], along_first[kTile], along_centre[kTile];
  uint32_t excess[kTile];  // What the keys' offset of 128 adds to a product.

  explicit ByteQueries(const SoftmaxCall& call);
};

// A tile of keys and values as bytes, and their products with queries and with weights.
class ByteProducts {
 public:
  explicit ByteProducts(const SoftmaxCall& call);

  // Before anything else of a block.
  void find_centre(const QueryBlock& block);
  // `scaled` are rows of floats, with zeros up to whole vectors.
  void round(ByteQueries& queries, Matrix scaled, Index count) const;

  // With a query in each lane. Scores and weights are keys x queries, and sums channels x queries.
  void transpose(ByteQueries& queries, Index count);
  void read_for_lanes(const KeyTile& keys);
  void score_lanes(Matrix scores, const ByteQueries& queries, const Patch& patch) const;
  void add_lanes(Matrix sums, Matrix weights, const Patch& patch, const float* shrink);

  // With a query in each row.
  void read_for_rows(const KeyTile& keys, const KeyTile& following);
  void score_rows(ScoreRow* scores, const ByteQueries& queries, Index rows) const;
  void add_rows(Matrix sums, ScoreRow* weights, Index rows);

 private:
  const SoftmaxCall& call_;
  const bool is_centred_;  // The rows of a cache are not.
  const Index depth_;      // Of a key, in fours.
  Index count_ = 0;
  Buffer floats_, own_keys_, own_values_;
  Buffer keys_;     // Plus 128: keys x depth for lanes, depth x keys for rows.
  Buffer values_;   // kTile / 4 x channels
  Buffer weights_;  // kTile / 4 x queries for lanes, queries x kTile / 4 for rows.
  const char *key_rows_[kTile], *value_rows_[kTile];
  float key_scales_[kTile], value_scales_[kTile];
  float shares_[kTile];        // 1 for a key that the centre was taken from, else 0.
  Index first_position_ = -1;  // Of the key that is multiplied in floats.
  uint64_t firsts_ = 0;        // A bit for each place in the tile that has it.

  float* first_key() const { return floats_[2]; }
  float* centre() const { return floats_[3]; }
  const char* run_of(const KeyTile& keys, const Tensor& tensor) const;
  void locate(const KeyTile& keys, const Tensor& tensor, const char** rows) const;
  void take_bytes(const Tensor& tensor, const char** rows, float* scales, Matrix own) const;
  void round_floats(const KeyTile& keys);
  void read(const KeyTile& keys);
  void mark_spoilt_keys();
};
