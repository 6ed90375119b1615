// Sums up a block of keys in a few centres. See `TopBlocks` in backends/calls.py.
#pragma once

#include <vector>

#include "core/tensor.h"

class Summary {
  const Index width_, centres_;
  Index count_ = 0;
  Buffer keys_, turned_, distances_;
  std::vector<Index> owners_, sizes_;

  void measure(const float* point, float* distances) const {
    each_strip(count_, [&](Index column, auto vectors) FT_INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      Vec sums[kVectors] = {};
      for (Index e = 0; e < width_; ++e) {
        FT_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec gap = load(turned_[e] + column + v * kLanes) - point[e];
          sums[v] += gap * gap;
        }
      }
      FT_UNROLL for (int v = 0; v < kVectors; ++v) store(distances + column + v * kLanes, sums[v]);
    });
  }

  // Each centre that owns keys becomes their mean.
  void average(Matrix centres) {
    std::fill(sizes_.begin(), sizes_.end(), 0);
    for (Index i = 0; i < count_; ++i) {
      float* centre = centres[owners_[i]];
      const bool first = !sizes_[owners_[i]]++;
      for (Index e = 0; e < width_; e += kLanes)
        store(centre + e, load(keys_[i] + e) + (first ? Vec{} : load(centre + e)));
    }
    for (Index c = 0; c < centres_; ++c) {
      for (Index e = 0; sizes_[c] && e < width_; e += kLanes)
        store(centres[c] + e, load(centres[c] + e) / float(sizes_[c]));
    }
  }

 public:
  Summary(Index block_size, Index width, Index centres)
      : width_(width),
        centres_(centres),
        keys_(block_size, width),
        turned_(whole_vectors(width), block_size),
        distances_(3, block_size),
        owners_(block_size),
        sizes_(centres) {}

  void start() { count_ = 0; }
  void add(const Rows& keys, Index position) { keys.read(position, keys_[count_++]); }

  void finish(Matrix centres) {
    if (!count_) return fill(centres, centres_, width_, [](auto...) { return Vec{}; });
    float *to_mean = distances_[0], *to_seeds = distances_[1], *to_latest = distances_[2];
    transpose(turned_, keys_, count_, width_);
    std::fill(owners_.begin(), owners_.end(), 0);
    average(centres);
    measure(centres[0], to_mean);
    std::fill_n(to_seeds, count_, kInfinity);
    for (Index c = 0; c < centres_; ++c) {
      Index seed = 0;
      float farthest = 0;
      for (Index i = 0; i < count_; ++i) {
        const float distance = std::min(to_mean[i], to_seeds[i]);
        if (distance > farthest) farthest = distance, seed = i;
      }
      std::copy_n(keys_[seed], whole_vectors(width_), centres[c]);
      measure(centres[c], to_latest);
      for (Index i = 0; i < count_; ++i) {
        owners_[i] = to_latest[i] < to_seeds[i] ? c : owners_[i];
        to_seeds[i] = std::min(to_seeds[i], to_latest[i]);
      }
    }
    average(centres);
  }
};
