// Softmax attention for queries that are too few to fill a vector.
#pragma once

#include <optional>

#include "softmax/bytes.h"
#include "softmax/running.h"

// Up to this many queries are faster as rows than as lanes.
constexpr Index kFewQueries = 8;

// A row is one query of one head. Rows that share a key head read its keys and values together.
class RowAttention {
 public:
  static constexpr Index kMostRows = 4 * kBundle;

  // For up to `rows` <= kMostRows at a time.
  RowAttention(const SoftmaxForward& call, Index rows);

  // Starts on `count` rows from number `first`, where each query of the block has a row for each
  // of `heads` heads from its own on.
  void open(const QueryBlock& block, Index heads, Index first, Index count);
  void meet(KeyTile keys);
  // Writes the results, or else adds to `running`.
  void close(RunningSums* running = nullptr);

  // What the rows have summed so far can be saved, and merged with the sums over other keys.
  static Index state_width(const SoftmaxCall& call) {
    return whole_vectors(call.value_width()) + 2 * kLanes;
  }
  void save(Matrix target) const;
  void reset();
  void merge(Matrix saved);

 private:
  const SoftmaxForward& call_;
  TileRows keys_, values_;
  std::optional<ByteProducts> bytes_;
  ByteQueries rounded_;
  Buffer memory_;
  // A row of the state is its sums, a vector of partial totals and a vector of its peak.
  const Index total_at_, peak_at_;
  const Matrix state_, queries_;
  float *const spare_row_, *const zeros_;

  Index n_, count_, heads_[kMostRows];
  Places places_;
  alignas(64) ScoreRow scores_[kMostRows], bias_[kMostRows];

  bool read_mask(const KeyTile& keys);
  bool is_within_reach(const KeyTile& keys) const;
  void meet_in_bytes(KeyTile keys, bool plain);
  void apply_rule(const KeyTile& keys);
  void hide_values(const KeyTile& keys);
  Vec raise_peak(Index row, Vec peak);
  void exponentiate(Index row, const KeyTile& keys);
};

// A whole call, neither packed nor with listed keys. It suits up to kFewQueries queries.
void decode(const SoftmaxForward& call, const Tensor* owners = nullptr);
