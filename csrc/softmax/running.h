// A query that belongs to several groups meets their keys in separate blocks.
#pragma once

#include "softmax/results.h"
#include "softmax/scores.h"

// The sums of a run of queries over the blocks so far.
class RunningSums {
  const Index width_;
  Buffer sums_;
  std::vector<float> peaks_, totals_;
  Span queries_{};

 public:
  explicit RunningSums(const SoftmaxCall& call)
      : width_(call.value_width()), sums_(std::min(call.length(), kLongestPart), width_) {}

  void start(Span queries) {
    queries_ = queries;
    sums_.clear(queries.size());
    peaks_.assign(queries.size(), -kInfinity);
    totals_.assign(queries.size(), 0);
  }

  // `peaks` has room for whole vectors.
  void add(const int32_t* positions, Index count, Matrix sums, const float* peaks,
           const float* totals) {
    for (Index lane = 0; lane < count; lane += kLanes) {
      const Index lanes = std::min<Index>(kLanes, count - lane);
      Vec before{};
      for (Index i = 0; i < lanes; ++i) before[i] = peaks_[positions[lane + i] - queries_.first];
      const Vec peak = max(before, load(peaks + lane));
      const Vec kept = exp(before - shift_for(peak)),
                added = exp(load(peaks + lane) - shift_for(peak));
      for (Index i = 0; i < lanes; ++i) {
        const Index query = positions[lane + i] - queries_.first;
        peaks_[query] = peak[i];
        totals_[query] = totals_[query] * kept[i] + totals[lane + i] * added[i];
        float* row = sums_[query];
        for (Index d = 0; d < width_; d += kLanes) {
          store(row + d, load(row + d) * kept[i] + load(sums[lane + i] + d) * added[i]);
        }
      }
    }
  }

  void finish(const HeadResults& results) const {
    for (Index i = 0; i < queries_.size(); ++i) {
      results.write(queries_.first + i, sums_[i], sums_[i], peaks_[i], totals_[i]);
    }
  }
};
