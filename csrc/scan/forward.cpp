// Linear attention and the delta rule, one chunk after another.
#include "scan/bundle.h"
#include "scan/chunk.h"
#include "scan/segments.h"

namespace {

// A causal query also meets each key of its chunk. The backward pass prefers longer chunks all the
// same, as it does more with the state for each.
constexpr Index kCausalChunk = 16;

class Forward {
 public:
  struct Plan {
    const ScanForward& call;
    Streams streams;
    std::vector<Summary> summaries;
  };
  using Head = State;

 private:
  enum Leg { kAbsorb, kAnswer };  // Keys that all queries will see; queries.

  const Plan& plan_;
  const ScanForward& call_;
  const bool streamed_;
  Chunk chunk_;
  Features queries_;
  Buffer scratch_, affinities_, numerators_;

  bool meets_keys() const { return call_.causal && chunk_.any_real; }

  // factors[t] = scale / denominator_t.
  void normalize(const Stream& stream, const State& state, Index h, Index start, Index count,
                 Matrix decayed, float* factors) {
    const float scale = call_.scale, eps = call_.eps;
    const Index width = call_.width(), own_keys = meets_keys() ? count : 0;
    const Rows saved = Rows::of_head(call_.denominators, stream.n, h);
    for (Index first = 0; first < count; first += kLanes) {
      const Index rows = std::min<Index>(kLanes, count - first);
      Vec terms[kLanes];  // Those beyond `rows` hold anything, and stay in their own lanes.
      FT_UNROLL for (Vec& term : terms) term = Vec{};
      const auto add = [&](Matrix entries, Vec weights) FT_INLINE_LAMBDA {
        FT_UNROLL for (int i = 0; i < kLanes; ++i) terms[i] += load(entries[i]) * weights;
      };
      for (Index e = 0; e < width; e += kLanes) {
        add(decayed.from(first, e), load(state.key_sum.data + e));
      }
      for (Index j = 0; j < own_keys; j += kLanes) add(affinities_.from(first, j), splat(1));
      const Vec denominators = sum_each(terms) * scale + eps;
      store(factors + first, scale / (denominators == 0 ? splat(1) : denominators));
      for (Index i = 0; i < rows && call_.denominators; ++i) {
        store(saved.address(start + first + i), denominators[i]);
      }
    }
  }

  void answer(const Stream& stream, const State& state, Index h, Range tokens) {
    const Index start = tokens.begin, count = tokens.size(), value_width = call_.value_width();
    queries_.read(Rows::of_head(call_.q, stream.n, h), tokens);
    const Matrix decayed = chunk_.decay.scaled(queries_, chunk_.decay.from_start, count, scratch_);
    if (meets_keys()) {
      chunk_.affinities(queries_, affinities_);
      matmul(numerators_, kOverwrite, plain(affinities_, Left::kLower), chunk_.values,
             {count, value_width, count});
    } else {
      numerators_.clear(count);
    }
    float factors[kChunk];
    std::fill_n(factors, kChunk, float(call_.scale));
    if (call_.normalize) normalize(stream, state, h, start, count, decayed, factors);
    // Straight into the output if it can be, where the next tile's arithmetic hides the stores.
    const Rows output = Rows::of_head(call_.output, stream.n, h);
    const bool direct = output.is_whole_vectors();
    matmul(direct ? output.in_place(start) : numerators_,
           {Onto::kScaledSum, factors, numerators_, streamed_}, plain(decayed), state.memory,
           {count, value_width, state.blank ? 0 : call_.width()});
    for (Index t = 0; !direct && t < count; ++t) output.write(start + t, numerators_[t]);
  }

  void answer_chunk(const Stream& stream, State& state, Range tokens) {
    if (call_.causal) chunk_.read(stream, tokens, state, scratch_);
    for (Index member = 0; member < call_.group(); ++member) {
      answer(stream, state, stream.g * call_.group() + member, tokens);
    }
    const bool state_is_needed =
        tokens.end < stream.queries.end || (call_.final_memory && stream.ends_sequence);
    if (call_.causal && state_is_needed) chunk_.write_to(state, scratch_);
  }

 public:
  explicit Forward(const Plan& plan)
      : plan_(plan),
        call_(plan.call),
        streamed_(is_worth_streaming(call_.output)),
        chunk_(call_),
        queries_(call_),
        scratch_(kChunk, call_.width()),
        affinities_(kChunk, kChunk),
        numerators_(kChunk, call_.value_width()) {}

  Legs start(Index task, State& state) {
    return {initial_state(plan_.streams, plan_.summaries, task, state),
            plan_.streams[task].queries};
  }

  void finish(Bundle<Forward>& bundle) {
    const Tensors keys = {&call_.k, &call_.v, &call_.log_decay}, none = {};
    bundle.walk(kAbsorb, kChunk, keys, none, [&](const Stream& stream, State& state, Range tokens) {
      chunk_.read(stream, tokens, state, scratch_);
      chunk_.write_to(state, scratch_);
    });
    bundle.walk(kAnswer, call_.causal ? kCausalChunk : kChunk, call_.causal ? keys : none,
                {&call_.q, unless_streamed(call_.output)},
                [&](const Stream& stream, State& state, Range tokens) {
                  answer_chunk(stream, state, tokens);
                });
    if (streamed_) finish_streaming();
    bundle.each_head([&](const Stream& stream, const State& state) {
      if (stream.ends_sequence) state.write(call_.final_memory, call_.final_key_sum, stream);
    });
  }
};

void scan(const ScanForward& call) {
  if (all_empty({&call.output, &call.final_memory, &call.final_key_sum, &call.denominators}))
    return;
  if (is_step(call)) return scan_step(call);
  const Streams streams(call);
  streams.prepare({&call.output});
  Bundle<Forward>::run({call, streams, summarize(streams)}, streams.bundle(1));
}

}  // namespace

FT_KERNEL(scan)
