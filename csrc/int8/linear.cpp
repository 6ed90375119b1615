// A product with int8 weights. A task rounds a block of rows, and takes it through some panels of
// outputs. The sums over the whole depth stay in registers, as exact integers.
#include "dense/linear.h"

#include <optional>

#include "core/byte_dots.h"
#include "core/matrix_unit.h"
#include "core/runtime.h"
#include "dense/scratch.h"
#include "int8/rows.h"

namespace {

enum class Dots : uint64_t { kPlain = word("plain"), kFused = word("fused"), kUnit = word("unit") };

struct Arguments : LinearCall {  // `weight` is Packed. With two parts, each is whole blocks.
  FT_MORE_FIELDS(LinearCall,
  Dots dots;
  )
};

constexpr Index kTaskRows = 192, kSquare = 32;  // The first is whole tiles of any kind.
constexpr Index kPanel = 64;
constexpr int kWidest = kRegisters / 8;  // Vectors in a tile of several rows.

// Some rounded rows.
struct Factors {
  const int8_t* bytes;
  Index stride;
  const Rounded* rounded;

  Factors from(Index row) const { return {bytes + row * stride, stride, rounded + row}; }
};

template <bool KeepsOffset>
FT_INLINE Vec scaled(Bits sums, Rounded row, const char* scales) {
  if constexpr (KeepsOffset) sums -= uint32_t(row.sum) * kWeightOffset;
  return __builtin_convertvector((Ints)sums, Vec) * row.scale * load(scales);
}

template <class Way, int Tall, int Wide, bool Fetches = false>
__attribute__((noinline)) void tile(Matrix target, Factors x, Packed weight, Index output) {
  const uintptr_t ahead = kPanel / kBlockOutputs * weight.block_bytes();
  const char* columns[Wide];
  FT_UNROLL for (int v = 0; v < Wide; ++v) columns[v] = weight.line(output + v * kLanes, 0);
  const Index lines = weight.depth() / 4;
  Bits sums[Tall][Wide] = {};
  for (Index line = 0; line < lines; line += Way::kLines) {
    Bits stored[Wide][Way::kLines];
    FT_UNROLL for (int v = 0; v < Wide; ++v) {
      FT_UNROLL for (int i = 0; i < Way::kLines; ++i) {
        const char* place = columns[v] + (line + i) * kBlockLine;
        stored[v][i] = load<Bits>(place);
        if (Fetches && v * kLanes % kBlockOutputs == 0) prefetch(uintptr_t(place) + ahead);
      }
    }
    FT_UNROLL for (int r = 0; r < Tall; ++r) {
      FT_UNROLL for (int v = 0; v < Wide; ++v) {
        sums[r][v] = Way::add(sums[r][v], stored[v], x.from(r).bytes + 4 * line, 4 * lines);
      }
    }
  }
  FT_UNROLL for (int r = 0; r < Tall; ++r) {
    FT_UNROLL for (int v = 0; v < Wide; ++v) {
      store(target[r] + v * kLanes,
            scaled<Way::kKeepsOffset>(sums[r][v], x.rounded[r], columns[v] + lines * kBlockLine));
    }
  }
}

// Covers an area with the largest tiles that fit. The first row of them fetches the next panel.
template <class Way, int Tall = Way::kRows>
void cover(Matrix target, Factors x, Packed weight, Area area) {
  constexpr int kWide = Tall == 1 ? 4 : kWidest;
  for (; area.rows >= Tall; area.row += Tall, area.rows -= Tall) {
    const auto wide = area.row ? tile<Way, Tall, kWide> : tile<Way, Tall, kWide, true>;
    Index j = 0;
    for (; j + kWide * kLanes <= area.columns; j += kWide * kLanes) {
      wide(target.from(area.row, j), x.from(area.row), weight, area.column + j);
    }
    for (; j < area.columns; j += kLanes) {
      tile<Way, Tall, 1>(target.from(area.row, j), x.from(area.row), weight, area.column + j);
    }
  }
  if constexpr (Tall > 1) cover<Way, Tall / 2>(target, x, weight, area);
}

void cover_on_unit(Matrix target, Factors x, Packed weight, Area area) {
  for (Index i = 0; i < area.rows; i += kSquare) {
    for (Index j = 0; j < area.columns; j += kSquare) {
      const Index second = area.columns - j > kBlockOutputs ? weight.block_bytes() : 0;
      const char* block = weight.line(area.column + j, 0);
      MatrixUnit::multiply_bytes(target.from(i, j), x.from(i).bytes, x.stride, block,
                                 block + second, weight.depth());
    }
  }
  fill(target, area.rows, area.columns, [&](Index i, Index j) {
    return scaled<true>(load<Bits>(target[i] + j), x.rounded[i], weight.scales(area.column + j));
  });
}

struct Plan {
  Index threads, task_rows, task_columns, across;

  explicit Plan(const Arguments& call)
      : threads(threads_for(double(call.rows() + 8) * call.weight.bytes() / 4, call.threads)) {
    // Each task across rounds the same rows again, and each one down reads all the weights again.
    const Index down =
        call.rows() < 48 * threads ? 1 : ceil_div(call.rows(), kTaskRows * threads) * threads;
    task_rows = std::min(ceil_div(call.rows(), down * 12) * 12, kTaskRows);
    const Index shares = call.rows() < 48 * threads ? threads : 1;
    const Index widest = call.rows() < 12 ? 64 * kPanel : 16 * kPanel;
    task_columns = ceil_div(call.outputs(),
                            ceil_div(call.outputs(), widest * shares) * shares * kBlockOutputs) *
                   kBlockOutputs;
    across = ceil_div(call.outputs(), task_columns);
  }
};

class Worker {
  const Arguments& call_;
  const Plan& plan_;
  const Packed weight_;
  Scratch scratch_;
  float* const row_;
  const Matrix bytes_, sums_[2];
  Rounded rounded_[kTaskRows];
  Index first_rounded_ = -1;
  std::optional<MatrixUnit> unit_;

  void round_rows(Index first, Index count) {
    const Rows x = Rows::of_table(call_.x);
    const Index depth = weight_.depth();
    const float share = 1.f / mixed_together(depth);
    for (Index i = 0; i < count; ++i) {
      const float* source = row_;
      if (x.width == depth) {
        source = x.view(first + i, 1, {row_, 0}).data;
      } else {
        std::fill(row_ + x.width, row_ + depth, 0.f);
        x.read(first + i, row_);
      }
      const float* sign = signs(0);
      spread(row_, depth, [=](Index e) FT_INLINE_LAMBDA {
        return load(source + e) * (load(sign + e % 256) * share);
      });
      int8_t* bytes = reinterpret_cast<int8_t*>(bytes_[i]);
      rounded_[i] = round_row<true>(row_, depth, bytes);
      if (call_.dots == Dots::kPlain) PlainDots::append_excess(bytes, depth);
    }
  }

 public:
  Worker(const Arguments& call, const Plan& plan)
      : call_(call),
        plan_(plan),
        weight_{call.weight},
        row_(scratch_.take(weight_.depth())),
        bytes_(scratch_.take(plan.task_rows + kSquare,
                             weight_.depth() / (call.dots == Dots::kPlain ? 2 : 4))),
        sums_{scratch_.take(plan.task_rows + kSquare, kPanel),
              scratch_.take(plan.task_rows + kSquare, kPanel)} {
    if (call.dots == Dots::kUnit) unit_.emplace();
  }

  void operator()(Index task) {
    const Index row = task / plan_.across * plan_.task_rows,
                first = task % plan_.across * plan_.task_columns;
    const Index rows = std::min(plan_.task_rows, call_.rows() - row);
    const Index end = std::min(first + plan_.task_columns, call_.outputs());
    if (std::exchange(first_rounded_, row) != row) round_rows(row, rows);
    const Factors x{reinterpret_cast<const int8_t*>(bytes_.data), 4 * bytes_.stride, rounded_};
    const auto multiply = unit_                        ? cover_on_unit
                          : call_.dots == Dots::kFused ? cover<FusedDots>
                                                       : cover<PlainDots>;
    for (Index column = first; column < end; column += kPanel) {
      const Index columns = std::min(kPanel, end - column);
      for (Index part = 0; part < call_.parts(); ++part) {
        multiply(sums_[part], x, weight_, {0, rows, part * call_.outputs() + column, columns});
      }
      finish(call_, sums_, {row, rows, column, columns});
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
