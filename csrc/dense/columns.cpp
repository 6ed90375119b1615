// A product with few rows, and a W whose columns are contiguous: they are read once, in order, and
// added up with the entries of x as factors.
#include "core/runtime.h"
#include "dense/linear.h"
#include "dense/scratch.h"

namespace {

constexpr int kGroup = 8;          // Columns of W that go through the registers together.
constexpr Index kMostSums = 6144;  // In a task, so that they stay in the nearest cache.

template <int Count>
FT_INLINE void add_columns(Matrix sums, Matrix x, Index rows, Matrix columns, Index outputs) {
  for (Index j = 0; j < outputs; j += kLanes) {
    Vec entries[Count];
    FT_UNROLL for (int k = 0; k < Count; ++k) entries[k] = load(columns[k] + j);
    for (Index i = 0; i < rows; ++i) {
      Vec sum = load(sums[i] + j);
      FT_UNROLL for (int k = 0; k < Count; ++k) sum += x[i][k] * entries[k];
      store(sums[i] + j, sum);
    }
  }
}

class Columns {
  const LinearCall& call_;
  const Index share_, rows_ = call_.rows(), depth_ = call_.depth();
  Scratch scratch_;
  const Matrix x_ = Rows::of_table(call_.x).view(0, rows_, scratch_.take(rows_, depth_));
  const Matrix spare_ = scratch_.take(kGroup, share_);
  const Matrix sums_[2] = {scratch_.take(rows_, share_), scratch_.take(rows_, share_)};

  void multiply(Matrix sums, Index first, Index count) {
    Rows transposed = Rows::of_table(call_.weight);
    std::swap(transposed.row_bytes, transposed.column_bytes);
    const Rows columns = transposed.columns(first, count);
    for (Index i = 0; i < rows_; ++i) std::fill_n(sums[i], whole_vectors(count), 0.f);
    Index k = 0;
    for (; k + kGroup <= depth_; k += kGroup) {
      add_columns<kGroup>(sums, x_.from(0, k), rows_, columns.view(k, kGroup, spare_), count);
    }
    for (; k < depth_; ++k) {
      add_columns<1>(sums, x_.from(0, k), rows_, columns.view(k, 1, spare_), count);
    }
  }

 public:
  Columns(const LinearCall& call, Index share) : call_(call), share_(share) {}

  void operator()(Index task) {
    const Index begin = task * share_, count = std::min(share_, call_.outputs() - begin);
    for (Index part = 0; part < call_.parts(); ++part) {
      multiply(sums_[part], part * call_.outputs() + begin, count);
    }
    for (Index j = 0; j < count; j += kWidestFinish) {
      const Matrix sums[] = {sums_[0].from(0, j), sums_[1].from(0, j)};
      finish(call_, sums, {0, rows_, begin + j, std::min(kWidestFinish, count - j)});
    }
  }
};

}  // namespace

void linear_by_columns(const LinearCall& call) {
  const Index threads = threads_for(call.work(), call.threads);
  const Index each = ceil_div(call.rows() * call.outputs(), threads * kMostSums);
  const Index share = whole_vectors(ceil_div(call.outputs(), threads * each));
  run_tasks(ceil_div(call.outputs(), share), threads, [&] { return Columns(call, share); });
}
