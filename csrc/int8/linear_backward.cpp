// The gradient of an int8 product's input. Its sums run over the outputs, along which nothing is
// mixed, so each group of them has its own scale. The weights are turned a panel at a time.
#include <optional>

#include "core/runtime.h"
#include "dense/scratch.h"
#include "int8/products.h"

namespace {

struct Arguments {
  FT_FIELDS(
  Tensor y_gradient;  // (rows, outputs)
  Tensor weight;  // Packed.
  Tensor x_gradient;  // (rows, inputs), contiguous.
  Dots dots;
  Index fewest_steps, threads;
  )
};

constexpr Index kGroup = 256;  // GRADIENT_GROUP in backends/int8.py.
constexpr Index kTurnedBlock = kGroup / 4 * kBlockLine;

// From four outputs with four inputs each, to four inputs with four outputs each.
FT_INLINE void turn_square(char* target, const char* source) {
  typedef uint8_t Square __attribute__((vector_size(16)));
  const Square x = load<Square>(source);
#if defined(__clang__)
  store(target,
        __builtin_shufflevector(x, x, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
#else
  store(target, __builtin_shuffle(x, Square{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}));
#endif
}

class Worker {
  const Arguments& call_;
  const Index task_rows_;
  const Packed weight_{call_.weight};
  const Index depth_ = weight_.depth();
  Scratch scratch_;
  Factors gradient_{scratch_, task_rows_, kGroup, call_.dots, call_.fewest_steps};
  char* const turned_ = reinterpret_cast<char*>(scratch_.take(kPanel * kGroup / 4));
  float* const row_ = scratch_.take(std::max(depth_, kGroup));
  // For each panel, task_rows_ rows of sums: a tile then adds to memory that lies together.
  float* const sums_ = scratch_.take(task_rows_ * depth_);
  float along_centre_[kTaskRows];
  std::optional<MatrixUnit> unit_;

  // Returns how many entries each row has: the outputs, and zeros up to a multiple of 64.
  Index round_group(Index row, Index rows, Index first, Index outputs) {
    const Index padded = ceil_div(outputs, 64) * 64;
    alignas(64) float scales[kGroup] = {}, shares[kGroup] = {}, scaled[kGroup];
    for (Index o = 0; o < outputs; o += kBlockOutputs) {
      std::memcpy(scales + o, weight_.scales(first + o), kBlockLine);
      std::memcpy(shares + o, weight_.shares(first + o), kBlockLine);
    }
    const Rows source = Rows::of_table(call_.y_gradient).columns(first, outputs);
    gradient_.count = rows;
    for (Index i = 0; i < rows; ++i) {
      const float* given = padded_row(source, row + i, padded, row_);
      along_centre_[i] += ordered_dot(given, shares, padded);
      for (Index o = 0; o < padded; o += kLanes) {
        store(scaled + o, load(given + o) * load(scales + o));
      }
      gradient_.round(i, Factors::scale_for(scaled, padded), scaled, padded);
    }
    return padded;
  }

  // Lines beyond the outputs keep what they held, and meet zeros.
  void turn(Index first, Index outputs, Index input) {
    for (Index o = 0; o < outputs; o += kBlockOutputs) {
      const char* source = weight_.line(first + o, input / 4);
      for (Index i = 0; i < kPanel / 4; ++i, source += kBlockLine) {
        char* target = turned_ + i / 4 * kTurnedBlock + o / 4 * kBlockLine + i % 4 * 16;
        prefetch(uintptr_t(source) + kPanel / 4 * kBlockLine);
        FT_UNROLL for (int q = 0; q < 4; ++q) turn_square(target + q * kBlockLine, source + 16 * q);
      }
    }
  }

  void write_row(Index i, Index row) {
    spread(row_, depth_,
           [first = sums_ + i * kPanel, apart = task_rows_](Index start, int v) FT_INLINE_LAMBDA {
             const Index e = v * kLanes;
             return load(first + (start + e / kPanel * kPanel) * apart + e % kPanel);
           });
    weight_.unmix(row_, 1, along_centre_[i]);
    Rows::of_table(call_.x_gradient).write(row, row_);
  }

 public:
  Worker(const Arguments& call, Index task_rows) : call_(call), task_rows_(task_rows) {
    if (call.dots == Dots::kUnit) unit_.emplace();
  }

  void operator()(Index task) {
    const Index row = task * task_rows_,
                rows = std::min(task_rows_, call_.y_gradient.size[0] - row);
    std::fill_n(along_centre_, rows, 0.f);
    std::fill_n(sums_, task_rows_ * depth_, 0.f);
    for (Index first = 0; first < call_.y_gradient.size[1]; first += kGroup) {
      const Index outputs = std::min(kGroup, call_.y_gradient.size[1] - first);
      const Panel panel{turned_, kTurnedBlock, round_group(row, rows, first, outputs) / 4, kPanel,
                        0};
      for (Index input = 0; input < depth_; input += kPanel) {
        turn(first, outputs, input);
        multiply_bytes(call_.dots, gradient_, panel,
                       [sums = sums_ + input * task_rows_, owners = gradient_.owners](
                           Index i, Index j, Vec products) FT_INLINE_LAMBDA {
                         add_to(sums + owners[i] * kPanel + j, unfused(products));
                       });
      }
    }
    for (Index i = 0; i < rows; ++i) write_row(i, row + i);
  }
};

void int8_linear_backward(const Arguments& call) {
  if (!call.x_gradient.data) return;
  prepare_table(call.x_gradient);
  const Index rows = call.y_gradient.size[0];
  const Index threads = threads_for(double(rows + 8) * call.weight.bytes() / 4, call.threads);
  const Index tasks = ceil_div(rows, kTaskRows * threads) * threads;
  const Index task_rows = ceil_div(rows, tasks * 12) * 12;
  run_tasks(ceil_div(rows, task_rows), threads, [&] { return Worker(call, task_rows); });
}

}  // namespace

FT_KERNEL(int8_linear_backward)
