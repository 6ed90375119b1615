// y = residual + dropout(activation(x) * value) in one pass over memory, and its gradient in
// another.
#include "dense/activation.h"
#include "dense/rowwise.h"

namespace {

struct DropoutCall {
  FT_FIELDS(
  Index seed;
  double dropout;  // Below 1.
  Index threads;
  )
};

// The bits of entry (i, j) are those that attention draws for query i and key j of its first head.
class RowDropout {
  static constexpr int kBits = 24;
  const uint32_t rows_;
  const int32_t threshold_;
  const float gain_;
  const Index width_;
  float* const columns_;  // Holds the bits of each column's seed.

 public:
  RowDropout(const DropoutCall& call, Index width, Scratch& scratch)
      : rows_(mix(uint32_t(call.seed))),
        threshold_(std::lrint(call.dropout * (1 << kBits))),
        gain_(1 / (1 - call.dropout)),
        width_(call.dropout ? width : 0),
        columns_(scratch.take(width_)) {
    const Bits first = (Bits)lane_numbers() + mix(~uint32_t(call.seed));
    for (Index j = 0; j < width_; j += kLanes) store(columns_ + j, mix(first + uint32_t(j)));
  }

  // It multiplies, as torch does, so a NaN that is dropped stays.
  void apply(Index i, float* row) const {
    const uint32_t seed = mix(rows_ + uint32_t(i));
    const Ints threshold = Ints{} + threshold_;
    const Vec gain = splat(gain_);
    const float* columns = columns_;
    for (Index j = 0, end = width_; j < end; j += kLanes) {
      const Ints bits = (Ints)(mix(load<Bits>(columns + j) ^ seed) >> (32 - kBits));
      store(row + j, load(row + j) * (bits >= threshold ? gain : Vec{}));
    }
  }
};

struct ActivateCall : DropoutCall {
  FT_MORE_FIELDS(DropoutCall,
  Tensor x;  // (rows, width), or twice as wide if its halves are joined.
  Tensor value, residual, y;  // (rows, width). The first two may be absent.
  Activation activation;
  )
};

struct ActivateBackwardCall : DropoutCall {
  FT_MORE_FIELDS(DropoutCall,
  Tensor x, value, y_gradient, x_gradient, value_gradient;
  Activation activation;
  )
};

// The first or second half of the columns if they are joined; else all, as part 0.
Rows part_of(const Tensor& table, Index part, Index width) {
  return Rows::of_table(table).columns(part * width, width);
}

// What multiplies the activation: a tensor of its own, or else the second half of the other.
Rows second_factor(const Tensor& own, const Tensor& joined, Index width) {
  return own ? Rows::of_table(own) : part_of(joined, 1, width);
}

class Activate {
  const ActivateCall& call_;
  const Index width_ = call_.y.size[1];
  Scratch scratch_;
  const RowDropout dropout_{call_, width_, scratch_};
  const Matrix spare_ = scratch_.take(2, width_);

 public:
  explicit Activate(const ActivateCall& call) : call_(call) {}

  void operator()(Index i) {
    const Activation activation = call_.activation;
    const bool gated = call_.value || joins_halves(activation);
    float* y = spare_[0];
    const float* x = row_of(part_of(call_.x, 0, width_), i, y);
    const float* value =
        gated ? row_of(second_factor(call_.value, call_.x, width_), i, spare_[1]) : nullptr;
    for (Index j = 0, end = width_; j < end; j += kLanes) {
      const Vec result = activated(activation, load(x + j));
      store(y + j, gated ? result * load(value + j) : result);
    }
    dropout_.apply(i, y);
    if (call_.residual) add_row(y, row_of(Rows::of_table(call_.residual), i, spare_[1]), width_);
    Rows::of_table(call_.y).write(i, y);
  }
};

class ActivateBackward {
  const ActivateBackwardCall& call_;
  const Index width_ = call_.y_gradient.size[1];
  Scratch scratch_;
  const RowDropout dropout_{call_, width_, scratch_};
  const Matrix spare_ = scratch_.take(3, width_);

 public:
  explicit ActivateBackward(const ActivateBackwardCall& call) : call_(call) {}

  void operator()(Index i) {
    const Activation activation = call_.activation;
    float *gradient = spare_[0], *value_gradient = spare_[1];
    Rows::of_table(call_.y_gradient).read(i, gradient);
    dropout_.apply(i, gradient);
    const bool reads_x = call_.value || activation != Activation::kNone;
    const float* x = reads_x ? row_of(part_of(call_.x, 0, width_), i, spare_[2]) : gradient;
    if (call_.value || joins_halves(activation)) {
      const float* value = row_of(second_factor(call_.value, call_.x, width_), i, value_gradient);
      for (Index j = 0, end = width_; j < end; j += kLanes) {
        const Vec gate = load(x + j), outer = load(gradient + j), inner = outer * load(value + j);
        store(value_gradient + j, outer * activated(activation, gate));
        store(gradient + j, pulled_back(activation, gate, inner));
      }
      second_factor(call_.value_gradient, call_.x_gradient, width_).write(i, value_gradient);
    } else {
      for (Index j = 0, end = width_; j < end; j += kLanes) {
        store(gradient + j, pulled_back(activation, load(x + j), load(gradient + j)));
      }
    }
    part_of(call_.x_gradient, 0, width_).write(i, gradient);
  }
};

void activate(const ActivateCall& call) {
  prepare_table(call.y);
  each_row<Activate>(call, call.y);
}

void activate_backward(const ActivateBackwardCall& call) {
  prepare_table(call.x_gradient), prepare_table(call.value_gradient);
  each_row<ActivateBackward>(call, call.x_gradient);
}

}  // namespace

FT_KERNEL(activate)
FT_KERNEL(activate_backward)
