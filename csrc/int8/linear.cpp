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
  bool rounds_together;  // All threads need the same rows, and those are worth a second gathering.

  explicit Plan(const Arguments& call)
      : threads(threads_for(double(call.rows() + 8) * call.weight.bytes() / 4, call.threads)) {
    // Each task across rounds the same rows again, and each one down reads all the weights again.
    // Rounded rows must stay in the second-level cache, beside two panels.
    const Index tallest = Packed{call.weight}.depth() > 1024 ? kTaskRows / 2 : kTaskRows;
    const Index down =
        call.rows() < 48 * threads ? 1 : ceil_div(call.rows(), tallest * threads) * threads;
    task_rows = std::min(ceil_div(call.rows(), down), kTaskRows);
    const Index shares = call.rows() < 48 * threads ? threads : 1;
    const Index widest = call.rows() < 48 || down >= 4 * threads ? 64 * kPanel : 16 * kPanel;
    task_columns = ceil_div(call.outputs(),
                            ceil_div(call.outputs(), widest * shares) * shares * kBlockOutputs) *
                   kBlockOutputs;
    across = ceil_div(call.outputs(), task_columns);
    rounds_together = 1 < call.rows() && call.rows() <= task_rows &&
                      threads_for(call.rows() * call.depth(), threads) > 1;
  }
};

uintptr_t panel_at(const Arguments& call, Index output) {
  return uintptr_t(Packed{call.weight}.line(output, 0));
}

// A block of the rows of x, as the weights meet them.
struct RoundedRows : Factors {
  float along_centre[2 * kTaskRows];

  RoundedRows(const Arguments& call, Index rows, Scratch& scratch)
      : Factors(scratch, rows, Packed{call.weight}.depth(), call.dots,
                Packed{call.weight}.fewest_steps()) {}

  void start(Index rows) {
    count = rows;
    std::fill_n(along_centre + rows, rows, 0.f);  // For the remainders.
  }

  // Rows `begin` to `end` of the block that starts at row `first`. Meanwhile it fetches those that
  // follow, and a panel as far as there is time. `spare` has two rows: one is spread while the
  // other waits for its scale.
  void fill(const Arguments& call, Index first, Index begin, Index end, uintptr_t panel,
            Matrix spare) {
    const Packed weight{call.weight};
    const Rows x = Rows::of_table(call.x);
    const Index depth = weight.depth();
    float scale = 0;
    for (Index i = begin; i < end; ++i) {
      float* const row = spare[i % 2];
      const float* source = padded_row(x, first + i, depth, row);
      const uintptr_t later = uintptr_t(x.address(first + std::min(i + 1, end - 1)));
      // Once the panel is asked for, `row` stands in for it, which is at hand.
      const uintptr_t lines =
          i - begin < kPanel / 4 ? panel + (i - begin) * 4 * depth : uintptr_t(row);
      OrderedSum dot;
      spread(row, depth,
             [=, &dot, factors = weight.factors(), centre = weight.centre()](Index start, int v)
                 FT_INLINE_LAMBDA {
                   const Index e = start + v * kLanes;
                   if (v * kLanes % 16 == 0) prefetch_near(later + 4 * e), prefetch(lines + 4 * e);
                   const Vec entries = load(source + e);
                   dot.add(v, entries * load(centre + 4 * e));
                   return unfused(entries * load(factors + 4 * e));
                 });
      along_centre[i] = dot.total();
      const float earlier = std::exchange(scale, scale_for(row, depth));
      if (i > begin) round(i - 1, earlier, spare[(i - 1) % 2], depth);
    }
    round(end - 1, scale, spare[(end - 1) % 2], depth);
  }
};

class Worker {
  const Arguments& call_;
  const Plan& plan_;
  const Packed weight_{call_.weight};
  const Index depth_ = weight_.depth();
  Scratch scratch_;
  const Matrix spare_ = scratch_.take(2, depth_);
  RoundedRows own_{call_, plan_.task_rows, scratch_};
  const RoundedRows& x_;
  const Matrix sums_[2] = {scratch_.take(2 * plan_.task_rows, kPanel),
                           scratch_.take(2 * plan_.task_rows, kPanel)};
  Index first_rounded_ = -1;
  std::optional<MatrixUnit> unit_;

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
                   [=, corner = uintptr_t(y.address(area.row)), along = x_.along_centre](
                       Index i, Index j, Vec products) FT_INLINE_LAMBDA {
                     prefetch_to_write(corner + i * y.row_bytes + j * y.column_bytes);
                     const char* scales = panel.column(j) + panel.lines * kBlockLine;
                     store(sums[i] + j, unfused(products * load(scales)) +
                                            unfused(along[i] * load(scales + kBlockLine)));
                   });
    for (Index i = rows; i < x_.count; ++i) add_row(sums[x_.owners[i]], sums[i], columns);
  }

 public:
  Worker(const Arguments& call, const Plan& plan, const RoundedRows* shared)
      : call_(call), plan_(plan), x_(shared ? *shared : own_) {
    if (call.dots == Dots::kUnit) unit_.emplace();
    // Other cores rounded most of them, and the first tile would wait for one line after another.
    for (Index i = 0; shared && i < call.rows(); ++i) {
      for (Index e = 0; e < depth_; e += kBlockLine) prefetch(uintptr_t(x_[i] + e));
    }
  }

  void operator()(Index task) {
    const Index row = task / plan_.across * plan_.task_rows,
                first = task % plan_.across * plan_.task_columns;
    const Index rows = std::min(plan_.task_rows, call_.rows() - row);
    const Index end = std::min(first + plan_.task_columns, call_.outputs());
    if (&x_ == &own_ && std::exchange(first_rounded_, row) != row) {
      own_.start(rows);
      own_.fill(call_, row, 0, rows, panel_at(call_, first), spare_);
    }
    for (Index column = first; column < end; column += kPanel) {
      const Area area{row, rows, column, std::min(kPanel, end - column)};
      const Index next = column + kPanel;
      for (Index part = 0; part < call_.parts(); ++part) {
        multiply(part, area, next < end ? panel_at(call_, part * call_.outputs() + next) : 0);
      }
      finish(call_, sums_, area);
    }
  }
};

// Each thread takes some rows, and fetches the panel on which it is likely to start.
void round_together(const Arguments& call, const Plan& plan, RoundedRows& x) {
  const Index rows = call.rows(), tasks = std::min(plan.threads, rows);
  x.start(rows);
  run_tasks(tasks, plan.threads, [&] {
    return [&, scratch = Scratch()](Index task) mutable {
      x.fill(call, 0, rows * task / tasks, rows * (task + 1) / tasks,
             panel_at(call, task % plan.across * plan.task_columns),
             scratch.take(2, Packed{call.weight}.depth()));
    };
  });
}

void int8_linear(const Arguments& call) {
  if (!call.y.data) return;
  prepare_table(call.y);
  const Plan plan(call);
  Scratch apart = Scratch::on_heap();
  std::optional<RoundedRows> shared;
  if (plan.rounds_together) round_together(call, plan, shared.emplace(call, call.rows(), apart));
  run_tasks(ceil_div(call.rows(), plan.task_rows) * plan.across, plan.threads,
            [&] { return Worker(call, plan, shared ? &*shared : nullptr); });
}

}  // namespace

FT_KERNEL(int8_linear)
