// Softmax attention over a few hundred keys that every query sees, as in an encoder. All of a
// query's scores are at hand at once, so nothing is rescaled, and keys, values and outputs are used
// where they lie. With narrow heads, the copies of the tiled kernel take as long as its products.
#pragma once

#include "dense/scratch.h"
#include "softmax/tiles.h"

class ShortAttention {
  const SoftmaxForward& call_;
  Scratch scratch_;
  const Matrix queries_, scores_;  // Each has a query in a lane.

  void exponentiate(Index lanes, Index keys, float* peaks, float* totals) const;
  void announce(const QueryBlock& block, Span keys, Index tile, const QueryBlock* next) const;

 public:
  static constexpr Index kMostKeys = 256;

  // Whether its tensors are floats in whole vectors, and no option changes or hides a score.
  static bool suits(const SoftmaxForward& call);
  // For such a call: the block's real keys, if they are one short run. Otherwise none.
  static Span keys_for(const SoftmaxForward& call, const QueryBlock& block);

  explicit ShortAttention(const SoftmaxForward& call);
  void run(const QueryBlock& block, Span keys, const QueryBlock* next);
};
