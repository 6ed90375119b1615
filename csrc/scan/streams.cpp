#include "scan/streams.h"

#include "core/runtime.h"

namespace {

constexpr Index kShortestSegment = 256;
// Of a bundle. Its states must stay in the second-level cache.
constexpr Index kMostHeads = 8, kMostStateBytes = 256 << 10;

}  // namespace

void announce(const ScanCall& call, const Stream& stream, Range tokens, Tensors by_key,
              Tensors by_query) {
  Upcoming& upcoming = Upcoming::fresh();
  if (tokens.size() <= 0) return;
  const auto add = [&](Tensors tensors, Index head) {
    for (const Tensor* tensor : tensors) {
      if (!tensor || !*tensor) continue;
      Rows::of_head(*tensor, stream.n, head)
          .announce(upcoming, tokens.size(), [start = tokens.begin](Index i) { return start + i; });
    }
  };
  // Keys that begin and end with padding are taken to be nothing else.
  const auto is_real = [&](Index t) { return call.key_mask.allows(stream.n, t); };
  if (by_key.size() && (is_real(tokens.begin) || is_real(tokens.end - 1))) add(by_key, stream.g);
  for (Index h = stream.g * call.group(); h < (stream.g + 1) * call.group(); ++h) add(by_query, h);
}

Streams::Streams(const ScanCall& call) : call(call) {
  const Index tokens = call.q.size[1] * call.group() + call.k.size[1];
  const double state = double(call.key_heads()) * (call.width() + 16) * (call.value_width() + 16);
  threads = threads_for(state * (call.q.size[0] * tokens + 8 * call.sequences()), call.threads);
  // A delta segment acts on the state through a full matrix, which costs more than it saves.
  if (const Index units = count(); units && !call.beta) {
    const Index longest = std::max(call.q.size[1], call.k.size[1]);
    segments = std::max<Index>(1, std::min(threads / units, longest / kShortestSegment));
  }
}

Stream Streams::operator[](Index task) const {
  const Index segment = task % segments, unit = task / segments, sequence = unit / call.key_heads();
  const auto cut = [&](Index length) {
    Range whole{0, length};
    if (call.cu_seqlens) {
      whole = {call.cu_seqlens.at<Index>(sequence), call.cu_seqlens.at<Index>(sequence + 1)};
    }
    const Index size = whole.end - whole.begin;
    return Range{whole.begin + size * segment / segments,
                 whole.begin + size * (segment + 1) / segments};
  };
  return {sequence,
          call.cu_seqlens ? 0 : sequence,
          unit % call.key_heads(),
          cut(call.q.size[1]),
          cut(call.k.size[1]),
          segment == 0,
          segment + 1 == segments};
}

Index Streams::bundle(Index states) const {
  // Within a single chunk, each head is done before the next one starts anyway.
  if (segments > 1 || std::max(call.q.size[1], call.k.size[1]) <= kChunk) return 1;
  // Packed sequences differ in length, so each of them must spread evenly by itself.
  const Index equal_streams = call.cu_seqlens ? call.key_heads() : count();
  const double state_bytes = 4.0 * states * call.width() * call.value_width();
  for (Index heads = std::min(call.key_heads(), kMostHeads); heads > 1; --heads) {
    if (call.key_heads() % heads || heads * state_bytes > kMostStateBytes) continue;
    if (ceil_div(equal_streams / heads, threads) * heads == ceil_div(equal_streams, threads)) {
      return heads;
    }
  }
  return 1;
}

// Threads that write neighboring heads reach a fresh page together, and each would clear all of it.
void Streams::prepare(Tensors outputs) const {
  constexpr Index kHugePage = 2 << 20;
  for (const Tensor* output : outputs) {
    prepare_output(*output);
    const Index pages = output->bytes() / kHugePage;
    if (threads == 1 || pages < 2) continue;
    run_tasks(pages, threads,
              [&] { return [&](Index page) { output->data[page * kHugePage] = 0; }; });
  }
}
