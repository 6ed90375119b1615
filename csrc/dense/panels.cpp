// A product with many rows. A task owns an area of left * right, and goes through the depth in
// slices. A slice of `right` is packed into panels that stay in the second-level cache. A strip of
// `left` stays in the first while it meets each panel, and their sums stay in registers.
#include "core/runtime.h"
#include "dense/linear.h"
#include "dense/scratch.h"

namespace {

constexpr int kStrip = 6, kPanelVectors = kRegisters / 8;  // The tile of sums.
constexpr Index kPanel = kPanelVectors * kLanes;
constexpr Index kSlice = 256;  // Of the depth.
constexpr Index kTaskColumns = 256, kTaskRows = 576;
constexpr Index kBlock = 48;  // Rows of `left` read together: whole strips and whole cache lines.
constexpr Index kMostPanelsInPlace = 2;                // With more, copying `left` pays.
constexpr Index kFewestTasks = 2, kPlentyOfTasks = 8;  // For each thread.
static_assert(kTaskColumns <= kWidestFinish);

// A matrix in the caller's memory, with any strides.
struct Factor {
  Rows entries;
  Index rows;

  static Factor of(const Tensor& t) { return {Rows::of_table(t), t.size[0]}; }
  Index columns() const { return entries.width; }
  bool lies_by_rows() const { return entries.column_bytes <= entries.row_bytes; }
  Factor transposed() const {
    return {{entries.data, entries.dtype, entries.column_bytes, entries.row_bytes, rows},
            columns()};
  }
  // Whichever of this and its transpose lies by rows.
  Factor as_stored() const { return lies_by_rows() ? *this : transposed(); }

  // As much of the area as exists. Its corner must.
  Factor part(Area w) const {
    Rows corner = entries.columns(w.column, std::min(w.columns, columns() - w.column));
    corner.data = corner.address(w.row);
    return {corner, std::min(w.rows, rows - w.row)};
  }

  // `target` needs room for whole vectors both ways, and `spare` for kLanes columns, as rows.
  void read(Matrix target, Matrix spare) const {
    if (lies_by_rows()) return entries.read(0, rows, target);
    for (Index j = 0; j < columns(); j += kLanes) {
      const Index count = std::min<Index>(kLanes, columns() - j);
      transpose(target.from(0, j), transposed().entries.view(j, count, spare), count, rows);
    }
  }

  void announce(Upcoming& upcoming) const {
    const Factor stored = as_stored();
    stored.entries.announce(upcoming, stored.rows, [](Index i) { return i; });
  }

  // Starts to fetch the like of this matrix that is stored below it.
  void fetch_next() const {
    const auto [stored, count] = as_stored();
    if (stored.column_bytes > 4) return;
    for (Index i = count; i < 2 * count; ++i) {
      const uintptr_t row = uintptr_t(stored.data) + i * stored.row_bytes;
      for (Index byte = 0; byte < stored.width * stored.column_bytes; byte += 64) {
        prefetch(row + byte);
      }
    }
  }
};

// target (kStrip x Vectors) = strip * panel, or that is added to it.
template <int Vectors>
__attribute__((noinline)) void tile(Matrix target, bool add, Matrix strip, const float* panel,
                                    Index depth, Upcoming& upcoming) {
  const Upcoming::Lines lines = upcoming.take(depth, depth * kStrip * Vectors);
  FT_UNROLL for (int r = 0; r < kStrip; ++r) {
    FT_UNROLL for (int j = 0; j < Vectors * kLanes; j += 16) prefetch(uintptr_t(target[r] + j));
  }
  Vec sums[kStrip][Vectors] = {};
  const auto step = [&](Index k) FT_INLINE_LAMBDA {
    Vec right[Vectors];
    FT_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(panel + k * kPanel + v * kLanes);
    FT_UNROLL for (int r = 0; r < kStrip; ++r) {
      FT_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += splat(strip[r][k]) * right[v];
    }
  };
  for (Index k = 0; k < lines.count; ++k) prefetch(lines.addresses[k]), step(k);
  _Pragma("GCC unroll 4") for (Index k = lines.count; k < depth; ++k) step(k);
  FT_UNROLL for (int r = 0; r < kStrip; ++r) {
    FT_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* place = target[r] + v * kLanes;
      store(place, add ? load(place) + sums[r][v] : sums[r][v]);
    }
  }
}

// The narrowest tile that covers so many columns, or else the widest.
template <int Vectors = kPanelVectors>
auto tile_for(Index columns) {
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * kLanes) return tile_for<Vectors - 1>(columns);
  }
  return &tile<Vectors>;
}

constexpr Index round_up(Index count, Index unit) { return ceil_div(count, unit) * unit; }

struct Plan {
  // Packing W is a large part of a product with few rows. Then W x^T is computed, which packs x.
  bool swapped;
  Index threads, rows, columns, task_rows, task_columns, slice;

  explicit Plan(const LinearCall& call)
      : swapped(call.rows() <= std::min(kTaskColumns, call.outputs()) &&
                Factor::of(call.weight).lies_by_rows()),
        threads(threads_for(call.work(), call.threads)),
        rows(swapped ? call.outputs() : call.rows()),
        columns(swapped ? call.rows() : call.outputs()),
        slice(round_up(ceil_div(call.depth(), ceil_div(call.depth(), kSlice)), 16)) {
    Index down = ceil_div(rows, kTaskRows), across = ceil_div(columns, kTaskColumns);
    while (!keeps_all_busy(down * across) &&
           std::max(rows / down, columns / across) > std::max(kBlock, kPanel)) {
      ++(rows / down >= columns / across ? down : across);
    }
    task_rows = round_up(ceil_div(rows, down), kStrip);
    task_columns = round_up(ceil_div(columns, across), kPanel);
  }

  bool keeps_all_busy(Index tasks) const {
    return threads == 1 || tasks >= kPlentyOfTasks * threads ||
           (tasks >= kFewestTasks * threads && tasks % threads == 0);
  }
  Index tasks() const { return ceil_div(rows, task_rows) * ceil_div(columns, task_columns); }
  Area area(Index task) const {
    const Index across = ceil_div(columns, task_columns);
    const Index row = task / across * task_rows, column = task % across * task_columns;
    return {row, std::min(task_rows, rows - row), column, std::min(task_columns, columns - column)};
  }
};

class Panels {
  const LinearCall& call_;
  const Plan& plan_;
  Scratch scratch_;
  const Matrix panels_, block_, spare_;  // Each row of the first is a panel: (slice, kPanel).
  Matrix sums_[2], turned_[2];           // For each part.

  void pack(Factor right) {
    // In the order in which it is stored.
    const Index step = right.lies_by_rows() ? kPanel : right.rows;
    for (Index k = 0; k < right.rows; k += step) {
      for (Index j = 0; j < right.columns(); j += kPanel) {
        const Factor piece = right.part({k, step, j, kPanel});
        piece.fetch_next();
        piece.read({panels_[j / kPanel] + k * kPanel, kPanel}, spare_);
      }
    }
  }

  // sums = block * the panels, or that is added to them.
  void multiply(Matrix sums, bool add, Factor block, Index columns, Upcoming& upcoming) {
    const bool in_place = columns <= kMostPanelsInPlace * kPanel && block.rows % kStrip == 0 &&
                          block.entries.is_whole_vectors();
    if (!in_place) block.read(block_, spare_);
    const Matrix left = in_place ? block.entries.in_place(0) : block_;
    for (Index i = 0; i < block.rows; i += kStrip) {
      for (Index j = 0; j < columns; j += kPanel) {
        tile_for(columns - j)(sums.from(i, j), add, left.from(i, 0), panels_[j / kPanel],
                              block.columns(), upcoming);
      }
    }
  }

  Area in_y(Area w) const { return plan_.swapped ? Area{w.column, w.columns, w.row, w.rows} : w; }

  // The sums from row `first` on are complete, and make this area of the product.
  void deliver(Index first, Area area) {
    Matrix sums[2];
    for (Index part = 0; part < call_.parts(); ++part) {
      sums[part] = sums_[part].from(first, 0);
      if (!plan_.swapped) continue;
      transpose(turned_[part], sums[part], area.rows, area.columns);
      sums[part] = turned_[part];
    }
    finish(call_, sums, in_y(area));
  }

  void sum_part(Index part, Area area) {
    const Index depth = call_.depth(), outputs = call_.outputs(), slice = plan_.slice;
    const Factor x = Factor::of(call_.x);
    const Factor weight = Factor::of(call_.weight).part({part * outputs, outputs, 0, depth});
    const Factor left = (plan_.swapped ? weight : x).part({area.row, area.rows, 0, depth});
    const Factor right = (plan_.swapped ? x : weight).transposed();
    for (Index k = 0; k < depth; k += slice) {
      pack(right.part({k, slice, area.column, area.columns}));
      const bool more_slices = k + slice < depth, last = !more_slices && part + 1 == call_.parts();
      for (Index i = 0; i < left.rows; i += kBlock) {
        const Factor block = left.part({i, kBlock, k, slice});
        const Area done{area.row + i, block.rows, area.column, area.columns};
        Upcoming& upcoming = Upcoming::fresh();
        if (i + kBlock < left.rows) {
          left.part({i + kBlock, kBlock, k, slice}).announce(upcoming);
        } else if (more_slices) {
          left.part({0, kBlock, k + slice, slice}).announce(upcoming);
        }
        if (last && call_.addend) Factor::of(call_.addend).part(in_y(done)).announce(upcoming);
        if (last) Factor::of(call_.y).part(in_y(done)).announce(upcoming);
        multiply(sums_[part].from(i, 0), k > 0, block, area.columns, upcoming);
        if (last) deliver(i, done);
      }
    }
  }

 public:
  Panels(const LinearCall& call, const Plan& plan)
      : call_(call),
        plan_(plan),
        panels_(scratch_.take(plan.task_columns / kPanel, plan.slice * kPanel)),
        block_(scratch_.take(kBlock, plan.slice)),
        spare_(scratch_.take(kLanes, std::max(plan.slice, kBlock))) {
    for (Index part = 0; part < call.parts(); ++part) {
      sums_[part] = scratch_.take(plan.task_rows, plan.task_columns);
      turned_[part] = scratch_.take(plan.task_columns, kBlock);
    }
  }

  void operator()(Index task) {
    for (Index part = 0; part < call_.parts(); ++part) sum_part(part, plan_.area(task));
  }
};

}  // namespace

void linear_by_panels(const LinearCall& call) {
  const Plan plan(call);
  run_tasks(plan.tasks(), plan.threads, [&] { return Panels(call, plan); });
}
