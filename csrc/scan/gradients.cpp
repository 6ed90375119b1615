#include "scan/gradients.h"

Gradients::Gradients(const ScanBackward& call)
    : call_(call),
      width_(call.width()),
      value_width_(call.value_width()),
      queries_(call),
      d_numerators_(kChunk, value_width_),
      outputs_(kChunk, value_width_),
      rows_transposed_(whole_vectors(value_width_), kChunk),
      product_transposed_(width_, kChunk),
      dq_(kChunk, width_),
      dk_(kChunk, width_),
      dk_within_(kChunk, width_),
      du_(kChunk, value_width_),
      square_(kChunk, kChunk),
      scratch_(kChunk, width_),
      later_(kChunk, width_),
      earlier_(kChunk, width_),
      throughout_(1, width_) {}

// target (count x E) = rows (count x D) times the transpose of a state's memory.
void Gradients::times_memory(Buffer& target, Matrix rows, const State& state, Index count) {
  if (state.blank) return target.clear(count);
  if (state.is_turned) {
    return matmul(target, kOverwrite, plain(rows), state.turned, {count, width_, value_width_});
  }
  transpose(rows_transposed_, rows, count, value_width_);
  matmul(product_transposed_, kOverwrite, plain(state.memory), rows_transposed_,
         {width_, count, value_width_});
  transpose(target, product_transposed_, width_, count);
}

// Reads the queries, and the gradients of their numerators and denominators. A query without a
// gradient is padding, whatever it holds. Returns whether any is not.
bool Gradients::read_queries(const Stream& stream, Index h, Range tokens) {
  const Index start = tokens.begin, count = tokens.size(), value_width = value_width_;
  Rows::of_head(call_.d_output, stream.n, h).read(start, count, d_numerators_);
  const Matrix dy = d_numerators_;
  bool real[kChunk];
  for (Index t = 0; t < count; ++t) real[t] = !is_zero(dy[t], value_width);
  if (!std::count(real, real + count, true)) return false;

  queries_.read(Rows::of_head(call_.q, stream.n, h), tokens);
  const Matrix y = call_.normalize
                       ? Rows::of_head(call_.output, stream.n, h).view(start, count, outputs_)
                       : Matrix{};
  float factors[kChunk];
  for (Index t = 0; t < count; ++t) {
    factors[t] = call_.scale, d_denominators_[t] = 0;
    if (!real[t]) {
      queries_.erase(t);
    } else if (call_.normalize) {
      const float denominator = call_.denominators.at<float>(stream.n, start + t, h);
      if (denominator != 0) factors[t] /= denominator;
      d_denominators_[t] = -factors[t] * sum(products(dy[t], y[t], value_width));
    }
  }
  fill(dy, count, value_width,
       [dy, &factors](Index t, Index d) { return load(dy[t] + d) * factors[t]; });
  return true;
}

void Gradients::write_query_gradient(const Stream& stream, Index h, Range tokens, bool any) {
  const Destination dq(call_.dq, stream.n, h);
  any ? queries_.write_gradient(dq_, dq, tokens) : dq.write_zeros(tokens.begin, tokens.size(), dq_);
}

// What the queries, by reading the state, add to its gradient.
void Gradients::add_reads(State& d_state, const Decay& decay, Matrix queries, Index count) {
  const Matrix decayed = decay.scaled(queries, decay.from_start, count, scratch_);
  matmul(d_state.memory, kAdd, transposed(decayed), d_numerators_, {width_, value_width_, count});
  d_state.blank = false;
  if (!call_.normalize) return;
  sum_rows(
      count, width_,
      [=, weights = d_denominators_](Index t, Index e) {
        return load(decayed[t] + e) * weights[t];
      },
      [d_key_sum = d_state.key_sum.data](Index e, Vec added) { add_to(d_key_sum + e, added); });
}

// Starts dq from the part of the output that comes from the state.
void Gradients::differentiate_reads(const State& state, const Decay& decay, Index count) {
  times_memory(dq_, d_numerators_, state, count);
  if (call_.normalize) {
    fill(dq_, count, width_,
         [dq = Matrix(dq_), weights = d_denominators_, key_sum = state.key_sum.data](
             Index t, Index e) { return load(dq[t] + e) + load(key_sum + e) * weights[t]; });
  }
  decay.scaled(dq_, decay.from_start, count, dq_);
}

// Leaves the gradient of the affinities in the lower triangle of `square_`.
void Gradients::differentiate_affinities(const Chunk& chunk) {
  const Index count = chunk.count();
  lower_dots(square_, d_numerators_, chunk.values, count, value_width_);
  for (Index i = 0; call_.normalize && i < count; ++i) {
    for (Index j = 0; j <= i; j += kLanes) add_to(square_[i] + j, splat(d_denominators_[i]));
  }
}

// Starts du and dk from what the chunk wrote to the state.
void Gradients::differentiate_writes(const Chunk& chunk, const State& d_state) {
  const Index count = chunk.count();
  const Decay& decay = chunk.decay;
  const Matrix decayed = decay.scaled(chunk.keys, decay.to_end, count, scratch_);
  matmul(du_, kOverwrite, plain(decayed), d_state.memory,
         {count, value_width_, d_state.blank ? 0 : width_});
  times_memory(dk_, chunk.values, d_state, count);
  fill(dk_, count, width_, [dk = Matrix(dk_), d_key_sum = d_state.key_sum.data](Index t, Index e) {
    return load(dk[t] + e) + load(d_key_sum + e);
  });
  decay.scaled(dk_, decay.to_end, count, dk_);
}

void Gradients::write_key_gradients(const Stream& stream, const Chunk& chunk) {
  const Index start = chunk.tokens.begin, count = chunk.count();
  const Destination dk(call_.dk, stream.n, stream.g), dv(call_.dv, stream.n, stream.g);
  if (!chunk.any_real) {
    dk.write_zeros(start, count, dk_);
    dv.write_zeros(start, count, du_);
    return write_zero_gate_gradients(stream, chunk.tokens);
  }
  for (Index t = 0; call_.key_mask && t < count; ++t) {
    if (chunk.real[t]) continue;
    std::fill_n(dk_[t], whole_vectors(width_), 0.f);
    std::fill_n(du_[t], whole_vectors(value_width_), 0.f);
  }
  chunk.keys.write_gradient(dk_, dk, chunk.tokens);
  dv.write(start, count, du_, [du = Matrix(du_)](Index t, Index d) { return load(du[t] + d); });
  if (call_.d_log_decay) write_decay_gradient(stream, chunk);
}

void Gradients::of_queries(const Stream& stream, Range tokens, const Chunk& chunk,
                           const State& state, State* d_state) {
  const Index count = tokens.size();
  const Range heads = query_heads(stream);
  for (Index h = heads.begin; h < heads.end; ++h) {
    const bool any = read_queries(stream, h, tokens);
    if (any) differentiate_reads(state, chunk.decay, count);
    if (any && d_state) add_reads(*d_state, chunk.decay, queries_, count);
    if (any && call_.causal && chunk.any_real) {
      differentiate_affinities(chunk);
      chunk.keep_lower(square_, 0);
      matmul(dq_, kAdd, plain(square_, Left::kLower), chunk.keys, {count, width_, count});
    }
    write_query_gradient(stream, h, tokens, any);
  }
}

void Gradients::of_keys(const Stream& stream, const Chunk& chunk, const State* state,
                        State& d_state) {
  const Index count = chunk.count();
  if (chunk.any_real) differentiate_writes(chunk, d_state);
  if (chunk.decay) d_state.scale(chunk.decay.across.data);
  if (chunk.decay && call_.d_log_decay) start_decay_gradient(chunk, *state, d_state);
  const bool d_state_is_needed =
      chunk.tokens.begin > stream.keys.begin || call_.d_memory || call_.d_key_sum;
  const Range heads = call_.causal ? query_heads(stream) : Range{};
  for (Index h = heads.begin; h < heads.end; ++h) {
    const bool any = read_queries(stream, h, chunk.tokens);
    if (any && state) differentiate_reads(*state, chunk.decay, count);
    if (any && d_state_is_needed) add_reads(d_state, chunk.decay, queries_, count);
    if (any && chunk.any_real) {
      chunk.affinities(queries_, square_);
      matmul(du_, kAdd, transposed(square_, Left::kUpper), d_numerators_,
             {count, value_width_, count});
      differentiate_affinities(chunk);
      if (state) {
        differentiate_pairs(chunk, queries_, false);
      } else {
        chunk.keep_lower(square_, 0);
        matmul(dk_, kAdd, transposed(square_, Left::kUpper), queries_, {count, width_, count});
      }
    }
    if (state) write_query_gradient(stream, h, chunk.tokens, any);
  }
  if (call_.beta && chunk.any_real) differentiate_correction(stream, chunk, *state, d_state);
  write_key_gradients(stream, chunk);
}

void Gradients::carry_back(const Stream& stream, Range tokens, const Decay& decay, State& d_state) {
  if (decay) d_state.scale(decay.across.data);
  const Range heads = query_heads(stream);
  for (Index h = heads.begin; h < heads.end; ++h) {
    if (read_queries(stream, h, tokens)) add_reads(d_state, decay, queries_, tokens.size());
  }
}
