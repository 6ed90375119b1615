#include "dense.h"

#include <algorithm>
#include <cmath>

#include "runtime.h"

namespace {

// x times the normal distribution function, through erfc by Abramowitz and Stegun's 7.1.26.
FT_INLINE Vec gelu(Vec x) {
  const Vec t = 1 / (1 + 0.3275911f * 0.707106781f * max(-x, x));
  Vec sum{};
  FT_UNROLL for (float term :
                 {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    sum = (sum + term) * t;
  }
  const Vec tail = 0.5f * sum * exp(-0.5f * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

FT_INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::kNone) return x;
  return activation == Activation::kRelu ? max(Vec{}, x) : gelu(x);
}

constexpr int kGroup = 4;  // Rows of W that go through the registers together.

// target (Tall x kLanes / Tall) = x times rows of W. Fewer than that many rows may be `left`.
template <int Tall>
FT_INLINE void dot_tile(Matrix target, Matrix x, const float* weight, Index width, Index left,
                        bool first_visit) {
  constexpr int kWide = kLanes / Tall;
  Vec dots[kLanes];
  FT_UNROLL for (int first = 0; first < kWide; first += kGroup) {
    const float* rows[kGroup];
    FT_UNROLL for (int j = 0; j < kGroup; ++j) {
      rows[j] = weight + std::min<Index>(first + j, left - 1) * width;
    }
    Vec sums[Tall][kGroup] = {};
    const auto add = [&](Index e, auto get) FT_INLINE_LAMBDA {
      FT_UNROLL for (int j = 0; j < kGroup; ++j) {
        const Vec entries = get(rows[j] + e);
        FT_UNROLL for (int i = 0; i < Tall; ++i) sums[i][j] += entries * load(x[i] + e);
      }
    };
    const uintptr_t ahead =
        reinterpret_cast<uintptr_t>(rows[0]) + 2 * kGroup * width * sizeof(float);
    Index e = 0;
    for (; e + kLanes <= width; e += kLanes) {
      FT_UNROLL for (int j = 0; j < kGroup; ++j) {
        if (first_visit) prefetch(ahead + sizeof(float) * (kGroup * e + j * kLanes));
      }
      add(e, [](const float* source) { return load(source); });
    }
    if (e < width) add(e, [&](const float* source) { return load_first(source, width - e); });
    FT_UNROLL for (int i = 0; i < Tall; ++i) {
      FT_UNROLL for (int j = 0; j < kGroup; ++j) dots[i * kWide + first + j] = sums[i][j];
    }
  }
  float results[kLanes];
  store(results, sum_each(dots));
  FT_UNROLL for (int i = 0; i < Tall; ++i) {
    std::memcpy(target[i], results + i * kWide, kWide * sizeof(float));
  }
}

// Rows `begin` to `end` of x, times up to kLanes rows of W.
template <int Tall = kLanes / kGroup>
void dot_tiles(Matrix target, Matrix x, Index begin, Index end, const float* weight, Index width,
               Index count) {
  const Index stop = end - (end - begin) % Tall;
  for (Index j = 0; j < count; j += kLanes / Tall) {
    for (Index i = begin; i < stop; i += Tall) {
      const Matrix tile = target.from(i, j), rows = x.from(i, 0);
      i ? dot_tile<Tall>(tile, rows, weight + j * width, width, count - j, false)
        : dot_tile<Tall>(tile, rows, weight + j * width, width, count - j, true);
    }
  }
  if constexpr (Tall > 1) dot_tiles<Tall / 2>(target, x, stop, end, weight, width, count);
}

class AddNorm {
  const NormCall& call_;
  Buffer row_, update_, weight_, bias_;

 public:
  static constexpr Index kRows = 64;

  explicit AddNorm(const NormCall& call)
      : call_(call),
        row_(1, call.x.size[1]),
        update_(1, call.x.size[1]),
        weight_(1, call.x.size[1]),
        bias_(1, call.x.size[1]) {
    Rows::of_vector(call.norm.weight).read(0, weight_.data);
    Rows::of_vector(call.norm.bias).read(0, bias_.data);
  }

  void operator()(Index task) {
    const Index width = call_.x.size[1];
    float* row = row_.data;
    for (Index i = task * kRows; i < std::min(call_.x.size[0], (task + 1) * kRows); ++i) {
      Rows::of_table(call_.x).read(i, row);
      Rows::of_table(call_.update).read(i, update_.data);
      Vec total{};
      for (Index e = 0; e < width; e += kLanes) {
        add_to(row + e, load(update_.data + e));
        total += load(row + e);
      }
      const float mean = sum(total) / width;
      for (Index e = 0; e < width; e += kLanes) add_to(row + e, splat(-mean));
      std::fill(row + width, row + whole_vectors(width), 0.f);
      const float inverse = 1 / std::sqrt(sum(products(row, row, width)) / width + call_.eps);
      for (Index e = 0; e < width; e += kLanes) {
        store(row + e, load(row + e) * inverse * load(weight_.data + e) + load(bias_.data + e));
      }
      Rows::of_table(call_.y).write(i, row);
    }
  }
};

}  // namespace

void linear(const LinearCall& call) {
  const Index rows = call.x.size[0], width = call.x.size[1], outputs = call.layer.weight.size[0];
  const Index threads = threads_for(double(rows + 4) * width * outputs, call.threads);
  const Index share = whole_vectors(ceil_div(outputs, threads));
  run_tasks(threads, threads, [&] {
    Buffer x(rows, width);
    for (Index i = 0; i < rows; ++i) Rows::of_table(call.x).read(i, x[i]);
    return [&, x = std::move(x), sums = Buffer(rows, kLanes)](Index task) {
      for (Index j = task * share; j < std::min(outputs, (task + 1) * share); j += kLanes) {
        const Index count = std::min<Index>(kLanes, outputs - j);
        dot_tiles(sums, x, 0, rows, &call.layer.weight.at<float>(j), width, count);
        float bias[kLanes] = {};
        if (call.layer.bias) Rows::of_vector(call.layer.bias).columns(j, count).read(0, bias);
        for (Index i = 0; i < rows; ++i) {
          store(sums[i], activate(call.activation, load(sums[i]) + load(bias)));
          Rows::of_table(call.y).columns(j, count).write(i, sums[i]);
        }
      }
    };
  });
}

void add_norm(const NormCall& call) {
  const Index rows = call.x.size[0];
  run_tasks(ceil_div(rows, AddNorm::kRows), threads_for(8. * rows * call.x.size[1], call.threads),
            [&] { return AddNorm(call); });
}

FT_KERNEL(linear)
FT_KERNEL(add_norm)
