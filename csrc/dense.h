// The layers around attention, where torch has no fast form of them. All tensors are float32.
#pragma once

#include "tensor.h"

struct Affine {
  Tensor weight, bias;
};

enum class Activation : int64_t { kNone, kRelu, kGelu };

// y = activation(x W^T + bias) for a few rows. The time goes into reading W: once, and in order.
struct LinearCall {
  Tensor x;      // (rows, in)
  Affine layer;  // Contiguous (out, in), and (out) or absent.
  Tensor y;      // (rows, out)
  Activation activation;
  Index threads;
};
void linear(const LinearCall& call);

// y = LayerNorm(x + update), in one pass over memory.
struct NormCall {
  Tensor x, update;  // (rows, width)
  Affine norm;       // (width)
  Tensor y;
  double eps;
  Index threads;
};
void add_norm(const NormCall& call);
