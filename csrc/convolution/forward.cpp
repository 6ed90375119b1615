// The short convolution, with its bias and SiLU, in one pass over memory.
#include "convolution/window.h"

namespace {

struct ForwardCall : ConvolutionCall {
  FT_MORE_FIELDS(ConvolutionCall,
  Tensor y;  // (N,L,C)
  Tensor final_state;  // (N,K-1,C), or absent.
  )
};

class Forward {
  const ForwardCall& call_;
  Window window_;
  Buffer row_;

 public:
  Forward(const ForwardCall& call, Index width)
      : call_(call), window_(call, width), row_(1, width) {}

  void operator()(const Piece& piece) {
    const bool has_real = window_.open(piece);
    const bool leaves_state = call_.final_state && piece.stop == call_.x.size[1];
    const Rows y = piece.of(call_.y);
    clear_padding(window_, piece, y, row_);
    // Or every piece of a long padding would search all of it for the tokens before.
    if (!has_real && !leaves_state) return;
    const auto admit = [&](Index position) { window_.push(position); };
    window_.slide(0, admit, [&](Index t) { y.write(t, output()); });
    if (!leaves_state) return;
    for (Index j = 1; j < window_.size(); ++j) {
      piece.of(call_.final_state).write(j - 1, window_.input(j));
    }
  }

 private:
  const float* output() {
    float* row = row_[0];
    window_.convolve([row, activation = window_.activation()](Index column, Vec sum)
                         FT_INLINE_LAMBDA { store(row + column, activated(activation, sum)); });
    return row;
  }
};

void convolution(const ForwardCall& call) {
  const Pieces pieces(call);
  prepare_sequence(call.y);
  pieces.run([&] { return Forward(call, pieces.widest()); });
}

}  // namespace

FT_KERNEL(convolution)
