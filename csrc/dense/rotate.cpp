// Rotary positions. See functional/rotary.py.
#include <algorithm>
#include <cmath>

#include "core/runtime.h"
#include "core/tensor.h"

namespace {

struct Arguments {
  FT_FIELDS(
  Tensor cos, sin;            // (N,L,1,2 * half). If they are absent:
  Tensor positions;           // int64 (N,L), which are multiplied by
  Index turns;                // an array of `half` doubles. The cosines and sines are then
  double gain;                // multiplied by this.
  Tensor q, k;                // (N,L,H,E), with any number of heads each. k is optional.
  Tensor turned_q, turned_k;  // Contiguous.
  Index half;  // Channels c and c + half turn together.
  Index threads;
  )
};

constexpr Index kTokens = 16;  // In a task.
constexpr double kTau = 6.283185307179586;

// The cosine and sine of half a turn at most. The series are for half the angle, then doubled.
FT_INLINE void cos_and_sin(Vec turns, Vec& cos, Vec& sin) {
  const Vec x = turns * float(kTau / 2), square = x * x;
  Vec c = splat(1), s = splat(1);
  FT_UNROLL for (int n = 12; n > 0; n -= 2) {
    c = 1 - c * square * (1.f / (n * (n - 1)));
    s = 1 - s * square * (1.f / (n * (n + 1)));
  }
  s *= x;
  cos = (c - s) * (c + s), sin = 2 * s * c;
}

class Rotation {
  const Arguments& call_;
  Buffer work_;
  float *const cos_ = work_[0], *const sin_ = work_[1], *const a_ = work_[2], *const b_ = work_[3];
  // For the second half of the channels.
  float *const cos2_ = call_.cos ? work_[4] : cos_, *const sin2_ = call_.cos ? work_[5] : sin_;

  void read_angles(Index n, Index i) {
    const Rows cos = Rows::of_matrix(call_.cos, n, i), sin = Rows::of_matrix(call_.sin, n, i);
    cos.columns(0, call_.half).read(0, cos_), cos.columns(call_.half, call_.half).read(0, cos2_);
    sin.columns(0, call_.half).read(0, sin_), sin.columns(call_.half, call_.half).read(0, sin2_);
  }

  void set_angles(Index position) {
    std::fill(cos_, cos_ + whole_vectors(call_.half), 0.f);
    // In float32, position 10,000 would already be wrong by a thousandth.
    for (Index c = 0; c < call_.half; ++c) {
      const double turns = position * reinterpret_cast<const double*>(call_.turns)[c];
      cos_[c] = turns - std::rint(turns);
    }
    for (Index c = 0; c < call_.half; c += kLanes) {
      Vec cos, sin;
      cos_and_sin(load(cos_ + c), cos, sin);
      store(cos_ + c, cos * float(call_.gain)), store(sin_ + c, sin * float(call_.gain));
    }
  }

  void turn(const Tensor& source, const Tensor& target, Index n, Index i) {
    const Index half = call_.half, rest = source.size[3] - 2 * half;
    const Rows from = Rows::of_matrix(source, n, i), to = Rows::of_matrix(target, n, i);
    for (Index h = 0; h < source.size[2]; ++h) {
      from.columns(0, half).read(h, a_), from.columns(half, half).read(h, b_);
      for (Index c = 0; c < half; c += kLanes) {
        const Vec a = load(a_ + c), b = load(b_ + c);
        store(a_ + c, a * load(cos_ + c) - b * load(sin_ + c));
        store(b_ + c, a * load(sin2_ + c) + b * load(cos2_ + c));
      }
      to.columns(0, half).write(h, a_), to.columns(half, half).write(h, b_);
      if (rest) from.columns(2 * half, rest).read(h, a_), to.columns(2 * half, rest).write(h, a_);
    }
  }

 public:
  explicit Rotation(const Arguments& call) : call_(call), work_(6, call.q.size[3]) {}

  void operator()(Index task) {
    const Index length = call_.q.size[1], tokens = call_.q.size[0] * length;
    for (Index token = task * kTokens; token < std::min(tokens, (task + 1) * kTokens); ++token) {
      const Index n = token / length, i = token % length;
      call_.cos ? read_angles(n, i) : set_angles(call_.positions.at<Index>(n, i));
      turn(call_.q, call_.turned_q, n, i);
      if (call_.k) turn(call_.k, call_.turned_k, n, i);
    }
  }
};

void rotate(const Arguments& call) {
  const Index tokens = call.q.size[0] * call.q.size[1];
  prepare_output(call.turned_q), prepare_output(call.turned_k);
  run_tasks(ceil_div(tokens, kTokens), threads_for(2. * call.turned_q.bytes(), call.threads),
            [&] { return Rotation(call); });
}

}  // namespace

FT_KERNEL(rotate)
