#include "scan/decay.h"

#include "scan/rows.h"

Decay::Decay(const ScanCall& call)
    : call_(call),
      column_mask_(call.gated() ? -1 : 0),
      step(call.log_decay ? kChunk : 0, call.log_decay.size[3]),
      from_start(call.log_decay ? kChunk : 0, call.log_decay.size[3]),
      to_end(call.log_decay ? kChunk : 0, call.log_decay.size[3]),
      across(call.log_decay ? 1 : 0, call.width()),
      between(call.log_decay && !call.gated() ? kChunk : 0, kChunk) {}

void Decay::read(const Stream& stream, Range tokens, const bool* real) {
  const Index start = tokens.begin, count = tokens.size();
  active_ = call_.log_decay && std::count(real, real + count, true);
  if (!active_) return;
  const Rows source = Rows::of_head(call_.log_decay, stream.n, stream.g);
  const bool gated = call_.gated();
  float logarithms[kChunk];
  if (!gated) read_gates(call_.log_decay, stream.n, stream.g, start, count, logarithms);
  for (Index t = 0; t < count; ++t) {
    if (!real[t]) {
      std::fill_n(step[t], whole_vectors(source.width), 0.f);
    } else if (gated) {
      source.read(start + t, step[t]);
    } else {
      store(step[t], splat(logarithms[t]));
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

Matrix Decay::scaled(Matrix rows, Matrix factors, Index count, Matrix target) const {
  if (!*this) return rows;
  fill(target, count, call_.width(), [=, mask = column_mask_](Index t, Index e) {
    return load(rows[t] + e) * load(factors[t] + (e & mask));
  });
  return target;
}
