#include "softmax/row_products.h"

namespace {

constexpr int kSums = std::max(kLanes, 8);  // Enough to keep the multipliers busy.
constexpr Index kLine = 64;
// Adjacent rows that are shorter than this are read almost in order, which the processor foresees.
constexpr Index kShortestPrefetchedRow = 256;
// Values are read in strips of columns. This many rows stay in the cache from strip to strip.
constexpr Index kValuesAtOnce = 16;

// A format reads vector number `part` from a place in a row that is a multiple of kStep vectors.
struct Float32 {
  static constexpr int kStep = 1, kBytes = 4;
  static FT_INLINE Vec read(const char* at, int part) { return load(at + part * sizeof(Vec)); }
};

struct Float16 {
  static constexpr int kStep = 1, kBytes = 2;
  static FT_INLINE Vec read(const char* at, int part) {
    return from_float16(load<Halves>(at + part * sizeof(Halves)));
  }
};

struct SplitBfloat16 {
  static constexpr int kStep = 2, kBytes = 2;
  static FT_INLINE Vec read(const char* at, int part) {
    const Bits pairs = (Bits)in_register(load(at + part / 2 * sizeof(Vec)));
    return (Vec)(part % 2 ? pairs & 0xffff0000 : pairs << 16);
  }
};

struct Int8 {
  static constexpr int kStep = 1, kBytes = 1;
  static FT_INLINE Vec read(const char* at, int part) {
    return from_int8(load<Bytes>(at + part * kLanes));
  }
};

struct Int16 {
  static constexpr int kStep = 1, kBytes = 2;
  static FT_INLINE Vec read(const char* at, int part) {
    return from_int16(load<Halves>(at + part * sizeof(Halves)));
  }
};

// sum(i, j) += left(i) * right(j). Each factor is loaded once: the shorter side waits in registers.
template <int Lefts, int Rights, class Left, class Right, class Sum>
FT_INLINE void add_products(Left left, Right right, Sum sum) {
  if constexpr (Lefts < Rights) {
    add_products<Rights, Lefts>(right, left, [&](int j, int i) -> Vec& { return sum(i, j); });
  } else {
    Vec held[Rights];
    FT_UNROLL for (int j = 0; j < Rights; ++j) held[j] = in_register(right(j));
    FT_UNROLL for (int i = 0; i < Lefts; ++i) {
      const Vec passing = Rights > 1 ? in_register(left(i)) : left(i);
      FT_UNROLL for (int j = 0; j < Rights; ++j) sum(i, j) += passing * held[j];
    }
  }
}

template <int Parity>
struct EveryOther {
  static constexpr int of(int lane) { return 2 * lane + Parity; }
};

template <int Half>
struct Interleaved {
  static constexpr int of(int lane) { return (Half * kLanes + lane) / 2 + lane % 2 * kLanes; }
};

template <template <int> class Order>
void reorder(float* row, Index width) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  for (float* at = row; at < row + width; at += 2 * kLanes) {
    const Vec a = load(at), b = load(at + kLanes);
    store(at, shuffle<Order<0>>(a, b, lanes));
    store(at + kLanes, shuffle<Order<1>>(a, b, lanes));
  }
}

bool is_readable_in_place(const Tensor& t) {
  const Index step = t.dtype == Dtype::kBfloat16 ? SplitBfloat16::kStep * kLanes : kLanes;
  return t.stride[3] == 1 && t.channels() % step == 0;
}

TileRows::Format format_for(const Tensor& t) {
  if (t.dtype == Dtype::kFloat32 || !is_readable_in_place(t)) return TileRows::kFloat32;
  if (t.dtype == Dtype::kInt8) return TileRows::kInt8;
  if (t.dtype == Dtype::kInt16) return TileRows::kInt16;
  return t.dtype == Dtype::kFloat16 ? TileRows::kFloat16 : TileRows::kSplitBfloat16;
}

// Asks for the next rows at the pace at which the present ones are used up, so that memory stays
// busy all through the arithmetic.
class Lookahead {
  static constexpr Index kStreams = 4;  // Memory delivers several faster than one.
  const char* const* rows_;
  Index row_ = 0, apart_, last_, bytes_, price_, credit_ = 0;
  uintptr_t run_, run_end_;

 public:
  // One row for each `price` units of work.
  Lookahead(const TileRows& next, Index price)
      : rows_(next.rows),
        apart_(next.bytes_to_prefetch() && !next.run_bytes ? ceil_div(next.count, kStreams) : 0),
        last_(next.count - 1),
        bytes_(next.bytes_to_prefetch()),
        price_(price),
        run_(next.run_bytes ? reinterpret_cast<uintptr_t>(next.rows[0]) : 0),
        run_end_(run_ + next.run_bytes) {}

  // Rows that lie end to end are asked for in order, as many bytes as have just been read.
  template <int Bytes>
  FT_INLINE void follow() {
    if (run_ >= run_end_) return;
    FT_UNROLL for (int i = 0; i < Bytes; i += kLine) prefetch_near(run_ + i);
    run_ += Bytes;
  }

  // Any others, a row at a time.
  FT_INLINE void advance(Index work) {
    for (credit_ += work; row_ < kStreams * apart_ && credit_ >= price_;
         credit_ -= price_, ++row_) {
      const Index row = std::min(row_ % kStreams * apart_ + row_ / kStreams, last_);
      uintptr_t line = reinterpret_cast<uintptr_t>(rows_[row]);
      const uintptr_t end = line + bytes_;
      for (; line + 3 * kLine < end; line += 4 * kLine) {
        FT_UNROLL for (int i = 0; i < 4; ++i) prefetch(line + i * kLine);
      }
      for (; line < end; line += kLine) prefetch(line);
    }
  }
};

template <class Format, int Queries>
__attribute__((noinline, flatten)) void score_bundle(ScoreRow* scores, Matrix queries,
                                                     const TileRows& keys, Lookahead& lookahead) {
  constexpr int kKeys = kSums / Queries;
  const Index width = keys.width;
  Lookahead ahead = lookahead;  // A copy can stay in registers.
  for (Index j = 0, count = keys.count; j < count; j += kKeys) {
    ahead.advance(kKeys);
    Vec sums[kSums / kLanes][kLanes] = {};
    // One part after the other, since 16 registers do not hold both.
    FT_UNROLL for (int part = 0; part < Format::kStep; ++part) {
      for (Index column = 0; column < width; column += Format::kStep * kLanes) {
        ahead.follow<kKeys * kLanes * Format::kBytes>();
        add_products<Queries, kKeys>(
            [&](int i) { return load(queries[i] + column + part * kLanes); },
            [&](int key) {
              return Format::read(keys.rows[j + key] + column * Format::kBytes, part);
            },
            [&](int i, int key) -> Vec& {
              return sums[(i * kKeys + key) / kLanes][(i * kKeys + key) % kLanes];
            });
      }
    }
    float block[kSums];
    FT_UNROLL for (int v = 0; v < kSums / kLanes; ++v) store(block + v * kLanes, sum_each(sums[v]));
    FT_UNROLL for (int i = 0; i < Queries; ++i) {
      std::memcpy(scores[i] + j, block + i * kKeys, kKeys * sizeof(float));
    }
  }
  lookahead = ahead;
}

template <class Format, int Queries>
__attribute__((noinline, flatten)) void add_bundle(Matrix target, const ScoreRow* weights,
                                                   const TileRows& values, Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  for (Index begin = 0; begin < values.count; begin += kValuesAtOnce) {
    const Index end = std::min(begin + kValuesAtOnce, values.count);
    const auto add_strip = [&](Index column, auto vectors) FT_INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      ahead.advance(kValuesAtOnce * kVectors);
      Vec sums[Queries][kVectors] = {};
      for (Index j = begin; j < end; ++j) {
        const char* row = values.rows[j] + column * Format::kBytes;
        ahead.follow<kVectors * kLanes * Format::kBytes>();
        add_products<Queries, kVectors>([&](int i) { return splat(weights[i][j]); },
                                        [&](int v) { return Format::read(row, v); },
                                        [&](int i, int v) -> Vec& { return sums[i][v]; });
      }
      FT_UNROLL for (int i = 0; i < Queries; ++i) {
        FT_UNROLL for (int v = 0; v < kVectors; ++v) {
          add_to(target[i] + column + v * kLanes, sums[i][v]);
        }
      }
    };
    each_strip<std::min(kSums / Queries, 8)>(values.width, add_strip);
  }
  lookahead = ahead;
}

// Calls visit(format, size of the bundle, its first query). Three queries go as four.
template <class Visit>
FT_INLINE void each_bundle(TileRows::Format format, Index count, Visit visit) {
  const auto in_format = [&](auto reader) FT_INLINE_LAMBDA {
    Index i = 0;
    for (; count - i > 2; i += kBundle) visit(reader, std::integral_constant<int, kBundle>(), i);
    if (count - i == 2) visit(reader, std::integral_constant<int, 2>(), i);
    if (count - i == 1) visit(reader, std::integral_constant<int, 1>(), i);
  };
  switch (format) {
    case TileRows::kFloat32:
      return in_format(Float32());
    case TileRows::kFloat16:
      return in_format(Float16());
    case TileRows::kSplitBfloat16:
      return in_format(SplitBfloat16());
    case TileRows::kInt8:
      return in_format(Int8());
    case TileRows::kInt16:
      return in_format(Int16());
  }
}

}  // namespace

TileRows::TileRows(const Tensor& tensor)
    : format(format_for(tensor)),
      width(tensor.channels()),
      tensor_(tensor),
      converted_(is_readable_in_place(tensor) ? 0 : kTile, width) {
  const Index bytes = tensor.size[3] * tensor.element_size();
  const bool has_scales = width < tensor.size[3];  // Those of a tile are read out of turn.
  const bool foreseen =
      tensor.stride[1] == tensor.size[3] && bytes < kShortestPrefetchedRow && !has_scales;
  bytes_to_prefetch_ = tensor.stride[3] == 1 && !foreseen ? bytes : 0;
}

void TileRows::locate(const KeyTile& keys) {
  run_bytes = 0;
  if (!(count = keys.count)) return;
  const Rows source = keys.rows_of(tensor_);
  if (keys.block().owners) {
    const Index sample_bytes = tensor_.stride[0] * tensor_.element_size(), own = keys.block().n;
    for (Index j = 0; j < count; ++j) {
      rows[j] = source.address(keys.positions[j]) + (keys.owner(j) - own) * sample_bytes;
    }
  } else if (keys.is_consecutive(0, count)) {
    typedef uintptr_t Four __attribute__((vector_size(4 * sizeof(uintptr_t))));
    const uintptr_t step = source.row_bytes;
    if (tensor_.stride[1] == tensor_.size[3] && tensor_.stride[3] == 1) run_bytes = count * step;
    Four addresses = Four{0, 1, 2, 3} * step + uintptr_t(source.address(keys.positions[0]));
    FT_UNROLL for (Index j = 0; j < kTile; j += 4, addresses += 4 * step) {
      std::memcpy(rows + j, &addresses, sizeof addresses);
    }
  } else {
    for (Index j = 0; j < keys.count; ++j) rows[j] = source.address(keys.positions[j]);
  }
  std::fill(rows + count, rows + ceil_div(count, kSums) * kSums, rows[0]);
}

void TileRows::prepare(const KeyTile& keys) {
  if (!converted_.data) return;
  Rows source = keys.rows_of(tensor_);
  for (Index j = 0; j < count; ++j) {
    source.data = const_cast<char*>(rows[j]);
    source.read(0, converted_[j]);
  }
  for (Index j = 0; j < kTile; ++j)
    rows[j] = reinterpret_cast<char*>(converted_[j < count ? j : 0]);
}

void TileRows::scale(ScoreRow* table, Index queries) const {
  if (format != kInt8 && format != kInt16) return;
  const Index bytes = width * tensor_.element_size();
  ScoreRow scales;
  for (Index j = 0; j < whole_vectors(count); ++j) scales[j] = load<float>(rows[j] + bytes);
  for (Index i = 0; i < queries; ++i) {
    for (Index j = 0; j < count; j += kLanes)
      store(table[i] + j, load(table[i] + j) * load(scales + j));
  }
}

void TileRows::to_own_order(float* row) const {
  if (format == kSplitBfloat16) reorder<EveryOther>(row, width);
}

void TileRows::to_natural_order(float* row) const {
  if (format == kSplitBfloat16) reorder<Interleaved>(row, width);
}

void score_rows(ScoreRow* scores, Matrix queries, Index count, const TileRows& keys,
                const TileRows& next) {
  Lookahead ahead(next, ceil_div(count, kBundle));
  each_bundle(keys.format, count, [&](auto format, auto size, Index i) {
    score_bundle<decltype(format), decltype(size)::value>(scores + i, queries.from(i, 0), keys,
                                                          ahead);
  });
}

void add_rows(Matrix sums, const ScoreRow* weights, Index count, const TileRows& values,
              const TileRows& next) {
  Lookahead ahead(next, ceil_div(count, kBundle) * ceil_div(values.width, kLanes));
  each_bundle(values.format, count, [&](auto format, auto size, Index i) {
    add_bundle<decltype(format), decltype(size)::value>(sums.from(i, 0), weights + i, values,
                                                        ahead);
  });
}
