// Linear attention and the delta rule, one chunk after another.
#include "runtime.h"
#include "scan_chunk.h"

namespace {

class Scan {
  const ScanForward& call_;
  const Streams& streams_;
  const std::vector<Summary>& summaries_;
  Chunk chunk_;
  std::vector<State> states_;  // Of the bundle's heads.
  Features queries_;
  Buffer scratch_, affinities_, numerators_, finished_;

  // factors[t] = scale / denominator_t.
  void normalize(const Stream& stream, const State& state, Index h, Index start, Index count,
                 Matrix decayed, float* factors) {
    const float scale = call_.scale, eps = call_.eps;
    const Index width = call_.width(), own_keys = call_.causal ? count : 0;
    const Matrix affinities = affinities_;
    const Rows saved = Rows::of_head(call_.denominators, stream.n, h);
    for (Index first = 0; first < count; first += kLanes) {
      const Index rows = std::min<Index>(kLanes, count - first);
      Vec terms[kLanes];
      FT_UNROLL for (int i = 0; i < kLanes; ++i) terms[i] = Vec{};
      for (Index e = 0; e < width; e += kLanes) {
        const Vec key_sum = load(state.key_sum.data + e);
        FT_UNROLL for (int i = 0; i < kLanes; ++i) terms[i] +=
            load(decayed[first + i] + e) * key_sum;
      }
      for (Index j = 0; j < own_keys; j += kLanes) {
        FT_UNROLL for (int i = 0; i < kLanes; ++i) terms[i] += load(affinities[first + i] + j);
      }
      const Vec denominators = sum_each(terms) * scale + eps;
      store(factors + first, scale / (denominators == 0 ? splat(1) : denominators));
      for (Index i = 0; i < rows; ++i) {
        store(saved.address(start + first + i), denominators[i]);
      }
    }
  }

  void answer(const Stream& stream, const State& state, Index h, Index start, Index count) {
    const Index value_width = call_.value_width();
    queries_.read(call_.feature, Rows::of_head(call_.q, stream.n, h), start, count, nullptr);
    const Matrix decayed = chunk_.decay.scaled(queries_, chunk_.decay.from_start, count, scratch_);
    if (call_.causal) {
      chunk_.affinities(queries_, affinities_);
      matmul(numerators_, kOverwrite, plain(affinities_, Left::kLower), chunk_.values,
             {count, value_width, count});
    }
    float factors[kChunk];
    std::fill_n(factors, count, float(call_.scale));
    if (call_.normalize) normalize(stream, state, h, start, count, decayed, factors);
    const Rows output = Rows::of_head(call_.output, stream.n, h);
    const bool direct = output.is_whole_vectors();
    const Matrix target = direct ? output.in_place(start) : finished_;
    matmul(target, {Onto::kFinish, factors, numerators_}, plain(decayed), state.memory,
           {count, value_width, call_.width()});
    for (Index t = 0; !direct && t < count; ++t) output.write(start + t, finished_[t]);
  }

 public:
  Scan(const ScanForward& call, const Streams& streams, const std::vector<Summary>& summaries)
      : call_(call),
        streams_(streams),
        summaries_(summaries),
        chunk_(call),
        queries_(call),
        scratch_(kChunk, call.width()),
        affinities_(kChunk, kChunk),
        numerators_(kChunk, call.value_width()),
        finished_(kChunk, call.value_width()) {
    numerators_.clear();
    for (Index i = streams.bundle(); i > 0; --i) states_.emplace_back(call);
  }

  void operator()(Index bundle) {
    const Index heads = states_.size(), task = bundle * heads;
    const Stream first = streams_[task];
    const bool hands_on = call_.final_memory && (task + 1) % streams_.segments == 0;
    initial_states(streams_, summaries_, task, heads, chunk_, states_.data(), scratch_);
    const Tensors by_key = {&call_.k, &call_.v, &call_.log_decay};
    each_chunk(call_, first, heads, first.queries, call_.causal ? by_key : Tensors{},
               {&call_.q, &call_.output},
               [&](const Stream& stream, Index i, Index start, Index count) {
                 if (call_.causal) {
                   chunk_.read(stream, start, states_[i], scratch_);
                 }
                 for (Index member = 0; member < call_.group(); ++member) {
                   answer(stream, states_[i], stream.g * call_.group() + member, start, count);
                 }
                 if (call_.causal && (hands_on || start + count < stream.queries.end)) {
                   chunk_.write_to(states_[i], scratch_);
                 }
               });
    for (Index i = 0; hands_on && i < heads; ++i) {
      states_[i].write(call_.final_memory, call_.final_key_sum, first.neighbor(i));
    }
  }
};

}  // namespace

void scan(const ScanForward& call) {
  if (all_empty({&call.output, &call.final_memory, &call.final_key_sum, &call.denominators}))
    return;
  prepare_output(call.output);
  const Streams streams(call, call.causal ? 16 : kChunk);
  const std::vector<Summary> summaries = summarize(streams);
  run_tasks(streams.count() / streams.bundle(), streams.threads,
            [&] { return Scan(call, streams, summaries); });
}

FT_KERNEL(scan)
