#include "scan/chunk.h"

Chunk::Chunk(const ScanCall& call)
    : call(call),
      keys(call),
      values(kChunk, call.value_width()),
      decay(call),
      errors(call.beta ? kChunk : 0, call.value_width()),
      overlaps(call.beta ? kChunk : 0, kChunk) {}

void Chunk::read(const Stream& stream, Range next, const State& state, Matrix scratch) {
  tokens = next;
  const Index start = tokens.begin, count = tokens.size();
  Index used = 0;  // Padding after the last real token is not even read.
  for (Index t = 0; t < count; ++t) {
    if ((real[t] = call.key_mask.allows(stream.n, start + t))) used = t + 1;
  }
  any_real = used > 0;
  decay.read(stream, tokens, real);
  if (!any_real) return;
  keys.read(Rows::of_head(call.k, stream.n, stream.g), {start, start + used});
  Rows::of_head(call.v, stream.n, stream.g).read(start, used, values);
  if (call.beta) read_gates(call.beta, stream.n, stream.g, start, count, beta);
  for (Index t = 0; call.key_mask && t < count; ++t) {
    if (real[t]) continue;
    keys.erase(t);
    std::fill_n(values[t], whole_vectors(call.value_width()), 0.f);
    beta[t] = 0;
  }
  if (call.beta) correct_values(state, scratch);
}

// errors_t = v_t - k_t . state - sum over j < t of (k_t . k_j) u_j, by forward substitution.
void Chunk::correct_values(const State& state, Matrix scratch) {
  const Index width = call.value_width();
  affinities(keys, overlaps);
  const Matrix decayed = decay.scaled(keys, decay.from_start, count(), scratch), written = values;
  matmul(errors, kOverwrite, plain(decayed), state.memory,
         {count(), width, state.blank ? 0 : call.width()});
  for (Index t = 0; t < count(); ++t) {
    sum_rows(
        t, width,
        [=, weights = overlaps[t]](Index j, Index d) { return load(written[j] + d) * weights[j]; },
        [value = values[t], row = errors[t], rate = beta[t]](Index d, Vec earlier) {
          const Vec error = load(value + d) - load(row + d) - earlier;
          store(row + d, error);
          store(value + d, error * rate);
        });
  }
}

void Chunk::keep_lower(Matrix square, int skipped) const {
  const bool decays = decay && !call.gated();
  const Index rows = count();
  for (Index j = 0; j < rows; j += kLanes) {
    for (Index i = 0; i < j; ++i) store(square[i] + j, Vec{});
    for (Index i = j; i < rows; ++i) {
      const Vec entries =
          decays ? load(square[i] + j) * load(decay.between[i] + j) : load(square[i] + j);
      store(square[i] + j, lane_numbers() <= int32_t(i - j - skipped) ? entries : Vec{});
    }
  }
}

void Chunk::affinities(Matrix queries, Matrix target) const {
  const Index width = call.width(), count = this->count();
  if (!call.gated()) {
    lower_dots(target, queries, keys, count, width);
    return keep_lower(target, 0);
  }
  // A gate per channel does not factor out of the dot product: the query decays key by key.
  for (Index i = 0; i < count; ++i) {
    Vec dots[kChunk / kLanes][kLanes];
    Vec* dot = dots[0];
    std::fill_n(dot, whole_vectors(i + 1), Vec{});
    each_strip(width, [&](Index e, auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      Vec query[kVectors];
      FT_UNROLL for (int v = 0; v < kVectors; ++v) query[v] = load(queries[i] + e + v * kLanes);
      for (Index j = i; j >= 0; --j) {
        const float *key = keys[j] + e, *gate = decay.step[j] + e;
        Vec total = dot[j];
        FT_UNROLL for (int v = 0; v < kVectors; ++v) {
          total += query[v] * load(key + v * kLanes);
          query[v] *= load(gate + v * kLanes);
        }
        dot[j] = total;
      }
    });
    for (Index j = 0; j < count; j += kLanes) {
      store(target[i] + j, j <= i ? sum_each(dots[j / kLanes]) : Vec{});
    }
  }
}

void Chunk::write_to(State& state, Matrix scratch) const {
  if (!any_real) return;
  const Matrix decayed = decay.scaled(keys, decay.to_end, count(), scratch);
  if (state.is_turned) {
    matmul(state.turned, decay.onto(Onto::kScaleColumns), transposed(values), decayed,
           {call.value_width(), call.width(), count()});
  } else {
    matmul(state.memory, decay.onto(Onto::kScaleRows), transposed(decayed), values,
           {call.width(), call.value_width(), count()});
  }
  state.blank = false;
  if (call.beta) return;
  sum_rows(
      count(), call.width(), [=](Index t, Index e) { return load(decayed[t] + e); },
      [&, key_sum = state.key_sum.data](Index e, Vec added) {
        const Vec kept = decay ? load(decay.across.data + e) : splat(1);
        store(key_sum + e, load(key_sum + e) * kept + added);
      });
}
