// Mamba's scan (Gu and Dao 2023), whose decay differs for each channel and state entry:
//   h = exp(step * rates) * h + step * x * b,  y = h . c
// A vector holds channels, and the tokens go by one at a time.
#include <algorithm>

#include "core/runtime.h"
#include "core/tensor.h"

namespace {

struct SelectiveCall {
  FT_FIELDS(
  Tensor x, step;  // (N,L,C). All floats are float32, and contiguous.
  Tensor rates;    // (S,C)
  Tensor b, c;     // (N,L,S)
  Tensor state;    // (N,S,C), or absent.
  Tensor starts;   // bool (N,L), or absent: where h is taken as zero.
  Index threads;
  )
};

struct ForwardCall : SelectiveCall {
  FT_MORE_FIELDS(SelectiveCall,
  Tensor y, final_state;
  )
};

struct BackwardCall : SelectiveCall {
  FT_MORE_FIELDS(SelectiveCall,
  Tensor d_y, d_final_state;  // The second may be absent.
  Tensor d_x, d_step, d_state;
  Tensor d_rates;   // (N,S,C), for the caller to sum.
  Tensor d_b, d_c;  // (tasks across C,N,L,S), likewise.
  )
};

constexpr Index kChannels = 128;  // In a task.
constexpr Index kChunk = 16;      // Tokens between two states that the backward pass keeps.

// The channels of one task, and the tokens' inputs.
class Recurrence {
 protected:
  const SelectiveCall& call_;
  const Index length_ = call_.x.size[1], entries_ = call_.rates.size[0];
  Index n_, first_, width_;
  Buffer rates_{entries_, kChannels}, h_{entries_, kChannels}, token_{2, kChannels};

  // The task's columns of row i of a (N, rows, C) tensor.
  Rows part(const Tensor& t) const {
    return {t.address(n_, 0, first_), t.dtype, t.stride[1] * 4, 4, width_};
  }
  bool restarts(Index t) const { return call_.starts && call_.starts.at<uint8_t>(n_, t); }

  void begin(Index task) {
    const Index across = ceil_div(call_.x.size[2], kChannels);
    n_ = task / across, first_ = task % across * kChannels;
    width_ = std::min(kChannels, call_.x.size[2] - first_);
    Rows::of_table(call_.rates).columns(first_, width_).read(0, entries_, rates_);
    call_.state ? part(call_.state).read(0, entries_, h_) : h_.clear();
  }

  // Takes h through token t. `y` may be null.
  void advance(Index t, Matrix h, Matrix before, float* y) {
    part(call_.x).read(t, token_[0]), part(call_.step).read(t, token_[1]);
    const float *b = &call_.b.at<float>(n_, t), *c = &call_.c.at<float>(n_, t);
    const bool restart = restarts(t);
    for (Index j = 0; j < width_; j += kLanes) {
      const Vec step = load(token_[1] + j), pushed = step * load(token_[0] + j);
      Vec sum{};
      for (Index s = 0; s < entries_; ++s) {
        const Vec kept = restart ? Vec{} : exp(step * load(rates_[s] + j)) * load(before[s] + j);
        const Vec next = kept + pushed * b[s];
        store(h[s] + j, next);
        sum += next * c[s];
      }
      if (y) store(y + j, sum);
    }
  }

 public:
  explicit Recurrence(const SelectiveCall& call) : call_(call) {}
};

struct Forward : Recurrence {
  const ForwardCall& results;
  Buffer y{1, kChannels};

  explicit Forward(const ForwardCall& call) : Recurrence(call), results(call) {}

  void operator()(Index task) {
    begin(task);
    for (Index t = 0; t < length_; ++t) advance(t, h_, h_, y[0]), part(results.y).write(t, y[0]);
    for (Index s = 0; s < entries_; ++s) part(results.final_state).write(s, h_[s]);
  }
};

class Backward : Recurrence {
  const BackwardCall& all_;
  const Index chunks_ = ceil_div(length_, kChunk);
  Buffer kept_{chunks_ * entries_, kChannels}, states_{(kChunk + 1) * entries_, kChannels};
  Buffer d_h_{entries_, kChannels}, d_rates_{entries_, kChannels}, rows_{3, kChannels};
  Buffer sums_{2 * entries_, kLanes};

  Matrix state(const Buffer& states, Index i) const { return states.from(i * entries_, 0); }
  void copy(Matrix target, Matrix source) const {
    fill(target, entries_, width_, [=](Index s, Index j) { return load(source[s] + j); });
  }

  void retreat(Index t, Matrix h, Matrix before) {
    part(call_.x).read(t, token_[0]), part(call_.step).read(t, token_[1]);
    part(all_.d_y).read(t, rows_[0]);
    const float *b = &call_.b.at<float>(n_, t), *c = &call_.c.at<float>(n_, t);
    const bool restart = restarts(t);
    sums_.clear();
    for (Index j = 0; j < width_; j += kLanes) {
      const Vec x = load(token_[0] + j), step = load(token_[1] + j), d_y = load(rows_[0] + j);
      Vec d_pushed{}, d_step{};
      for (Index s = 0; s < entries_; ++s) {
        const Vec rate = load(rates_[s] + j), d_h = load(d_h_[s] + j) + d_y * c[s];
        const Vec d_before = restart ? Vec{} : d_h * exp(step * rate);
        const Vec d_exponent = restart ? Vec{} : d_before * load(before[s] + j);
        add_to(sums_[s], d_h * step * x), add_to(sums_[entries_ + s], d_y * load(h[s] + j));
        add_to(d_rates_[s] + j, d_exponent * step);
        store(d_h_[s] + j, d_before);
        d_pushed += d_h * b[s], d_step += d_exponent * rate;
      }
      store(rows_[1] + j, d_pushed * step), store(rows_[2] + j, d_step + d_pushed * x);
    }
    part(all_.d_x).write(t, rows_[1]), part(all_.d_step).write(t, rows_[2]);
    for (Index s = 0; s < entries_; ++s) {
      all_.d_b.at<float>(first_ / kChannels, n_, t, s) = sum(load(sums_[s]));
      all_.d_c.at<float>(first_ / kChannels, n_, t, s) = sum(load(sums_[entries_ + s]));
    }
  }

 public:
  explicit Backward(const BackwardCall& call) : Recurrence(call), all_(call) {}

  void operator()(Index task) {
    begin(task);
    for (Index t = 0; t < length_; ++t) {
      if (t % kChunk == 0) copy(state(kept_, t / kChunk), h_);
      advance(t, h_, h_, nullptr);
    }
    all_.d_final_state ? part(all_.d_final_state).read(0, entries_, d_h_) : d_h_.clear();
    d_rates_.clear();
    for (Index chunk = chunks_ - 1; chunk >= 0; --chunk) {
      const Index start = chunk * kChunk, count = std::min(kChunk, length_ - start);
      copy(state(states_, 0), state(kept_, chunk));
      for (Index i = 0; i < count; ++i) {
        advance(start + i, state(states_, i + 1), state(states_, i), nullptr);
      }
      for (Index i = count - 1; i >= 0; --i) {
        retreat(start + i, state(states_, i + 1), state(states_, i));
      }
    }
    for (Index s = 0; s < entries_; ++s) {
      part(all_.d_state).write(s, d_h_[s]), part(all_.d_rates).write(s, d_rates_[s]);
    }
  }
};

template <class Worker, class Call>
void run(const Call& call) {
  const Index* size = call.x.size;
  const double work = 16. * size[0] * size[1] * size[2] * call.rates.size[0];
  run_tasks(size[0] * ceil_div(size[2], kChannels), threads_for(work, call.threads),
            [&] { return Worker(call); });
}

void selective_scan(const ForwardCall& call) { run<Forward>(call); }
void selective_scan_backward(const BackwardCall& call) { run<Backward>(call); }

}  // namespace

FT_KERNEL(selective_scan)
FT_KERNEL(selective_scan_backward)
