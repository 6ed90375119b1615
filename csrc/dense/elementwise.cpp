// The small operations between the kernels of a recording.
#include <algorithm>
#include <cmath>

#include "core/runtime.h"
#include "core/tensor.h"
#include "dense/activation.h"
#include "dense/rowwise.h"

namespace {

enum class Operation : uint64_t {
  kCopy = word("copy"),
  kAdd = word("add"),
  kSubtract = word("sub"),
  kMultiply = word("mul"),
  kDivide = word("div"),
  kMaximum = word("maximum"),
  kMinimum = word("minimum"),
  kExp = word("exp"),
  kLog = word("log"),
  kSqrt = word("sqrt"),
  kTanh = word("tanh"),
  kSigmoid = word("sigmoid"),
  kLogSigmoid = word("logsigm"),
  kSoftplus = word("softplus"),
  kSilu = word("silu"),
};

// y = operation(a, b). All are 4-D and of one shape; y's rows are contiguous. Int64 can only add.
struct ElementwiseCall {
  FT_FIELDS(
  Tensor a, b, y;
  Operation operation;
  Index threads;
  )
};

// max(x, 0) + log(1 + t) with t = e^-|x|, through the series of 2 atanh(t / (2 + t)).
FT_INLINE Vec softplus(Vec x) {
  const Vec t = exp(-max(-x, x)), s = t / (2 + t);
  Vec sum{};
  FT_UNROLL for (int power = 15; power > 0; power -= 2) sum = sum * (s * s) + 2.f / power;
  return max(Vec{}, x) + sum * s;
}

template <class Function>
FT_INLINE Vec each_lane(Vec x, Function function) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane]);
  return x;
}

FT_INLINE Vec apply(Operation operation, Vec a, Vec b) {
  switch (operation) {
    case Operation::kCopy:
      return a;
    case Operation::kAdd:
      return a + b;
    case Operation::kSubtract:
      return a - b;
    case Operation::kMultiply:
      return a * b;
    case Operation::kDivide:
      return a / b;
    case Operation::kMaximum:
      return max(b, a);
    case Operation::kMinimum:
      return -max(-b, -a);
    case Operation::kExp:
      return each_lane(a, [](float x) { return std::exp(x); });
    case Operation::kLog:
      return each_lane(a, [](float x) { return std::log(x); });
    case Operation::kSqrt:
      return each_lane(a, [](float x) { return std::sqrt(x); });
    case Operation::kTanh:
      return tanh(a);
    case Operation::kSigmoid:
      return logistic(a);
    case Operation::kLogSigmoid:
      return -softplus(-a);
    case Operation::kSoftplus:
      return softplus(a);
    case Operation::kSilu:
      return a * logistic(a);
  }
  return splat(kNan);
}

constexpr Index kBlock = 256;

// Up to kBlock entries of one row, from `start` on.
void apply_to_block(const ElementwiseCall& call, Index n, Index h, Index row, Index start) {
  const Index count = std::min(kBlock, call.y.size[3] - start);
  if (call.y.dtype == Dtype::kInt64) {
    for (Index i = start; i < start + count; ++i) {
      call.y.at<Index>(n, h, row, i) =
          call.a.at<Index>(n, h, row, i) + call.b.at<Index>(n, h, row, i);
    }
    return;
  }
  const auto block = [&](const Tensor& t) {
    return Rows::of_matrix(t, n, h).columns(start, count);
  };
  alignas(64) float spare[2][kBlock];
  const float* a = row_of(block(call.a), row, spare[0]);
  const float* b = call.b ? row_of(block(call.b), row, spare[1]) : a;
  const Rows y = block(call.y);
  float* target = y.is_whole_vectors() ? y.in_place(row).data : spare[0];
  const Operation operation = call.operation;
  for (Index i = 0; i < count; i += kLanes) {
    store(target + i, apply(operation, load(a + i), load(b + i)));
  }
  if (target == spare[0]) y.write(row, target);
}

void elementwise(const ElementwiseCall& call) {
  constexpr Index kTaskEntries = 1 << 13;
  if (!call.y.data) return;
  const Index* size = call.y.size;
  const Index across = ceil_div(size[3], kBlock), blocks = size[0] * size[1] * size[2] * across;
  const Index share = kTaskEntries / std::min(size[3], kBlock);
  run_tasks(ceil_div(blocks, share), threads_for(call.y.bytes(), call.threads), [&] {
    return [&](Index task) {
      for (Index i = task * share; i < std::min(blocks, (task + 1) * share); ++i) {
        const Index row = i / across, matrix = row / size[2];
        apply_to_block(call, matrix / size[1], matrix % size[1], row % size[2],
                       i % across * kBlock);
      }
    };
  });
}

// Copies `token` into the last position of `cache`. They are (N,H,T,E) with T = 1 for the token,
// or (N,T), and of any one dtype. The cache's rows are contiguous.
struct AppendCall {
  FT_FIELDS(
  Tensor cache, token;
  Index threads;
  )
};

void append(const AppendCall& call) {
  const Tensor &cache = call.cache, &token = call.token;
  const Index bytes = cache.element_size(), width = cache.size[3];
  for (Index n = 0; n < cache.size[0]; ++n) {
    if (!width) {
      std::memcpy(cache.address(n, cache.size[1] - 1), token.address(n), bytes);
      continue;
    }
    const Index run = token.stride[3] == 1 ? width : 1;
    for (Index h = 0; h < cache.size[1]; ++h) {
      for (Index e = 0; e < width; e += run) {
        std::memcpy(cache.address(n, h, cache.size[2] - 1, e), token.address(n, h, 0, e),
                    run * bytes);
      }
    }
  }
}

}  // namespace

FT_KERNEL(elementwise)
FT_KERNEL(append)
