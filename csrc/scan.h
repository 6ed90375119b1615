// The arguments of linear attention and the delta rule.
#pragma once

#include "tensor.h"

enum class Feature : int64_t { kIdentity, kElu, kUnit };

// See `Scan` in backends/calls.py. Here beta is float32, as is a log_decay of one channel.
struct ScanCall {
  Tensor q, k, v, log_decay, beta, memory, key_sum, key_mask, cu_seqlens;
  Feature feature;
  Index causal, normalize;
  double scale, eps;
  Index threads;

  Index width() const { return q.size[3]; }
  Index value_width() const { return v.size[3]; }
  Index key_heads() const { return k.size[2]; }
  Index group() const { return q.size[2] / k.size[2]; }
  Index sequences() const { return cu_seqlens ? cu_seqlens.size[0] - 1 : q.size[0]; }
  bool gated() const { return log_decay.size[3] > 1; }  // Whether the decay differs by channel.
};

struct ScanForward : ScanCall {
  Tensor output, final_memory, final_key_sum, denominators;
};
void scan(const ScanForward& call);
