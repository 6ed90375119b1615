// The part of `Gradients` that only decays and the delta rule need.
#include "scan/gradients.h"

// Adds to dq and dk what `square_` gives them. The delta rule's own reads are `strict`: a key
// recalls only what came before it.
void Gradients::differentiate_pairs(const Chunk& chunk, Matrix queries, bool strict) {
  const Index count = chunk.count();
  // A token meets itself undecayed. Those large terms are kept out of the decay's gradient, in
  // which they would cancel and take its digits with them.
  const bool decays = bool(chunk.decay);
  float diagonal[kChunk];
  for (Index i = 0; i < count; ++i) diagonal[i] = strict ? 0 : square_[i][i];
  if (call_.gated()) {
    differentiate_gated(chunk, queries);
  } else {
    chunk.keep_lower(square_, strict || decays);
    matmul(dq_, kAdd, plain(square_, Left::kLower), chunk.keys, {count, width_, count});
    matmul(decays ? dk_within_ : dk_, decays ? kOverwrite : kAdd, transposed(square_, Left::kUpper),
           queries, {count, width_, count});
  }
  if (!decays) return;
  const Matrix keys = chunk.keys, dqs = dq_, dks = dk_, within = dk_within_, later = later_;
  each_vector(count, [=, &diagonal, wanted = bool(call_.d_log_decay)](Index t, Index e) {
    const Vec q = load(queries[t] + e), k = load(keys[t] + e);
    const Vec dq = load(dqs[t] + e), dk = load(within[t] + e);
    if (wanted) add_to(later[t] + e, q * dq - k * dk);
    store(dqs[t] + e, dq + diagonal[t] * k);
    add_to(dks[t] + e, dk + diagonal[t] * q);
  });
}

// With a gate per channel: dq and dk_within from `square_`, for keys before their query.
void Gradients::differentiate_gated(const Chunk& chunk, Matrix queries) {
  const Index count = chunk.count();
  dk_within_.clear(count);
  const Matrix keys = chunk.keys, gates = chunk.decay.step, dqs = dq_, dks = dk_within_;
  // Several vectors at a time, as each waits for its own running product.
  each_strip(width_, [=, square = Matrix(square_)](Index e, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    for (Index i = 1; i < count; ++i) {
      Vec decay[kVectors], dq[kVectors] = {};
      FT_UNROLL for (Vec& product : decay) product = splat(1);
      for (Index j = i - 1; j >= 0; --j) {
        const float d_affinity = square[i][j];
        FT_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Index column = e + v * kLanes;
          const Vec weight = (decay[v] *= load(gates[j + 1] + column)) * d_affinity;
          dq[v] += weight * load(keys[j] + column);
          add_to(dks[j] + column, weight * load(queries[i] + column));
        }
      }
      FT_UNROLL for (int v = 0; v < kVectors; ++v) add_to(dqs[i] + e + v * kLanes, dq[v]);
    }
  });
}

// Turns du into dv by back substitution, then differentiates what the keys recalled.
void Gradients::differentiate_correction(const Stream& stream, const Chunk& chunk,
                                         const State& state, State& d_state) {
  const Index count = chunk.count();
  const Matrix d_recalled = d_numerators_, overlaps = chunk.overlaps;
  for (Index t = count - 1; t >= 0; --t) {
    Vec d_beta{};
    sum_rows(
        count - 1 - t, value_width_,
        [=](Index i, Index d) {
          return load(d_recalled[count - 1 - i] + d) * overlaps[count - 1 - i][t];
        },
        [&, du = du_[t], errors = chunk.errors[t], rate = chunk.beta[t]](Index d, Vec later) {
          const Vec total = load(du + d) + later;
          d_beta += total * load(errors + d);
          store(du + d, total * rate);
          store(d_recalled[t] + d, total * -rate);
        });
    if (!call_.d_beta) continue;
    call_.d_beta.at<float>(stream.n, chunk.tokens.begin + t, stream.g) =
        chunk.real[t] ? sum(d_beta) : 0;
  }
  differentiate_reads(state, chunk.decay, count);
  add_reads(d_state, chunk.decay, chunk.keys, count);
  differentiate_affinities(chunk);
  differentiate_pairs(chunk, chunk.keys, true);
  fill(dk_, count, width_, [dk = Matrix(dk_), dq = Matrix(dq_)](Index t, Index e) {
    return load(dk[t] + e) + load(dq[t] + e);
  });
}

// Once dk holds what the writes give it, and R has decayed across the chunk.
void Gradients::start_decay_gradient(const Chunk& chunk, const State& state, const State& d_state) {
  later_.clear(chunk.count());
  fill(earlier_, chunk.count(), width_,
       [keys = Matrix(chunk.keys), dk = Matrix(dk_)](Index t, Index e) {
         return load(keys[t] + e) * load(dk[t] + e);
       });
  for (Index e = 0; e < width_; e += kLanes) {
    Vec rows[kLanes] = {};
    for (Index i = 0; i < kLanes && e + i < width_; ++i) {
      rows[i] = products(d_state.memory[e + i], state.memory[e + i], value_width_);
    }
    store(throughout_.data + e,
          sum_each(rows) + load(d_state.key_sum.data + e) * load(state.key_sum.data + e));
  }
}

void Gradients::write_decay_gradient(const Stream& stream, const Chunk& chunk) {
  const Index start = chunk.tokens.begin, count = chunk.count();
  const Matrix later = later_, earlier = earlier_;
  for (Index e = 0; e < width_; e += kLanes) {
    Vec running{};
    for (Index t = count - 1; t >= 0; --t) store(later[t] + e, running += load(later[t] + e));
    running = load(throughout_.data + e);
    for (Index t = 0; t < count; ++t) {
      store(later[t] + e, chunk.real[t] ? load(later[t] + e) + running : Vec{});
      running += load(earlier[t] + e);
    }
  }
  if (call_.gated()) {
    return Destination(call_.d_log_decay, stream.n, stream.g)
        .write(start, count, later, [=](Index t, Index e) { return load(later[t] + e); });
  }
  for (Index t = 0; t < count; ++t) {
    Vec total{};
    for (Index e = 0; e < width_; e += kLanes) total += load(later[t] + e);
    call_.d_log_decay.at<float>(stream.n, start + t, stream.g) = sum(total);
  }
}

void Gradients::write_zero_gate_gradients(const Stream& stream, Range tokens) {
  if (call_.d_log_decay && call_.gated()) {
    Destination(call_.d_log_decay, stream.n, stream.g)
        .write_zeros(tokens.begin, tokens.size(), later_);
  }
  for (Index t = tokens.begin; t < tokens.end; ++t) {
    if (call_.d_log_decay && !call_.gated()) call_.d_log_decay.at<float>(stream.n, t, stream.g) = 0;
    if (call_.d_beta) call_.d_beta.at<float>(stream.n, t, stream.g) = 0;
  }
}
