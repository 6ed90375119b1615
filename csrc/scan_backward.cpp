// Gradients of the scan. The gradient R of the state runs backwards through the chunks, and each
// chunk also needs the state S that it started from. Keeping every S would take more memory than
// the inputs, so one is kept per stretch of chunks, and a stretch is run again when its turn comes.
#include "runtime.h"
#include "scan_chunk.h"

namespace {

struct Arguments : ScanCall {
  Tensor output, denominators;
  Tensor d_output, d_final_memory, d_final_key_sum;
  Tensor dq, dk, dv, d_log_decay, d_beta, d_memory, d_key_sum;  // The last four are optional.
};

constexpr Index kStretch = 8 * kChunk;

class Gradients {
  const Arguments& call_;
  const Index width_, value_width_;
  State d_state_;
  std::vector<State> checkpoints_, states_;
  std::vector<Chunk> chunks_;
  Features queries_;
  Buffer d_numerators_, rows_transposed_, product_transposed_;
  float d_denominators_[kChunk];
  Buffer dq_, dk_, dk_within_, du_, square_, scratch_, output_row_;
  // d log_decay at t = the sum of `later` from t on, of `earlier` before t, and `throughout`.
  Buffer later_, earlier_, throughout_;

  template <class Visit>
  FT_INLINE void each_vector(Index count, Visit visit) const {
    for (Index t = 0, width = width_; t < count; ++t) {
      for (Index e = 0; e < width; e += kLanes) visit(t, e);
    }
  }

  // target (count x E) = rows (count x D) times the transpose of a state's memory.
  void times_memory(Matrix target, Matrix rows, const State& state, Index count) {
    transpose(rows_transposed_, rows, count, value_width_);
    matmul(product_transposed_, kOverwrite, plain(state.memory), rows_transposed_,
           {width_, count, value_width_});
    transpose(target, product_transposed_, width_, count);
  }

  // The queries, and the gradients of their numerators and denominators.
  void read_queries(const Stream& stream, Index h, Index start, Index count) {
    queries_.read(call_.feature, Rows::of_head(call_.q, stream.n, h), start, count);
    const Rows dy = Rows::of_head(call_.d_output, stream.n, h);
    const Rows y = Rows::of_head(call_.output, stream.n, h);
    for (Index t = 0; t < count; ++t) {
      float *row = d_numerators_[t], factor = call_.scale;
      dy.read(start + t, row);
      d_denominators_[t] = 0;
      if (call_.normalize) {
        const float denominator = call_.denominators.at<float>(stream.n, start + t, h);
        if (denominator != 0) factor /= denominator;
        y.read(start + t, output_row_.data);
        d_denominators_[t] = -factor * sum(products(row, output_row_.data, y.width));
      }
      for (Index d = 0; d < dy.width; d += kLanes) store(row + d, load(row + d) * factor);
    }
  }

  // What the queries, by reading the state, add to its gradient.
  void add_reads(State& d_state, const Decay& decay, Matrix queries, Index count) {
    const Matrix decayed = decay.scaled(queries, decay.from_start, count, scratch_);
    matmul(d_state.memory, kAdd, transposed(decayed), d_numerators_, {width_, value_width_, count});
    if (!call_.normalize) return;
    matmul(d_state.key_sum, kAdd, {d_denominators_, 0, 1}, decayed, {1, width_, count});
  }

  // dq for the part of the output that comes from the state.
  void differentiate_reads(const State& state, const Decay& decay, Index count) {
    times_memory(dq_, d_numerators_, state, count);
    if (call_.normalize) {
      matmul(dq_, kAdd, {d_denominators_, 1, 0}, state.key_sum, {count, width_, 1});
    }
    decay.scaled(dq_, decay.from_start, count, dq_);
  }

  // With a gate per channel: dq and dk_within from `square_`, for keys before their query.
  void differentiate_gated(const Chunk& chunk, Matrix queries) {
    dk_within_.clear(chunk.count);
    const Matrix keys = chunk.keys, gates = chunk.decay.step, dk = dk_within_;
    each_vector(chunk.count, [&](Index i, Index e) {
      const Vec query = load(queries[i] + e);
      const float* d_affinities = square_[i];
      Vec decay = splat(1), dq{};
      for (Index j = i - 1; j >= 0; --j) {
        decay *= load(gates[j + 1] + e);
        const Vec weight = decay * d_affinities[j];
        dq += weight * load(keys[j] + e);
        add_to(dk[j] + e, weight * query);
      }
      add_to(dq_[i] + e, dq);
    });
  }

  // Fills dq, and adds to dk and to the state's gradient. The delta rule's own reads are `strict`:
  // a key recalls only what came before it.
  void differentiate_queries(const Chunk& chunk, const State& state, Matrix queries, bool strict) {
    const Index count = chunk.count;
    differentiate_reads(state, chunk.decay, count);
    add_reads(d_state_, chunk.decay, queries, count);

    lower_dots(square_, d_numerators_, chunk.values, count, value_width_);
    float diagonal[kChunk];
    for (Index i = 0; i < count; ++i) {
      for (Index j = 0; j <= i; j += kLanes) add_to(square_[i] + j, splat(d_denominators_[i]));
      diagonal[i] = strict ? 0 : square_[i][i];
    }
    // A token meets itself undecayed. Those large terms are kept out of the decay's gradient, in
    // which they would cancel and take its digits with them.
    const bool decays = bool(chunk.decay);
    if (call_.gated()) {
      differentiate_gated(chunk, queries);
    } else {
      chunk.keep_lower(square_, strict || decays);
      matmul(dq_, kAdd, plain(square_, Left::kLower), chunk.keys, {count, width_, count});
      matmul(decays ? dk_within_ : dk_, decays ? kOverwrite : kAdd,
             transposed(square_, Left::kUpper), queries, {count, width_, count});
    }
    if (!decays) return;
    each_vector(count, [&](Index t, Index e) {
      const Vec q = load(queries[t] + e), k = load(chunk.keys[t] + e);
      const Vec dq = load(dq_[t] + e), dk = load(dk_within_[t] + e);
      add_to(later_[t] + e, q * dq - k * dk);
      store(dq_[t] + e, dq + diagonal[t] * k);
      add_to(dk_[t] + e, dk + diagonal[t] * q);
    });
  }

  // Starts du and dk from what the chunk wrote to the state, and takes R back across the chunk.
  void differentiate_writes(const Chunk& chunk, const State& state) {
    const Index count = chunk.count;
    const Decay& decay = chunk.decay;
    const Matrix decayed = decay.scaled(chunk.keys, decay.to_end, count, scratch_);
    matmul(du_, kOverwrite, plain(decayed), d_state_.memory, {count, value_width_, width_});
    times_memory(dk_, chunk.values, d_state_, count);
    float* d_key_sum = d_state_.key_sum.data;
    each_vector(count, [&](Index t, Index e) { add_to(dk_[t] + e, load(d_key_sum + e)); });
    if (!decay) return;
    decay.scaled(dk_, decay.to_end, count, dk_);
    later_.clear(count);
    each_vector(count, [&](Index t, Index e) {
      store(earlier_[t] + e, load(chunk.keys[t] + e) * load(dk_[t] + e));
    });
    d_state_.scale(decay.across.data, call_);
    throughout_.clear();
    for (Index e = 0; e < width_; ++e) {
      throughout_.data[e] = sum(products(d_state_.memory[e], state.memory[e], value_width_)) +
                            d_key_sum[e] * state.key_sum.data[e];
    }
  }

  // Turns du into dv by back substitution, then differentiates what the keys recalled.
  void differentiate_correction(const Stream& stream, const Chunk& chunk, const State& state) {
    const Index count = chunk.count;
    const Matrix d_recalled = d_numerators_;
    for (Index t = count - 1; t >= 0; --t) {
      matmul(du_.from(t, 0), kAdd, transposed(chunk.overlaps.from(t + 1, t)),
             d_recalled.from(t + 1, 0), {1, value_width_, count - 1 - t});
      if (call_.d_beta) {
        call_.d_beta.at<float>(stream.n, chunk.start + t, stream.g) =
            chunk.real[t] ? sum(products(du_[t], chunk.errors[t], value_width_)) : 0;
      }
      for (Index d = 0; d < value_width_; d += kLanes) {
        const Vec dv = load(du_[t] + d) * chunk.beta[t];
        store(du_[t] + d, dv);
        store(d_recalled[t] + d, -dv);
      }
    }
    differentiate_queries(chunk, state, chunk.keys, true);
    each_vector(count, [&](Index t, Index e) { add_to(dk_[t] + e, load(dq_[t] + e)); });
  }

  void write_decay_gradient(const Stream& stream, const Chunk& chunk) {
    for (Index e = 0; e < width_; e += kLanes) {
      Vec running{};
      for (Index t = chunk.count - 1; t >= 0; --t)
        store(later_[t] + e, running += load(later_[t] + e));
      running = load(throughout_.data + e);
      for (Index t = 0; t < chunk.count; ++t) {
        store(later_[t] + e, chunk.real[t] ? load(later_[t] + e) + running : Vec{});
        running += load(earlier_[t] + e);
      }
    }
    const Rows target = Rows::of_head(call_.d_log_decay, stream.n, stream.g);
    for (Index t = 0; t < chunk.count; ++t) {
      if (call_.gated()) {
        target.write(chunk.start + t, later_[t]);
        continue;
      }
      Vec total{};
      for (Index e = 0; e < width_; e += kLanes) total += load(later_[t] + e);
      store(target.address(chunk.start + t), sum(total));
    }
  }

  void write_query_gradient(const Stream& stream, Index h, Index start, Index count) {
    queries_.write_gradient(call_.feature, dq_, Rows::of_head(call_.dq, stream.n, h), start, count,
                            nullptr);
  }

  void differentiate_chunk(const Stream& stream, Chunk& chunk, const State& state) {
    const Index start = chunk.start, count = chunk.count;
    differentiate_writes(chunk, state);
    if (call_.causal) {
      for (Index h = stream.g * call_.group(); h < (stream.g + 1) * call_.group(); ++h) {
        read_queries(stream, h, start, count);
        chunk.affinities(queries_, square_);
        matmul(du_, kAdd, transposed(square_, Left::kUpper), d_numerators_,
               {count, value_width_, count});
        differentiate_queries(chunk, state, queries_, false);
        write_query_gradient(stream, h, start, count);
      }
    }
    if (call_.beta) differentiate_correction(stream, chunk, state);
    if (call_.d_log_decay) write_decay_gradient(stream, chunk);
    chunk.keys.write_gradient(call_.feature, dk_, Rows::of_head(call_.dk, stream.n, stream.g),
                              start, count, chunk.real);
    const Rows dv = Rows::of_head(call_.dv, stream.n, stream.g);
    for (Index t = 0; t < count; ++t) {
      if (!chunk.real[t]) std::fill_n(du_[t], whole_vectors(value_width_), 0.f);
      dv.write(start + t, du_[t]);
    }
  }

  void run_causal(const Stream& stream) {
    const Index begin = stream.keys.begin, end = stream.keys.end;
    const Index stretches = ceil_div(end - begin, kStretch);
    const auto stretch = [&](Index number) {
      Stream part = stream;
      part.keys = {begin + number * kStretch, std::min(end, begin + (number + 1) * kStretch)};
      return part;
    };
    while (Index(checkpoints_.size()) < stretches) checkpoints_.emplace_back(call_);
    for (Index number = 1; number < stretches; ++number) {
      checkpoints_[number].copy(checkpoints_[number - 1]);
      absorb(stretch(number - 1), chunks_[0], checkpoints_[number], scratch_);
    }
    for (Index number = stretches - 1; number >= 0; --number) {
      const Range keys = stretch(number).keys;
      const Index count = ceil_div(keys.end - keys.begin, kChunk);
      while (Index(chunks_.size()) < count) chunks_.emplace_back(call_);
      while (Index(states_.size()) < count) states_.emplace_back(call_);
      for (Index c = 0; c < count; ++c) {
        states_[c].copy(c ? states_[c - 1] : checkpoints_[number]);
        announce(call_, stream, keys.begin + c * kChunk, {&call_.k, &call_.v, &call_.log_decay});
        if (c) chunks_[c - 1].write_to(states_[c], scratch_);
        chunks_[c].read(stream, keys.begin + c * kChunk, states_[c], scratch_);
      }
      for (Index c = count - 1; c >= 0; --c) {
        announce(call_, stream, chunks_[c].start - kChunk,
                 {&call_.dk, &call_.dv, &call_.d_log_decay},
                 {&call_.q, &call_.d_output, &call_.output, &call_.dq});
        differentiate_chunk(stream, chunks_[c], states_[c]);
      }
    }
  }

  // Adds what a stream's queries give to the gradient of the state before them. If the call is
  // not causal that is all they do, so they get their own gradient too.
  void run_queries(const Stream& stream, State& d_state) {
    Chunk& chunk = chunks_[0];
    const Index begin = stream.queries.begin, end = stream.queries.end;
    for (Index c = ceil_div(end - begin, kChunk) - 1; c >= 0; --c) {
      const Index start = begin + c * kChunk, count = std::min(kChunk, end - start);
      announce(call_, stream, start - kChunk, {},
               {&call_.q, &call_.d_output, &call_.output, &call_.dq});
      if (chunk.decay) {
        chunk.read(stream, start, d_state, scratch_);
        d_state.scale(chunk.decay.across.data, call_);
      }
      for (Index h = stream.g * call_.group(); h < (stream.g + 1) * call_.group(); ++h) {
        read_queries(stream, h, start, count);
        add_reads(d_state, chunk.decay, queries_, count);
        if (call_.causal) continue;
        differentiate_reads(checkpoints_[0], chunk.decay, count);
        write_query_gradient(stream, h, start, count);
      }
    }
  }

  void set_first_checkpoint(const Streams& streams, const std::vector<Summary>& forward,
                            Index task) {
    Stream stream = streams[task];
    stream.keys = initial_state(streams, forward, task, checkpoints_[0]);
    absorb(stream, chunks_[0], checkpoints_[0], scratch_);
  }

 public:
  explicit Gradients(const Arguments& call)
      : call_(call),
        width_(call.width()),
        value_width_(call.value_width()),
        d_state_(call),
        queries_(call),
        d_numerators_(kChunk, value_width_),
        rows_transposed_(whole_vectors(value_width_), kChunk),
        product_transposed_(width_, kChunk),
        dq_(kChunk, width_),
        dk_(kChunk, width_),
        dk_within_(kChunk, width_),
        du_(kChunk, value_width_),
        square_(kChunk, kChunk),
        scratch_(kChunk, width_),
        output_row_(1, value_width_),
        later_(kChunk, width_),
        earlier_(kChunk, width_),
        throughout_(1, width_) {
    checkpoints_.emplace_back(call);
    chunks_.emplace_back(call);
  }

  // What a segment does to the gradient of the state, on its way back.
  void summarize(const Streams& streams, const std::vector<Summary>& forward, Index task,
                 Summary& backward) {
    set_first_checkpoint(streams, forward, task);
    run_queries(streams[task], backward);
    backward.decay.copy(forward[task].decay);
  }

  void run(const Streams& streams, const std::vector<Summary>& forward,
           const std::vector<Summary>& backward, Index task) {
    const Stream stream = streams[task];
    const Index first = task - task % streams.segments;
    set_first_checkpoint(streams, forward, task);
    d_state_.read(call_.d_final_memory, call_.d_final_key_sum, stream);
    if (streams.segments > 1) {
      const Index stop = call_.causal ? task + 1 : first;
      for (Index later = first + streams.segments - 1; later >= stop; --later) {
        backward[later].apply_to(d_state_, call_);
      }
    } else if (!call_.causal) {
      run_queries(stream, d_state_);
    }
    if (call_.causal) run_causal(stream);
    for (Index start = stream.keys.begin; !call_.causal && start < stream.keys.end;
         start += kChunk) {
      announce(call_, stream, start + kChunk, {&call_.k, &call_.v, &call_.dk, &call_.dv});
      chunks_[0].read(stream, start, checkpoints_[0], scratch_);
      differentiate_chunk(stream, chunks_[0], checkpoints_[0]);
    }
    if (task == first) d_state_.write(call_.d_memory, call_.d_key_sum, stream);
  }
};

void scan_backward(const Arguments& call) {
  if (all_empty({&call.dq, &call.dk, &call.dv, &call.d_log_decay, &call.d_beta, &call.d_memory,
                 &call.d_key_sum}))
    return;
  for (const Tensor* gradient : {&call.dq, &call.dk, &call.dv}) prepare_output(*gradient);
  const Streams streams(call, kChunk);
  const std::vector<Summary> forward = summarize(streams);
  std::vector<Summary> backward;
  while (backward.size() < forward.size()) backward.emplace_back(call);
  run_tasks(backward.size(), streams.threads, [&] {
    return [&, gradients = Gradients(call)](Index task) mutable {
      gradients.summarize(streams, forward, task, backward[task]);
    };
  });
  run_tasks(streams.count(), streams.threads, [&] {
    return [&, gradients = Gradients(call)](Index task) mutable {
      gradients.run(streams, forward, backward, task);
    };
  });
}

}  // namespace

FT_KERNEL(scan_backward)
