// How a query's running sums become the results of a forward pass.
#pragma once

#include <cmath>

#include "softmax/call.h"

// The results of one sample and head.
class HeadResults {
  const SoftmaxForward& call_;
  const Index n_, h_;
  const Rows output_;
  const float sink_, gain_;

 public:
  HeadResults(const SoftmaxForward& call, Index n, Index h)
      : call_(call),
        n_(n),
        h_(h),
        output_(Rows::of_head(call.output, n, h)),
        sink_(call.sinks ? call.sinks.at<float>(h) : -kInfinity),
        gain_(call.dropout_gain) {}

  // `sums` and `total` are those of exp(score - peak), with the values and without. `wide_sums`
  // are the same as `sums`, or more exact.
  FT_INLINE void write(Index position, const float* sums, const float* wide_sums, float peak,
                       float total) const {
    float factor = gain_;
    if (sink_ != -kInfinity) {
      const float highest = std::max(peak, sink_), shrink = std::exp(peak - highest);
      total = total * shrink + std::exp(sink_ - highest);
      factor *= shrink, peak = highest;
    }
    factor = total == 0 ? 0 : factor / total;
    output_.write(position, sums, factor);
    if (call_.wide_output) {
      Rows::of_head(call_.wide_output, n_, h_).write(position, wide_sums, factor);
    }
    write_statistics(position, peak, total);
  }

  FT_INLINE void write_statistics(Index position, float peak, float total) const {
    if (call_.lse) call_.lse.at<float>(n_, position, h_) = peak + std::log(total);
    if (call_.peak) {
      call_.peak.at<float>(n_, h_, position) = peak == -kInfinity ? 0 : peak;
      call_.total.at<float>(n_, h_, position) = total;
    }
  }
};
