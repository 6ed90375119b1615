// A product with few rows: W is read once, and in the dtype that it has. A thread reads it at
// several places at once, each in order, since memory delivers that faster than one stream.
#include "core/runtime.h"
#include "dense/linear.h"
#include "dense/scratch.h"

namespace {

constexpr int kGroup = 4;  // Rows of W that go through the registers together: one from each place.
constexpr int kTallest = (kRegisters - 1) / (kGroup + 1);  // Rows of x that do.
constexpr Index kChunk = 64;                               // Outputs that are finished together.
constexpr Index kTaskBytes = 1 << 19;  // Of W. A thread's share is cut into tasks no smaller.
constexpr Index kMostTasksPerThread = 16;
constexpr Index kAhead = 4608;  // Bytes. Short rows are fetched so far ahead, and others by one.

template <Dtype Type>
struct Entries {
  static constexpr Index kBytes = Type == Dtype::kFloat32 ? 4 : 2;

  static FT_INLINE Vec vector(const char* source) {
    if constexpr (Type == Dtype::kBfloat16) return from_bfloat16(load<Halves>(source));
    if constexpr (Type == Dtype::kFloat16) return from_float16(load<Halves>(source));
    return load(source);
  }
};

// Adds the blocks of kGroup lanes together.
template <int Span = kGroup>
FT_INLINE Vec fold_groups(Vec vector) {
  if constexpr (Span < kLanes) {
    Vec other = vector;
    Exchange<Span>::apply(vector, other);
    return fold_groups<2 * Span>(vector + other);
  }
  return vector;
}

struct Group {
  const char* rows[kGroup];
  Index whole;        // Entries of a row that make whole vectors.
  const float* ends;  // The rest of each row as one padded vector, if there is a rest.
  // Where x takes several passes, they share the fetching of the next rows, or memory would idle.
  uintptr_t ahead, pace;
};

// target[i][j * kChunk] = row i of x times row j of the group, for Tall rows of x.
template <class Weight, int Tall>
FT_INLINE void dot_tile(Matrix target, Matrix x, Group& group) {
  Vec sums[Tall][kGroup] = {};
  const auto step = [&](Index e, auto entries_of_row) FT_INLINE_LAMBDA {
    Vec left[Tall];
    FT_UNROLL for (int i = 0; i < Tall; ++i) left[i] = in_register(load(x[i] + e));
    FT_UNROLL for (int j = 0; j < kGroup; ++j) {
      const Vec right = Tall > 1 ? in_register(entries_of_row(j)) : entries_of_row(j);
      FT_UNROLL for (int i = 0; i < Tall; ++i) sums[i][j] += left[i] * right;
    }
  };
  for (Index e = 0; e < group.whole; e += kLanes) {
    if (Tall > 1 && group.ahead % 64 < group.pace) {
      FT_UNROLL for (const char* row : group.rows) prefetch(uintptr_t(row) + group.ahead);
    }
    if (Tall > 1) group.ahead += group.pace;
    step(e, [&](int j) { return Weight::vector(group.rows[j] + e * Weight::kBytes); });
  }
  if (group.ends) step(group.whole, [&](int j) { return load(group.ends + j * kLanes); });
  FT_UNROLL for (int i = 0; i < Tall; ++i) {
    Vec dots[kLanes];
    FT_UNROLL for (int j = 0; j < kGroup; ++j) dots[j] = sums[i][j];
    const Vec totals = fold_groups(sum_each<kGroup / 2>(dots));
    FT_UNROLL for (int j = 0; j < kGroup; ++j) target[i][j * kChunk] = totals[j];
  }
}

template <class Weight, int Tall = kTallest>
FT_INLINE void dot_tiles(Matrix target, Matrix x, Index rows, Group& group) {
  for (; rows >= Tall; rows -= Tall, target = target.from(Tall, 0), x = x.from(Tall, 0)) {
    dot_tile<Weight, Tall>(target, x, group);
  }
  if constexpr (Tall > 1) dot_tiles<Weight, Tall - 1>(target, x, rows, group);
}

// The products of x with `count` rows of W from each place on. The places are `apart`, and no row
// lies beyond `last`.
template <Dtype Type>
void dots(Matrix target, Matrix x, Index rows, Rows weight, Index first, Index apart, Index count,
          Index last) {
  using Weight = Entries<Type>;
  Group group;
  float ends[kGroup * kLanes];
  const Index rest = weight.width % kLanes;
  group.whole = weight.width - rest;
  group.ends = rest ? ends : nullptr;
  group.pace = ceil_div(kLanes * Weight::kBytes, ceil_div(rows - 1, kTallest) + (rows == 1));
  const Index ahead =
      std::max<Index>(kAhead / std::max<Index>(weight.row_bytes, 1), 1) * weight.row_bytes;
  for (Index j = 0; j < count; ++j) {
    FT_UNROLL for (int r = 0; r < kGroup; ++r) {
      const Index row = std::min(first + r * apart + j, last);
      group.rows[r] = weight.address(row);
      if (rest) weight.columns(group.whole, rest).read(row, ends + r * kLanes);
    }
    group.ahead = ahead;
    dot_tiles<Weight>(target.from(0, j), x, rows, group);
  }
}

class Dots {
  const LinearCall& call_;
  const Index share_;
  Scratch scratch_;
  const Matrix x_, sums_[2];

 public:
  Dots(const LinearCall& call, Index share)
      : call_(call),
        share_(share),
        x_(Rows::of_table(call.x).view(0, call.rows(), scratch_.take(call.rows(), call.depth()))),
        sums_{scratch_.take(call.rows(), kGroup * kChunk),
              scratch_.take(call.rows(), kGroup * kChunk)} {}

  void operator()(Index task) {
    const Rows weight = Rows::of_table(call_.weight);
    const auto multiply = weight.dtype == Dtype::kFloat32    ? dots<Dtype::kFloat32>
                          : weight.dtype == Dtype::kBfloat16 ? dots<Dtype::kBfloat16>
                                                             : dots<Dtype::kFloat16>;
    const Index begin = task * share_, end = std::min(call_.outputs(), begin + share_);
    const Index apart = ceil_div(end - begin, kGroup);
    for (Index j = 0; j < apart; j += kChunk) {
      const Index count = std::min(kChunk, apart - j);
      for (Index part = 0; part < call_.parts(); ++part) {
        const Index first = part * call_.outputs();
        multiply(sums_[part], x_, call_.rows(), weight, first + begin + j, apart, count,
                 first + end - 1);
      }
      for (Index r = 0, start = begin + j; r < kGroup && start < end; ++r, start += apart) {
        const Matrix sums[] = {sums_[0].from(0, r * kChunk), sums_[1].from(0, r * kChunk)};
        finish(call_, sums, {0, call_.rows(), start, std::min(count, end - start)});
      }
    }
  }
};

}  // namespace

void linear_by_dots(const LinearCall& call) {
  const Index threads = threads_for(call.work(), call.threads);
  const Index bytes = call.weight.size[0] * call.depth() * call.weight.element_size();
  const Index each = std::clamp<Index>(bytes / threads / kTaskBytes, 1, kMostTasksPerThread);
  const Index share = whole_vectors(ceil_div(call.outputs(), threads * each));
  run_tasks(ceil_div(call.outputs(), share), threads, [&] { return Dots(call, share); });
}
