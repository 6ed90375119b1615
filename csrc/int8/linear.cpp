// A product with int8 weights. A task rounds a block of rows, and takes it through some panels of
// outputs.
#include "dense/linear.h"

#include <optional>

#include "core/runtime.h"
#include "dense/rowwise.h"
#include "int8/products.h"

namespace {

struct Arguments : LinearCall {  // `weight` is Packed. With two parts, each is whole blocks.
  FT_MORE_FIELDS(LinearCall,
  Dots dots;
  )
};

struct Plan {
  Index threads, task_rows, task_columns, across;

  explicit Plan(const Arguments& call)
      : threads(threads_for(double(call.rows() + 8) * call.weight.bytes() / 4, call.threads)) {
    // Each task across rounds the same rows again, and each one down reads all the weights again.
    // Rounded rows must stay in the second-level cache, beside two panels.
    const Index tallest = Packed{call.weight}.depth() > 1024 ? kTaskRows / 2 : kTaskRows;
    const Index down =
        call.rows() < 48 * threads ? 1 : ceil_div(call.rows(), tallest * threads) * threads;
    task_rows = std::min(ceil_div(call.rows(), down * 12) * 12, kTaskRows);
    const Index shares = call.rows() < 48 * threads ? threads : 1;
    const Index widest = call.rows() < 12 || down >= 4 * threads ? 64 * kPanel : 16 * kPanel;
    task_columns = ceil_div(call.outputs(),
                            ceil_div(call.outputs(), widest * shares) * shares * kBlockOutputs) *
                   kBlockOutputs;
    across = ceil_div(call.outputs(), task_columns);
  }
};

class Worker {
  const Arguments& call_;
  const Plan& plan_;
  const Packed weight_{call_.weight};
  const Index depth_ = weight_.depth();
  Scratch scratch_;
  float* const row_ = scratch_.take(depth_);
  Factors x_{scratch_, plan_.task_rows, depth_, call_.dots, weight_.fewest_steps()};
  const Matrix sums_[2] = {scratch_.take(2 * plan_.task_rows, kPanel),
                           scratch_.take(2 * plan_.task_rows, kPanel)};
  float along_centre_[2 * kTaskRows];
  Index first_rounded_ = -1;
  std::optional<MatrixUnit> unit_;

  uintptr_t panel_at(Index output) const { return uintptr_t(weight_.line(output, 0)); }

  // Meanwhile it fetches the rows that follow, and the first panel as far as there is time.
  void round_rows(Index first, Index count, uintptr_t panel) {
    const Rows x = Rows::of_table(call_.x);
    x_.count = count;
    for (Index i = 0; i < count; ++i) {
      const float* source = padded_row(x, first + i, depth_, row_);
      along_centre_[i] = ordered_dot(source, weight_.centre(), depth_);
      const uintptr_t later = uintptr_t(x.address(first + std::min(i + 2, count - 1)));
      const uintptr_t lines = panel + i % (kPanel / 4) * 4 * depth_;
      spread(row_, depth_, [=, factors = weight_.factors()](Index e) FT_INLINE_LAMBDA {
        if (e % 16 == 0) prefetch(later + e * x.column_bytes), prefetch(lines + 4 * e);
        return unfused(load(source + e) * load(factors + 4 * e));
      });
      x_.round(i, row_, depth_);
    }
    std::fill(along_centre_ + count, along_centre_ + x_.count, 0.f);
  }

  // Meanwhile it fetches the `next` panel, and the area of y that `finish` will write.
  void multiply(Index part, Area area, uintptr_t next) const {
    const Matrix sums = sums_[part];
    const Index rows = area.rows, columns = area.columns;
    const Panel panel{weight_.line(part * call_.outputs() + area.column, 0), weight_.block_bytes(),
                      depth_ / 4, columns, next};
    for (Index j = 0; j < columns; j += kBlockOutputs) {
      const uintptr_t scales = uintptr_t(panel.column(j)) + panel.lines * kBlockLine;
      prefetch(scales), prefetch(scales + kBlockLine);
    }
    const Rows y = Rows::of_table(call_.y).columns(area.column, columns);
    multiply_bytes(call_.dots, x_, panel,
                   [=, corner = uintptr_t(y.address(area.row)), along = along_centre_](
                       Index i, Index j, Vec products) FT_INLINE_LAMBDA {
                     prefetch(corner + i * y.row_bytes + j * y.column_bytes);
                     const char* scales = panel.column(j) + panel.lines * kBlockLine;
                     store(sums[i] + j, unfused(products * load(scales)) +
                                            unfused(along[i] * load(scales + kBlockLine)));
                   });
    for (Index i = rows; i < x_.count; ++i) add_row(sums[x_.owners[i]], sums[i], columns);
  }

 public:
  Worker(const Arguments& call, const Plan& plan) : call_(call), plan_(plan) {
    if (call.dots == Dots::kUnit) unit_.emplace();
  }

  void operator()(Index task) {
    const Index row = task / plan_.across * plan_.task_rows,
                first = task % plan_.across * plan_.task_columns;
    const Index rows = std::min(plan_.task_rows, call_.rows() - row);
    const Index end = std::min(first + plan_.task_columns, call_.outputs());
    if (std::exchange(first_rounded_, row) != row) round_rows(row, rows, panel_at(first));
    for (Index column = first; column < end; column += kPanel) {
      const Area area{row, rows, column, std::min(kPanel, end - column)};
      const Index next = column + kPanel;
      for (Index part = 0; part < call_.parts(); ++part) {
        multiply(part, area, next < end ? panel_at(part * call_.outputs() + next) : 0);
      }
      finish(call_, sums_, area);
    }
  }
};

void int8_linear(const Arguments& call) {
  if (!call.y.data) return;
  prepare_table(call.y);
  const Plan plan(call);
  run_tasks(ceil_div(call.rows(), plan.task_rows) * plan.across, plan.threads,
            [&] { return Worker(call, plan); });
}

}  // namespace

FT_KERNEL(int8_linear)
