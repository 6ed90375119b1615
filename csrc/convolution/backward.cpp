// The short convolution's gradients, in one pass that goes forward. Each input gathers its own
// while it is in the window, and is written as it leaves.
#include "convolution/window.h"

namespace {

struct BackwardCall : ConvolutionCall {
  FT_MORE_FIELDS(ConvolutionCall,
  Tensor d_y, d_final_state;  // The latter may be absent.
  Tensor d_x, d_state;  // The latter is given if the state is.
  Tensor d_weight, d_bias;  // Float32.
  )
};

class Backward {
  const BackwardCall& call_;
  const Matrix all_sums_;  // For each span, K rows for the weight and one for the bias.
  Window window_;
  const Index taps_ = window_.size();
  Buffer row_, sums_, d_ring_;
  std::vector<Index> positions_;  // Of the ring's inputs.
  Piece piece_{};

 public:
  Backward(const BackwardCall& call, Index width, Matrix all_sums)
      : call_(call),
        all_sums_(all_sums),
        window_(call, width),
        row_(1, width),
        sums_(taps_ + 1, width),
        d_ring_(taps_, width),
        positions_(taps_, Window::kZeros) {}

  void operator()(const Piece& piece) {
    piece_ = piece;
    sums_.clear();
    const bool has_real = window_.open(piece);
    clear_padding(window_, piece, piece.of(call_.d_x), row_);
    if (has_real || piece.start == 0) {
      const bool at_end = window_.slide(
          taps_ - 1, [&](Index position) { admit(position); }, [&](Index t) { pull_back(t); });
      if (at_end && call_.d_final_state) add_final_state();
      for (Index j = 0; j < taps_; ++j) admit(Window::kZeros);
    }
    fill(all_sums_.from(piece.span * (taps_ + 1), piece.first_channel), taps_ + 1, piece.channels,
         [&](Index j, Index column) { return load(sums_[j] + column); });
  }

 private:
  void admit(Index position) {
    const Index slot = window_.slot(0), leaving = std::exchange(positions_[slot], position);
    if (leaving >= piece_.start && leaving < piece_.stop) {
      piece_.of(call_.d_x).write(leaving, d_ring_[slot]);
    } else if (leaving < 0 && leaving != Window::kZeros && piece_.start == 0) {
      piece_.of(call_.d_state).write(taps_ - 1 + leaving, d_ring_[slot]);
    }
    std::fill_n(d_ring_[slot], whole_vectors(piece_.channels), 0.f);
    window_.push(position);
  }

  void pull_back(Index t) {
    float* gradient = row_[0];
    piece_.of(call_.d_y).read(t, gradient);
    if (call_.silu) {
      window_.convolve([gradient](Index column, Vec sum) FT_INLINE_LAMBDA {
        store(gradient + column, pulled_back(Activation::kSilu, sum, load(gradient + column)));
      });
    }
    for (Index j = 0; j < taps_; ++j) add_products(d_ring_[window_.slot(j)], window_.tap(j));
    if (t >= piece_.stop) return;  // The next piece counts it.
    for (Index j = 0; j < taps_; ++j) add_products(sums_[j], window_.input(j));
    add_row_to(sums_[taps_]);
  }

  void add_final_state() {
    for (Index j = 1; j < taps_; ++j) {
      piece_.of(call_.d_final_state).read(j - 1, row_[0]);
      add_row_to(d_ring_[window_.slot(j)]);
    }
  }

  void add_products(float* target, const float* factors) const {
    const float* row = row_[0];
    for (Index i = 0, end = piece_.channels; i < end; i += kLanes) {
      add_to(target + i, load(row + i) * load(factors + i));
    }
  }

  void add_row_to(float* target) const {
    const float* row = row_[0];
    for (Index i = 0, end = piece_.channels; i < end; i += kLanes)
      add_to(target + i, load(row + i));
  }
};

void convolution_backward(const BackwardCall& call) {
  const Pieces pieces(call);
  const Index channels = call.x.size[2], taps = call.weight.size[1], rows = taps + 1;
  if (!channels) return;
  // The last span's worth of rows takes the totals.
  const Buffer sums((pieces.spans() + 1) * rows, channels);
  prepare_sequence(call.d_x);
  pieces.run([&] { return Backward(call, pieces.widest(), sums); });
  const Matrix totals = sums.from(pieces.spans() * rows, 0);
  fill(totals, rows, channels, [](Index, Index) { return Vec{}; });
  for (Index span = 0; span < pieces.spans(); ++span) {
    fill(totals, rows, channels,
         [&](Index j, Index c) { return load(totals[j] + c) + load(sums[span * rows + j] + c); });
  }
  for (Index c = 0; c < channels; ++c) {
    for (Index j = 0; j < taps; ++j) call.d_weight.at<float>(c, j) = totals[j][c];
    call.d_bias.at<float>(c) = totals[taps][c];
  }
}

}  // namespace

FT_KERNEL(convolution_backward)
