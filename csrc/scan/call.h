// The arguments of linear attention and the delta rule.
#pragma once

#include "core/tensor.h"

enum class Feature : uint64_t {
  kIdentity = word("identity"),
  kElu = word("elu"),
  kUnit = word("unit")
};

// See `Scan` in backends/calls.py.
struct ScanCall {
  FT_FIELDS(
  Tensor q, k, v, log_decay, beta, memory, key_sum, key_mask, cu_seqlens;
  Feature feature;
  Index causal, normalize;
  double scale, eps;
  Index threads;
  )

  Index width() const { return q.size[3]; }
  Index value_width() const { return v.size[3]; }
  Index key_heads() const { return k.size[2]; }
  Index group() const { return q.size[2] / k.size[2]; }
  Index sequences() const { return cu_seqlens ? cu_seqlens.size[0] - 1 : q.size[0]; }
  bool gated() const { return log_decay.size[3] > 1; }  // Whether the decay differs by channel.
};

struct ScanForward : ScanCall {
  FT_MORE_FIELDS(ScanCall,
  Tensor output, final_memory, final_key_sum, denominators;
  )
};

struct ScanBackward : ScanCall {
  FT_MORE_FIELDS(ScanCall,
  Tensor output, denominators;
  Tensor d_output, d_final_memory, d_final_key_sum;
  Tensor dq, dk, dv;
  Tensor d_log_decay, d_beta, d_memory, d_key_sum;  // Optional. Float32, unless per channel.
  )
};

// Whether the call is one token's, which `scan_step` serves without chunks.
inline bool is_step(const ScanCall& call) {
  return call.q.size[1] == 1 && call.k.size[1] <= 1 && !call.cu_seqlens;
}
void scan_step(const ScanForward& call);
