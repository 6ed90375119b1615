#include "scan_chunk.h"

#include <cmath>

#include "runtime.h"

namespace {

constexpr float kNormEpsilon = 1e-6f;
constexpr Index kShortestSegment = 256;
// Of a bundle. Its states must stay in the second-level cache.
constexpr Index kMostHeads = 8, kMostStateBytes = 256 << 10;

Rows key_sum_row(const Tensor& key_sums, const Stream& stream) {
  return {key_sums.address(stream.sequence, stream.g), Dtype::kFloat32, 0, key_sums.stride[2] * 4,
          key_sums.size[2]};
}

void clear_padding(Matrix rows, Index count, Index width, const bool* real) {
  for (Index t = 0; real && t < count; ++t) {
    if (!real[t]) std::fill_n(rows[t], whole_vectors(width), 0.f);
  }
}

}  // namespace

void announce(const ScanCall& call, const Stream& stream, Index start, Tensors by_key,
              Tensors by_query) {
  Upcoming& upcoming = Upcoming::fresh();
  const auto add = [&](const Tensor& tensor, Index head, Range range) {
    if (!tensor || start < range.begin) return;
    Rows::of_head(tensor, stream.n, head)
        .announce(upcoming, std::min(stream.chunk, range.end - start),
                  [=](Index i) { return start + i; });
  };
  for (const Tensor* tensor : by_key) add(*tensor, stream.g, stream.keys);
  for (Index h = stream.g * call.group(); h < (stream.g + 1) * call.group(); ++h) {
    for (const Tensor* tensor : by_query) add(*tensor, h, stream.queries);
  }
}

Streams::Streams(const ScanCall& call, Index chunk) : call(call), chunk(chunk) {
  const Index tokens = call.q.size[1] * call.group() + call.k.size[1];
  const double state = double(call.key_heads()) * (call.width() + 16) * (call.value_width() + 16);
  threads = threads_for(state * (call.q.size[0] * tokens + 8 * call.sequences()), call.threads);
  // A delta segment acts on the state through a full matrix, which costs more than it saves.
  if (const Index units = count(); units && !call.beta) {
    const Index longest = std::max(call.q.size[1], call.k.size[1]);
    segments = std::max<Index>(1, std::min(threads / units, longest / kShortestSegment));
  }
}

Stream Streams::operator[](Index task) const {
  const Index segment = task % segments, unit = task / segments, sequence = unit / call.key_heads();
  const auto cut = [&](Index length) {
    Range whole{0, length};
    if (call.cu_seqlens) {
      whole = {call.cu_seqlens.at<Index>(sequence), call.cu_seqlens.at<Index>(sequence + 1)};
    }
    const Index size = whole.end - whole.begin;
    return Range{whole.begin + size * segment / segments,
                 whole.begin + size * (segment + 1) / segments};
  };
  return {sequence,
          call.cu_seqlens ? 0 : sequence,
          unit % call.key_heads(),
          cut(call.q.size[1]),
          cut(call.k.size[1]),
          chunk};
}

Index Streams::bundle() const {
  // Packed sequences differ in length, so each of them must spread evenly by itself.
  const Index equal_streams = call.cu_seqlens ? call.key_heads() : count();
  const double state_bytes = 4.0 * call.width() * call.value_width();
  for (Index heads = std::min(call.key_heads(), kMostHeads); segments == 1 && heads > 1; --heads) {
    if (call.key_heads() % heads || heads * state_bytes > kMostStateBytes) continue;
    if (ceil_div(equal_streams / heads, threads) * heads == ceil_div(equal_streams, threads)) {
      return heads;
    }
  }
  return 1;
}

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

void Features::read(Feature feature, const Rows& source, Index start, Index count,
                    const bool* real) {
  const Index width = source.width;
  const Matrix rows = *this;
  if (feature == Feature::kElu) {
    const Matrix x = source.view(start, count, rows);
    fill(rows, count, width, [=](Index t, Index e) FT_INLINE_LAMBDA {
      const Vec entries = load(x[t] + e);
      return entries > 0 ? entries + 1 : exp(entries);
    });
    for (Index t = 0; width % kLanes && t < count; ++t) {
      float* tail = rows[t] + width / kLanes * kLanes;
      store(tail, lane_numbers() < int32_t(width % kLanes) ? load(tail) : Vec{});
    }
  } else {
    source.read(start, count, rows);
  }
  clear_padding(rows, count, width, real);
  for (Index t = 0; feature == Feature::kUnit && t < count; ++t) {
    inverse_norms[t] = 1 / std::sqrt(sum(products(rows[t], rows[t], width)) + kNormEpsilon);
  }
  if (feature == Feature::kUnit) {
    fill(rows, count, width,
         [=, factors = inverse_norms](Index t, Index e) { return load(rows[t] + e) * factors[t]; });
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
  std::fill_n(real, kChunk, any_real = true);
  if (call.key_mask) {
    for (Index t = 0; t < count; ++t) real[t] = call.key_mask.allows(stream.n, start + t);
    any_real = std::find(real, real + count, true) < real + count;
  }
  const bool* mask = call.key_mask ? real : nullptr;
  keys.read(call.feature, Rows::of_head(call.k, stream.n, stream.g), start, count, mask);
  Rows::of_head(call.v, stream.n, stream.g).read(start, count, values);
  clear_padding(values, count, call.value_width(), mask);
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
    const auto channels = [&](Index e, auto vectors) {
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
    };
    Index e = 0;
    for (; e + 3 * kLanes < width; e += 4 * kLanes) channels(e, std::integral_constant<int, 4>());
    for (; e < width; e += kLanes) channels(e, std::integral_constant<int, 1>());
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
  const float one = 1;
  matmul(state.key_sum, decay ? Onto{Onto::kScaleColumns, decay.across.data} : kAdd, {&one, 0, 0},
         decayed, {1, call.width(), count});
}

void absorb(const Stream& first, Index heads, Chunk& chunk, State* states, Matrix scratch) {
  const ScanCall& call = chunk.call;
  each_chunk(call, first, heads, first.keys, {&call.k, &call.v, &call.log_decay}, {},
             [&](const Stream& stream, Index i, Index start, Index) {
               chunk.read(stream, start, states[i], scratch);
               chunk.write_to(states[i], scratch);
             });
}

std::vector<Summary> summarize(const Streams& streams) {
  const ScanCall& call = streams.call;
  std::vector<Summary> summaries;
  if (streams.segments == 1) return summaries;
  for (Index task = 0; task < streams.count(); ++task) summaries.emplace_back(call);
  run_tasks(streams.count(), streams.threads, [&] {
    return [&, chunk = Chunk(call), scratch = Buffer(kChunk, call.width())](Index task) mutable {
      const Stream segment = streams[task];
      Summary& summary = summaries[task];
      each_chunk(call, segment, 1, segment.keys, {&call.k, &call.v, &call.log_decay}, {},
                 [&](const Stream& stream, Index, Index start, Index) {
                   chunk.read(stream, start, summary, scratch);
                   chunk.write_to(summary, scratch);
                   for (Index e = 0; chunk.decay && e < call.width(); ++e) {
                     summary.decay.data[e] *= chunk.decay.across.data[e];
                   }
                 });
    };
  });
  return summaries;
}

void initial_states(const Streams& streams, const std::vector<Summary>& summaries, Index task,
                    Index heads, Chunk& chunk, State* states, Matrix scratch) {
  const ScanCall& call = streams.call;
  const Stream stream = streams[task];
  for (Index i = 0; i < heads; ++i) states[i].read(call.memory, call.key_sum, stream.neighbor(i));
  if (streams.segments > 1) {  // Segments come one to a bundle.
    const Index first = task - task % streams.segments;
    const Index end = call.causal ? task : first + streams.segments;
    for (Index other = first; other < end; ++other) summaries[other].apply_to(*states, call);
  } else if (!call.causal) {
    absorb(stream, heads, chunk, states, scratch);
  }
}
