#include "scan/segments.h"

#include "core/runtime.h"
#include "scan/chunk.h"

Summary::Summary(const ScanCall& call) : State(call), decay(1, call.width()) {
  clear();
  std::fill_n(decay.data, whole_vectors(width), 1.f);
}

void Summary::apply_to(State& state) const {
  state.scale(decay.data);
  state.add(*this);
}

std::vector<Summary> summarize(const Streams& streams) {
  const ScanCall& call = streams.call;
  std::vector<Summary> summaries;
  if (streams.segments == 1) return summaries;
  for (Index task = 0; task < streams.count(); ++task) summaries.emplace_back(call);
  run_tasks(streams.count(), streams.threads, [&] {
    return [&, chunk = Chunk(call), scratch = Buffer(kChunk, call.width())](Index task) mutable {
      const Stream stream = streams[task];
      Summary& summary = summaries[task];
      for (Range left = stream.keys; left.size() > 0;) {
        const Range tokens = left.take(kChunk);
        announce(call, stream, left.next(kChunk), {&call.k, &call.v, &call.log_decay});
        chunk.read(stream, tokens, summary, scratch);
        chunk.write_to(summary, scratch);
        for (Index e = 0; chunk.decay && e < call.width(); ++e) {
          summary.decay.data[e] *= chunk.decay.across.data[e];
        }
      }
    };
  });
  return summaries;
}

Range initial_state(const Streams& streams, const std::vector<Summary>& summaries, Index task,
                    State& state) {
  const ScanCall& call = streams.call;
  const Stream stream = streams[task];
  state.read(call.memory, call.key_sum, stream);
  if (streams.segments == 1) return call.causal ? Range{} : stream.keys;
  const Index first = task - task % streams.segments;
  const Index end = call.causal ? task : first + streams.segments;
  for (Index other = first; other < end; ++other) summaries[other].apply_to(state);
  return {};
}
