// Linear attention and the delta rule, one chunk after another.
#include "runtime.h"
#include "scan_chunk.h"

namespace {

class Scan {
  const ScanForward& call_;
  const Streams& streams_;
  const std::vector<Summary>& summaries_;
  Chunk chunk_;
  State state_;
  Features queries_;
  Buffer scratch_, affinities_, numerators_;

  // factors[t] = scale / denominator_t.
  void normalize(const Stream& stream, Index h, Index start, Index count, Matrix decayed,
                 float* factors) {
    const float scale = call_.scale, eps = call_.eps;
    const Index width = call_.width(), own_keys = call_.causal ? count : 0;
    for (Index first = 0; first < count; first += kLanes) {
      const Index rows = std::min<Index>(kLanes, count - first);
      Vec terms[kLanes] = {};
      for (Index i = 0; i < rows; ++i) {
        terms[i] = products(decayed[first + i], state_.key_sum.data, width);
        for (Index j = 0; j < own_keys; j += kLanes) terms[i] += load(affinities_[first + i] + j);
      }
      const Vec denominators = sum_each(terms) * scale + eps;
      store(factors + first, scale / (denominators == 0 ? splat(1) : denominators));
      for (Index i = 0; i < rows; ++i) {
        call_.denominators.at<float>(stream.n, start + first + i, h) = denominators[i];
      }
    }
  }

  void answer(const Stream& stream, Index h, Index start, Index count) {
    const Index value_width = call_.value_width();
    queries_.read(call_.feature, Rows::of_head(call_.q, stream.n, h), start, count, nullptr);
    const Matrix decayed = chunk_.decay.scaled(queries_, chunk_.decay.from_start, count, scratch_);
    matmul(numerators_, kOverwrite, plain(decayed), state_.memory,
           {count, value_width, call_.width()});
    if (call_.causal) {
      chunk_.affinities(queries_, affinities_);
      matmul(numerators_, kAdd, plain(affinities_, Left::kLower), chunk_.values,
             {count, value_width, count});
    }
    float factors[kChunk];
    std::fill_n(factors, count, float(call_.scale));
    if (call_.normalize) normalize(stream, h, start, count, decayed, factors);
    const Rows output = Rows::of_head(call_.output, stream.n, h);
    for (Index t = 0; t < count; ++t) output.write(start + t, numerators_[t], factors[t]);
  }

 public:
  Scan(const ScanForward& call, const Streams& streams, const std::vector<Summary>& summaries)
      : call_(call),
        streams_(streams),
        summaries_(summaries),
        chunk_(call),
        state_(call),
        queries_(call),
        scratch_(kChunk, call.width()),
        affinities_(kChunk, kChunk),
        numerators_(kChunk, call.value_width()) {}

  void operator()(Index task) {
    const Stream stream = streams_[task];
    const bool hands_on = call_.final_memory && (task + 1) % streams_.segments == 0;
    initial_state(streams_, summaries_, task, chunk_, state_, scratch_);
    for (Index start = stream.queries.begin; start < stream.queries.end; start += kChunk) {
      const Index count = std::min(kChunk, stream.queries.end - start);
      if (call_.causal) {
        announce(call_, stream, start + kChunk, {&call_.k, &call_.v, &call_.log_decay},
                 {&call_.q, &call_.output});
        chunk_.read(stream, start, state_, scratch_);
        if (!call_.gated() && !call_.beta) chunk_.transpose_keys();
      } else {
        announce(call_, stream, start + kChunk, {}, {&call_.q, &call_.output});
      }
      for (Index member = 0; member < call_.group(); ++member) {
        answer(stream, stream.g * call_.group() + member, start, count);
      }
      if (call_.causal && (hands_on || start + count < stream.queries.end)) {
        chunk_.write_to(state_, scratch_);
      }
    }
    if (hands_on) state_.write(call_.final_memory, call_.final_key_sum, stream);
  }
};

}  // namespace

void scan(const ScanForward& call) {
  if (all_empty({&call.output, &call.final_memory, &call.final_key_sum, &call.denominators}))
    return;
  prepare_output(call.output);
  const Streams streams(call);
  const std::vector<Summary> summaries = summarize(streams);
  run_tasks(streams.count(), streams.threads, [&] { return Scan(call, streams, summaries); });
}

FT_KERNEL(scan)
