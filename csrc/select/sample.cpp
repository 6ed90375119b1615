// From logits to the next token. See models/_sampling.py, which has the portable form.
#include <cmath>
#include <vector>

#include "core/runtime.h"
#include "dense/scratch.h"

namespace {

struct Arguments {
  FT_FIELDS(
  Tensor logits;  // (N, vocabulary)
  Tensor shares;  // Float32 (N,), within (0, 1]. Absent for the likeliest token.
  Tensor tokens;  // int64 (N,): -1 where the largest logit is not finite.
  double temperature, top_p;
  Index top_k, threads;  // A top_k of 0 is no limit.
  )
};

// The first of `count` whose running total reaches `share` of the whole.
template <class Weight>
Index reaching(Index count, double share, Weight weight) {
  double whole = 0, total = 0;
  for (Index i = 0; i < count; ++i) whole += weight(i);
  for (Index i = 0; i + 1 < count; ++i) {
    if ((total += weight(i)) >= share * whole) return i;
  }
  return count - 1;
}

Index draw(const Arguments& call, const float* logits, float* weights, Index count, float peak,
           double share) {
  Vec totals{};
  for (Index i = 0; i < count; i += kLanes) {
    store(weights + i, exp((load(logits + i) - peak) / float(call.temperature)));
    totals += load(weights + i);
  }
  if (!call.top_k && call.top_p >= 1)
    return reaching(count, share, [=](Index i) { return weights[i]; });

  // Those below this add up to less than 1 - top_p, so they need not be sorted.
  const float negligible =
      call.top_k ? 0 : std::min<float>((1 - call.top_p) * sum(totals) / count, 1);
  std::vector<int32_t> order;
  for (Index i = 0; i < count; ++i) {
    if (weights[i] >= negligible) order.push_back(i);
  }
  const auto is_likelier = [=](int32_t a, int32_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  const Index most = call.top_k ? std::min<Index>(call.top_k, order.size()) : order.size();
  call.top_k ? std::partial_sort(order.begin(), order.begin() + most, order.end(), is_likelier)
             : std::sort(order.begin(), order.end(), is_likelier);
  double whole = call.top_k ? 0 : sum(totals), total = weights[order[0]];
  for (Index i = 0; call.top_k && i < most; ++i) whole += weights[order[i]];
  Index kept = 1;
  while (kept < most && total < call.top_p * whole) total += weights[order[kept++]];
  return order[reaching(kept, share, [&](Index i) { return weights[order[i]]; })];
}

Index sample_row(const Arguments& call, Index n) {
  const Index count = call.logits.size[1];
  Scratch scratch;
  float* logits = scratch.take(count);
  Rows::of_table(call.logits).read(n, logits);
  std::fill(logits + count, logits + whole_vectors(count), -kInfinity);
  Vec peaks = splat(-kInfinity);
  unsigned nans = 0;
  for (Index i = 0; i < count; i += kLanes) {
    peaks = max(load(logits + i), peaks);
    nans |= lanes_not_at_most(load(logits + i), splat(kInfinity));
  }
  const float peak = largest(peaks);
  if (nans || !std::isfinite(peak)) return -1;
  if (call.shares)
    return draw(call, logits, scratch.take(count), count, peak, call.shares.at<float>(n));
  Index start = 0;
  while (lanes_not_at_most(splat(peak), load(logits + start)) == (1u << kLanes) - 1)
    start += kLanes;
  return std::find(logits + start, logits + count, peak) - logits;
}

void sample(const Arguments& call) {
  const Index batch = call.logits.size[0];
  run_tasks(batch, threads_for(4. * batch * call.logits.size[1], call.threads),
            [&] { return [&](Index n) { call.tokens.at<Index>(n) = sample_row(call, n); }; });
}

}  // namespace

FT_KERNEL(sample)
