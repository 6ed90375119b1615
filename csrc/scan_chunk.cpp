#include "scan_chunk.h"

#include <cmath>

#include "runtime.h"

namespace {

constexpr float kNormEpsilon = 1e-6f;

Rows key_sum_row(const Tensor& key_sums, const Stream& stream) {
  return {key_sums.address(stream.sequence, stream.g), Dtype::kFloat32, 0, key_sums.stride[2] * 4,
          key_sums.size[2]};
}

}  // namespace

void State::copy(const State& other) {
  memory.copy(other.memory);
  key_sum.copy(other.key_sum);
}

void State::scale(const float* row_factors, const ScanCall& call) {
  for (Index e = 0; e < call.width(); ++e) {
    const float factor = row_factors[e];
    key_sum.data[e] *= factor;
    for (Index d = 0; d < call.value_width(); d += kLanes) {
      store(memory[e] + d, load(memory[e] + d) * factor);
    }
  }
}

void State::read(const Tensor& memories, const Tensor& key_sums, const Stream& stream) {
  if (memories) {
    const Rows rows = Rows::of_matrix(memories, stream.sequence, stream.g);
    for (Index e = 0; e < memories.size[2]; ++e) rows.read(e, memory[e]);
  } else {
    memory.clear();
  }
  key_sums ? key_sum_row(key_sums, stream).read(0, key_sum.data) : key_sum.clear();
}

void State::write(const Tensor& memories, const Tensor& key_sums, const Stream& stream) const {
  if (memories) {
    const Rows rows = Rows::of_matrix(memories, stream.sequence, stream.g);
    for (Index e = 0; e < memories.size[2]; ++e) rows.write(e, memory[e]);
  }
  if (key_sums) key_sum_row(key_sums, stream).write(0, key_sum.data);
}

Summary::Summary(const ScanCall& call) : State(call), decay(1, call.width()) {
  memory.clear();
  key_sum.clear();
  std::fill_n(decay.data, whole_vectors(call.width()), 1.f);
}

void Summary::apply_to(State& state, const ScanCall& call) const {
  state.scale(decay.data, call);
  for (Index e = 0; e < call.width(); ++e) {
    state.key_sum.data[e] += key_sum.data[e];
    for (Index d = 0; d < call.value_width(); d += kLanes) {
      add_to(state.memory[e] + d, load(memory[e] + d));
    }
  }
}

void Features::read(Feature feature, const Rows& source, Index start, Index count) {
  const Index width = source.width;
  const Matrix rows = *this;
  if (feature == Feature::kIdentity) return source.read(start, count, rows);
  const Matrix x = source.view(start, count, rows);
  if (feature == Feature::kUnit) {
    for (Index t = 0; t < count; ++t) {
      inverse_norms[t] = 1 / std::sqrt(sum(products(x[t], x[t], width)) + kNormEpsilon);
    }
    return fill(rows, count, width, [x, factors = inverse_norms](Index t, Index e) {
      return load(x[t] + e) * factors[t];
    });
  }
  fill(rows, count, width, [x](Index t, Index e) FT_INLINE_LAMBDA {
    const Vec entries = load(x[t] + e);
    return entries > 0 ? entries + 1 : exp(entries);
  });
  for (Index t = 0; width % kLanes && t < count; ++t) {  // The padding's zeros became ones.
    float* tail = rows[t] + width / kLanes * kLanes;
    store(tail, lane_numbers() < int32_t(width % kLanes) ? load(tail) : Vec{});
  }
}

void Features::write_gradient(Feature feature, Matrix gradient, const Rows& to, Index start,
                              Index count, const bool* real) const {
  const Rows target = to;
  const Index width = target.width;
  for (Index t = 0; t < count; ++t) {
    float *row = gradient[t], factor = 1;
    const float* phi = (*this)[t];
    if (real && !real[t]) {
      std::fill_n(row, whole_vectors(width), 0.f);
    } else if (feature == Feature::kElu) {
      for (Index e = 0; e < width; e += kLanes) {
        store(row + e, load(row + e) * (load(phi + e) > 1 ? splat(1) : load(phi + e)));
      }
    } else if (feature == Feature::kUnit) {
      const float along = sum(products(row, phi, width));
      for (Index e = 0; e < width; e += kLanes) add_to(row + e, load(phi + e) * -along);
      factor = inverse_norms[t];
    }
    target.write(start + t, row, factor);
  }
}

Decay::Decay(const ScanCall& call)
    : call_(call),
      column_mask_(call.gated() ? -1 : 0),
      step(call.log_decay ? kChunk : 0, call.log_decay.size[3]),
      from_start(call.log_decay ? kChunk : 0, call.log_decay.size[3]),
      to_end(call.log_decay ? kChunk : 0, call.log_decay.size[3]),
      across(call.log_decay ? 1 : 0, call.width()),
      between(call.log_decay && !call.gated() ? kChunk : 0, kChunk) {}

void Decay::read(const Stream& stream, Index start, Index count, const bool* real) {
  const Rows source = Rows::of_head(call_.log_decay, stream.n, stream.g);
  const bool gated = call_.gated();
  for (Index t = 0; t < count; ++t) {
    if (!real[t]) {
      std::fill_n(step[t], whole_vectors(source.width), 0.f);
    } else if (gated) {
      source.read(start + t, step[t]);
    } else {
      store(step[t], splat(load<float>(source.address(start + t))));
    }
  }
  // Only products of factors of at most 1 appear, so no decay is strong enough to overflow.
  for (Index e = 0; e < (gated ? source.width : 1); e += kLanes) {
    Vec logarithm{}, product = splat(1);
    for (Index t = 0; t < count; ++t) {
      logarithm += load(step[t] + e);
      const Vec factor = exp(load(step[t] + e));
      store(step[t] + e, factor);
      store(from_start[t] + e, product *= factor);
    }
    // From the summed logarithm: this factor compounds over the sequence, and its error with it.
    if (gated) store(across.data + e, exp(logarithm));
    if (!gated) std::fill_n(across.data, whole_vectors(call_.width()), exp(logarithm)[0]);
    product = splat(1);
    for (Index t = count - 1; t >= 0; --t) {
      store(to_end[t] + e, product);
      product *= load(step[t] + e);
    }
  }
  for (Index j = 0; !gated && j < count; j += kLanes) {
    Vec row{};
    for (Index i = j; i < count; ++i) {
      row = lane_numbers() == int32_t(i - j) ? splat(1) : row * load(step[i]);
      store(between[i] + j, row);
    }
  }
}

Matrix Decay::scaled(Matrix rows, const Matrix& factors, Index count, Matrix target) const {
  if (!*this) return rows;
  fill(target, count, call_.width(), [=, mask = column_mask_](Index t, Index e) {
    return load(rows[t] + e) * load(factors[t] + (e & mask));
  });
  return target;
}

Chunk::Chunk(const ScanCall& call)
    : call(call),
      keys(call),
      values(kChunk, call.value_width()),
      decay(call),
      errors(call.beta ? kChunk : 0, call.value_width()),
      overlaps(call.beta ? kChunk : 0, kChunk) {}

void Chunk::read(const Stream& stream, Index from, const State& state, Matrix scratch) {
  start = from, count = std::min(stream.chunk, stream.keys.end - from);
  Index used = 0;  // Padding after the last real token is not even read.
  for (Index t = 0; t < count; ++t) {
    if ((real[t] = call.key_mask.allows(stream.n, start + t))) used = t + 1;
  }
  any_real = used > 0;
  keys.read(call.feature, Rows::of_head(call.k, stream.n, stream.g), start, used);
  Rows::of_head(call.v, stream.n, stream.g).read(start, used, values);
  for (Index t = 0; call.key_mask && t < count; ++t) {
    if (real[t]) continue;
    std::fill_n(keys[t], whole_vectors(call.width()), 0.f);
    std::fill_n(values[t], whole_vectors(call.value_width()), 0.f);
  }
  if (decay) decay.read(stream, start, count, real);
  if (!call.beta) return;
  for (Index t = 0; t < count; ++t) {
    beta[t] = real[t] ? call.beta.at<float>(stream.n, start + t, stream.g) : 0;
  }
  correct_values(state, scratch);
}

// errors_t = v_t - k_t . state - sum over j < t of (k_t . k_j) u_j, by forward substitution.
void Chunk::correct_values(const State& state, Matrix scratch) {
  constexpr Index kBatch = 8;  // Rows that take their earlier terms in one product.
  const Index width = call.value_width();
  affinities(keys, overlaps);
  const Matrix decayed = decay.scaled(keys, decay.from_start, count, scratch);
  matmul(errors, kOverwrite, plain(decayed), state.memory, {count, width, call.width()});
  for (Index t = 0; t < count; ++t) {
    const Index first = t / kBatch * kBatch;
    if (t == first) {
      matmul(errors.from(t, 0), kAdd, plain(overlaps.from(t, 0)), values,
             {std::min(kBatch, count - t), width, t});
    }
    for (Index d = 0; d < width; d += kLanes) {
      Vec error = load(values[t] + d) - load(errors[t] + d);
      for (Index j = first; j < t; ++j) error -= overlaps[t][j] * load(values[j] + d);
      store(errors[t] + d, error);
      store(values[t] + d, error * beta[t]);
    }
  }
}

void Chunk::keep_lower(Matrix square, int skipped) const {
  const bool decays = decay && !call.gated();
  const Index rows = count;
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
  const Index width = call.width();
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
  const Matrix decayed = decay.scaled(keys, decay.to_end, count, scratch);
  matmul(state.memory, decay.onto(), transposed(decayed), values,
         {call.width(), call.value_width(), count});
  if (call.beta) return;
  const Onto onto = decay ? Onto{Onto::kScaleColumns, decay.across.data} : kAdd;
  matmul(state.key_sum, onto, ones(), decayed, {1, call.width(), count});
}

void absorb(const Stream& stream, Chunk& chunk, State& state, Matrix scratch, float* decay) {
  const ScanCall& call = chunk.call;
  for (Index start = stream.keys.begin; start < stream.keys.end; start += stream.chunk) {
    announce(call, stream, start + stream.chunk, {&call.k, &call.v, &call.log_decay});
    chunk.read(stream, start, state, scratch);
    chunk.write_to(state, scratch);
    for (Index e = 0; decay && chunk.decay && e < call.width(); ++e) {
      decay[e] *= chunk.decay.across.data[e];
    }
  }
}

std::vector<Summary> summarize(const Streams& streams) {
  const ScanCall& call = streams.call;
  std::vector<Summary> summaries;
  if (streams.segments == 1) return summaries;
  for (Index task = 0; task < streams.count(); ++task) summaries.emplace_back(call);
  run_tasks(streams.count(), streams.threads, [&] {
    return [&, chunk = Chunk(call), scratch = Buffer(kChunk, call.width())](Index task) mutable {
      absorb(streams[task], chunk, summaries[task], scratch, summaries[task].decay.data);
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
  for (Index other = first; other < end; ++other) summaries[other].apply_to(state, call);
  return {};
}
