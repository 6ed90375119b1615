// The order of the scan's backward pass. The state S runs forwards and gives dq; then its gradient
// R runs backwards and gives dk and dv. Gates need both at once. Keeping every S would take more
// memory than the inputs, so one is kept per stretch of chunks, which is run again in its turn.
#include "scan/bundle.h"
#include "scan/gradients.h"
#include "scan/segments.h"

namespace {

constexpr Index kChunksInStretch = 8, kStretch = kChunksInStretch * kChunk;

class Backward {
 public:
  struct Plan {
    const ScanBackward& call;
    Streams streams;
    std::vector<Summary> summaries, d_summaries;
  };
  struct Head {
    State state, d_state;
    Checkpoints checkpoints;

    explicit Head(const ScanCall& call) : state(call), d_state(call) {}
  };

 private:
  enum Leg { kAbsorb, kQueries, kKeys };

  const Plan& plan_;
  const ScanBackward& call_;
  Gradients gradients_;
  Buffer scratch_;
  // Of a stretch. Without checkpoints, one chunk is all that is needed.
  std::vector<Chunk> chunks_;
  std::vector<State> states_;

  void absorb(const Stream& stream, Head& head, Range tokens) {
    chunks_[0].read(stream, tokens, head.state, scratch_);
    chunks_[0].write_to(head.state, scratch_);
  }

  void visit_queries(const Stream& stream, Head& head, Range tokens) {
    Chunk& chunk = chunks_[0];
    head.state.turn();
    if (call_.causal) chunk.read(stream, tokens, head.state, scratch_);
    const bool gathers = !call_.causal && plan_.streams.segments == 1;
    gradients_.of_queries(stream, tokens, chunk, head.state, gathers ? &head.d_state : nullptr);
    if (call_.causal && tokens.end < stream.keys.end) chunk.write_to(head.state, scratch_);
  }

  void visit_keys(const Stream& stream, Head& head, Range tokens) {
    if (!call_.causal) head.d_state.turn();  // It changes no more.
    chunks_[0].read(stream, tokens, head.state, scratch_);
    gradients_.of_keys(stream, chunks_[0], nullptr, head.d_state);
  }

  void visit_stretch(const Stream& stream, Head& head, Range tokens) {
    const Index count = ceil_div(tokens.size(), kChunk);
    while (Index(chunks_.size()) < count) chunks_.emplace_back(call_);
    while (Index(states_.size()) < count) states_.emplace_back(call_);
    const Tensors keys = {&call_.k, &call_.v, &call_.log_decay};
    const auto announce_queries = [&](Range next) {
      announce(call_, stream, next,
               {unless_streamed(call_.dk), unless_streamed(call_.dv),
                unless_streamed(call_.d_log_decay)},
               {&call_.q, &call_.d_output, outputs(), unless_streamed(call_.dq)});
    };

    // The last stretch starts where the absorbing ended.
    if (tokens.end < stream.keys.end) {
      head.checkpoints.restore((tokens.begin - stream.keys.begin) / kStretch, head.state);
    }
    const State* before[kChunksInStretch] = {&head.state};
    Range left = tokens;
    for (Index c = 0; c < count; ++c) {
      const Range next = left.take(kChunk);
      left.size() ? announce(call_, stream, left.next(kChunk), keys) : announce_queries(next);
      if (c > 0 && chunks_[c - 1].any_real) {
        states_[c].copy(*before[c - 1]);
        chunks_[c - 1].write_to(states_[c], scratch_);
        before[c] = &states_[c];
      } else if (c > 0) {
        before[c] = before[c - 1];
      }
      chunks_[c].read(stream, next, *before[c], scratch_);
    }
    const Range earlier = Range{stream.keys.begin, tokens.begin}.next(-kStretch);
    for (Index c = count - 1; c >= 0; --c) {
      c > 0 ? announce_queries(chunks_[c - 1].tokens)
            : announce(call_, stream, earlier.next(kChunk), keys);
      gradients_.of_keys(stream, chunks_[c], before[c], head.d_state);
    }
  }

  const Tensor* outputs() const { return call_.normalize ? &call_.output : nullptr; }

  void walk_with_checkpoints(Bundle<Backward>& bundle) {
    bundle.walk(kAbsorb, kChunk, {&call_.k, &call_.v, &call_.log_decay}, {},
                [&](const Stream& stream, Head& head, Range tokens) {
                  const Index done = tokens.begin - stream.keys.begin;
                  if (done % kStretch == 0) head.checkpoints.save(done / kStretch, head.state);
                  absorb(stream, head, tokens);
                });
    bundle.walk(kKeys, -kStretch, {}, {}, [&](auto&&... at) { visit_stretch(at...); });
  }

  void walk_there_and_back(Bundle<Backward>& bundle) {
    const Tensor *k = &call_.k, *v = &call_.v, *decay = &call_.log_decay;
    const Tensors keys = {k, v, decay}, queries = {&call_.q, &call_.d_output, outputs()}, none = {};
    bundle.walk(kAbsorb, kChunk, keys, none, [&](auto&&... at) { absorb(at...); });
    bundle.walk(kQueries, kChunk, call_.causal ? keys : none,
                {&call_.q, &call_.d_output, outputs(), unless_streamed(call_.dq)},
                [&](auto&&... at) { visit_queries(at...); });
    bundle.walk(kKeys, -kChunk, {k, v, decay, unless_streamed(call_.dk), unless_streamed(call_.dv)},
                call_.causal ? queries : none, [&](auto&&... at) { visit_keys(at...); });
  }

 public:
  explicit Backward(const Plan& plan)
      : plan_(plan), call_(plan.call), gradients_(call_), scratch_(kChunk, call_.width()) {
    chunks_.emplace_back(call_);
  }

  // What a segment does to the gradient of the state, on its way back.
  void summarize(Index task, Summary& summary) {
    const Stream stream = plan_.streams[task];
    for (Range left = stream.queries; left.size() > 0;) {
      const Range tokens = left.take(-kChunk);
      announce(call_, stream, left.next(-kChunk), {}, {&call_.q, &call_.d_output, outputs()});
      if (call_.log_decay) chunks_[0].read(stream, tokens, summary, scratch_);
      gradients_.carry_back(stream, tokens, chunks_[0].decay, summary);
    }
    summary.decay.copy(plan_.summaries[task].decay);
  }

  Legs start(Index task, Head& head) {
    const Streams& streams = plan_.streams;
    const Stream stream = streams[task];
    const Range unabsorbed = initial_state(streams, plan_.summaries, task, head.state);
    head.d_state.read(call_.d_final_memory, call_.d_final_key_sum, stream);
    if (streams.segments > 1) {
      const Index first = task - task % streams.segments, stop = call_.causal ? task + 1 : first;
      for (Index later = first + streams.segments - 1; later >= stop; --later) {
        plan_.d_summaries[later].apply_to(head.d_state);
      }
    }
    if (!needs_both_states(call_)) return {unabsorbed, stream.queries, stream.keys};
    const Range earlier{stream.keys.begin, stream.keys.next(-kStretch).begin};
    head.checkpoints.reserve(earlier.size() / kStretch, head.state);
    return {earlier, Range{}, stream.keys};
  }

  void finish(Bundle<Backward>& bundle) {
    needs_both_states(call_) ? walk_with_checkpoints(bundle) : walk_there_and_back(bundle);
    finish_streaming();
    bundle.each_head([&](const Stream& stream, const Head& head) {
      if (stream.starts_sequence) head.d_state.write(call_.d_memory, call_.d_key_sum, stream);
    });
  }
};

void scan_backward(const ScanBackward& call) {
  if (all_empty({&call.dq, &call.dk, &call.dv, &call.d_log_decay, &call.d_beta, &call.d_memory,
                 &call.d_key_sum}))
    return;
  const Streams streams(call);
  streams.prepare({&call.dq, &call.dk, &call.dv, &call.d_log_decay});
  Backward::Plan plan{call, streams, summarize(streams), {}};
  while (plan.d_summaries.size() < plan.summaries.size()) plan.d_summaries.emplace_back(call);
  run_tasks(plan.d_summaries.size(), streams.threads, [&] {
    return [&, pass = Backward(plan)](Index task) mutable {
      pass.summarize(task, plan.d_summaries[task]);
    };
  });
  const Index stretches =
      ceil_div(call.k.size[1], kStretch * (call.cu_seqlens ? call.sequences() : 1));
  Bundle<Backward>::run(plan, streams.bundle(needs_both_states(call) ? stretches : 1));
}

}  // namespace

FT_KERNEL(scan_backward)
