#include "softmax/short.h"

#include "softmax/results.h"
#include "softmax/scores.h"

bool ShortAttention::suits(const SoftmaxForward& call) {
  for (const Tensor* tensor : {&call.q, &call.k, &call.v, &call.output}) {
    if (!Rows::of_head(*tensor, 0, 0).is_whole_vectors()) return false;
  }
  const bool sees_all = call.first <= 1 - call.length() && call.last >= call.keys() - 1;
  return sees_all && !(call.mask || call.indices || call.sinks || call.distance_bias ||
                       call.softcap || ScoreRule::has_biases(call) || call.dropout_threshold ||
                       call.int8 || call.wide_output || call.magnifies());
}

Span ShortAttention::keys_for(const SoftmaxForward& call, const QueryBlock& block) {
  constexpr Span kNone{0, -1};
  Span keys = block.sequence;
  if (keys.size() > kMostKeys) return kNone;
  if (!call.key_mask) return keys;
  const auto is_real = [&](Index j) { return call.key_mask.at<uint8_t>(block.n, j); };
  while (keys.size() && !is_real(keys.first)) ++keys.first;
  while (keys.size() && !is_real(keys.last)) --keys.last;
  for (Index j = keys.first; j < keys.last; ++j) {
    if (!is_real(j)) return kNone;
  }
  return keys;
}

ShortAttention::ShortAttention(const SoftmaxForward& call)
    : call_(call),
      queries_(scratch_.take(call.width(), kTile)),
      scores_(scratch_.take(kMostKeys, kTile)) {}

// Turns products into exp(score - peak).
void ShortAttention::exponentiate(Index lanes, Index keys, float* peaks, float* totals) const {
  each_strip(lanes, [=, scores = scores_](Index lane, auto vectors) FT_INLINE_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    Vec peak[kVectors], total[kVectors] = {};
    FT_UNROLL for (Vec& x : peak) x = splat(-kInfinity);
    for (Index j = 0; j < keys; ++j) {
      FT_UNROLL for (int v = 0; v < kVectors; ++v) {
        peak[v] = max(load(scores[j] + lane + v * kLanes), peak[v]);
      }
    }
    FT_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(peaks + lane + v * kLanes, peak[v]);
      peak[v] = shift_for(peak[v]);
    }
    for (Index j = 0; j < keys; ++j) {
      FT_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* const place = scores[j] + lane + v * kLanes;
        const Vec weight = exp(load(place) - peak[v]);
        total[v] += weight;
        store(place, weight);
      }
    }
    FT_UNROLL for (int v = 0; v < kVectors; ++v) store(totals + lane + v * kLanes, total[v]);
  });
}

// The tile's outputs, the queries that follow, and its share of the next block's keys and values.
void ShortAttention::announce(const QueryBlock& block, Span keys, Index tile,
                              const QueryBlock* next) const {
  Upcoming& upcoming = Upcoming::fresh();
  const Index tiles = ceil_div(block.count, kTile);
  block.announce(upcoming, tile, tile + 1, {&call_.output});
  block.announce(upcoming, tile + 1, tile + 2, {&call_.q});
  if (!next) return;
  if (tile + 1 == tiles) next->announce(upcoming, 0, 1, {&call_.q});
  if (call_.cu_seqlens) keys = next->sequence;
  const Index begin = keys.size() * tile / tiles, end = keys.size() * (tile + 1) / tiles;
  for (const Tensor* tensor : {&call_.k, &call_.v}) {
    Rows::of_head(*tensor, next->n, next->h / call_.group())
        .announce(upcoming, end - begin,
                  [start = keys.first + begin](Index j) { return start + j; });
  }
}

void ShortAttention::run(const QueryBlock& block, Span keys, const QueryBlock* next) {
  const auto rows = [&](const Tensor& tensor, Index head, Index start) {
    return Rows::of_head(tensor, block.n, head).in_place(start);
  };
  const Index key_head = block.h / call_.group();
  const Matrix k = rows(call_.k, key_head, keys.first), v = rows(call_.v, key_head, keys.first);
  const HeadResults results(call_, block.n, block.h);
  const float scale = call_.scale;
  for (Index tile = 0; tile * kTile < block.count; ++tile) {
    const Index start = block.start + tile * kTile;
    const Index count = std::min(kTile, block.count - tile * kTile);
    announce(block, keys, tile, next);
    transpose(queries_, rows(call_.q, block.h, start), count, call_.width());
    matmul(scores_, {Onto::kOverwriteScaled, &scale}, plain(k), queries_,
           {keys.size(), count, call_.width()});
    alignas(64) float peaks[kTile], totals[kTile], inverses[kTile];
    exponentiate(count, keys.size(), peaks, totals);
    for (Index i = 0; i < count; i += kLanes) {
      store(inverses + i, load(totals + i) == 0 ? Vec{} : 1 / load(totals + i));
    }
    matmul(rows(call_.output, block.h, start), {Onto::kOverwriteRows, inverses},
           transposed(scores_), v, {count, call_.value_width(), keys.size()});
    for (Index i = 0; (call_.lse || call_.peak) && i < count; ++i) {
      results.write_statistics(start + i, peaks[i], totals[i]);
    }
  }
}
