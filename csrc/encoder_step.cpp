// One token through a recurrent encoder layer: the other kernels in a row, with no Python between.
#include "dense.h"
#include "runtime.h"
#include "scan.h"
#include "softmax_tiles.h"

namespace {

// See `EncoderStep` in backends/native/_dense.py.
struct Arguments {
  Tensor x;
  Affine query, key, value, out, linear1, linear2, norm1, norm2;
  Tensor state[2], next_state[2];
  Index heads, is_softmax;
  double attention_constant, eps1, eps2;
  Activation activation;
  Tensor y;
  Index threads;
};

// A float32 (rows, width) tensor that owns its memory.
class Table : public Tensor {
  Buffer memory_;

 public:
  Table(Index rows, Index width)
      : Tensor{nullptr, Dtype::kFloat32, {rows, width}, {0, 1}}, memory_(rows, width) {
    data = reinterpret_cast<char*>(memory_.data), stride[0] = memory_.stride;
  }
  // (rows, 1, heads, width / heads)
  Tensor token(Index heads) const {
    const Index width = size[1] / heads;
    return {data, dtype, {size[0], 1, heads, width}, {stride[0], 0, width, 1}};
  }
};

void attend_to_sums(const Arguments& call, Tensor q, Tensor k, Tensor v, Tensor output) {
  const Table denominators(q.size[0], call.heads);
  ScanForward step{};
  step.q = q, step.k = k, step.v = v, step.output = output;
  step.memory = call.state[0], step.key_sum = call.state[1];
  step.final_memory = call.next_state[0], step.final_key_sum = call.next_state[1];
  step.denominators = denominators.token(call.heads);
  step.feature = Feature::kElu, step.causal = step.normalize = true;
  step.scale = 1, step.eps = call.attention_constant, step.threads = call.threads;
  scan(step);
}

// Writes a token to the last position of an (N, H, T, E) cache, and returns that as (N, T, H, E).
Tensor append(Tensor cache, const Tensor& token) {
  std::swap(cache.size[1], cache.size[2]);
  std::swap(cache.stride[1], cache.stride[2]);
  for (Index n = 0; n < token.size[0]; ++n) {
    for (Index h = 0; h < token.size[2]; ++h) {
      std::memcpy(cache.address(n, cache.size[1] - 1, h), token.address(n, 0, h),
                  token.size[3] * sizeof(float));
    }
  }
  return cache;
}

void attend_to_cache(const Arguments& call, Tensor q, Tensor k, Tensor v, Tensor output) {
  const Table peak(q.size[0], call.heads), total(q.size[0], call.heads);
  SoftmaxForward step{};
  step.q = q, step.k = append(call.next_state[0], k), step.v = append(call.next_state[1], v);
  step.output = output, step.peak = peak, step.total = total;
  step.last = step.keys(), step.scale = call.attention_constant, step.dropout_gain = 1;
  step.threads = call.threads;
  softmax(step);
}

void encoder_step(const Arguments& call) {
  const Index batch = call.x.size[0], heads = call.heads;
  const auto project = [&](const Tensor& x, const Affine& layer, Activation activation = {}) {
    Table y(batch, layer.weight.size[0]);
    linear({x, layer, y, activation, call.threads});
    return y;
  };
  const Table q = project(call.x, call.query), k = project(call.x, call.key);
  const Table v = project(call.x, call.value), attended(batch, v.size[1]);
  (call.is_softmax ? attend_to_cache : attend_to_sums)(call, q.token(heads), k.token(heads),
                                                       v.token(heads), attended.token(heads));
  const Table x(batch, call.x.size[1]);
  add_norm({call.x, project(attended, call.out), call.norm1, x, call.eps1, call.threads});
  const Table hidden = project(x, call.linear1, call.activation);
  add_norm({x, project(hidden, call.linear2), call.norm2, call.y, call.eps2, call.threads});
}

}  // namespace

FT_KERNEL(encoder_step)
