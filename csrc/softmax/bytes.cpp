#include "softmax/bytes.h"

#include "core/byte_matmul.h"
#include "dense/rowwise.h"
#include "int8/rows.h"

namespace {

constexpr Index kVectorBytes = sizeof(Vec), kScaleBytes = sizeof(float);
// Of two neighbouring weights together. With a value of 127 and their roundings, that fits 16 bits.
constexpr float kWeightSteps = 255, kSmallestWeights = 1e-35f;
constexpr float kLargestCentre = 1e15f;  // Its product with a query must stay finite.

constexpr Index fours(Index bytes) { return ceil_div(bytes, 4); }

FT_INLINE Vec floats(Bits sums) { return __builtin_convertvector((Ints)sums, Vec); }

// The largest size in a padded row, which has no NaN.
float peak_of(const float* row, Index width) {
  Vec peaks{};
  for (Index e = 0; e < width; e += kLanes) peaks = max(max(load(row + e), -load(row + e)), peaks);
  return largest(peaks);
}

// The share of a run of rows that goes with kLanes keys from number j on.
FT_INLINE void fetch_rows(const char* run, Index j, Index row_bytes) {
  if (!run) return;
  const uintptr_t first = reinterpret_cast<uintptr_t>(run) + j * row_bytes;
  for (Index at = 0; at < kLanes * row_bytes; at += 64) prefetch_near(first + at);
}

// These two take kLanes rows from number j on, which start at row(number).
template <class Row>
FT_INLINE void lay_out_keys(Matrix target, Index j, Index depth, Row row) {
  for (Index e = 0; e < depth; e += kLanes) {
    Vec block[kLanes];
    FT_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load(row(j + i) + 4 * e);
    transpose(block);
    FT_UNROLL for (int i = 0; i < kLanes; ++i)
        store(target[e + i] + j, (Bits)block[i] ^ 0x80808080);
  }
}

template <class Row>
FT_INLINE void lay_out_values(Matrix target, Index j, Index width, Row row) {
  for (Index d = 0; d < width; d += kVectorBytes) {
    FT_UNROLL for (Index i = 0; i < kLanes; i += 4) {
      const char* four[] = {row(j + i), row(j + i + 1), row(j + i + 2), row(j + i + 3)};
      interleave(target[(j + i) / 4] + d, four, d);
    }
  }
}

int8_t* bytes_of(float* row) { return reinterpret_cast<int8_t*>(row); }

}  // namespace

ByteQueries::ByteQueries(const SoftmaxCall& call)
    : bytes(call.int8 ? std::max(kTile, whole_vectors(fours(call.width()))) : 0,
            std::max(kTile, fours(call.width()))) {}

ByteProducts::ByteProducts(const SoftmaxCall& call)
    : call_(call),
      is_centred_(call.k.dtype != Dtype::kInt8),
      depth_(fours(call.width())),
      floats_(4, std::max(call.width(), call.value_width())),
      own_keys_(is_centred_ || call.width() % kVectorBytes ? kTile : 0, depth_),
      own_values_(is_centred_ || call.value_width() % kVectorBytes ? kTile : 0,
                  fours(call.value_width())),
      keys_(std::max(kTile, whole_vectors(depth_)), std::max(kTile, depth_)),
      values_(kTile / 4, 4 * whole_vectors(fours(call.value_width()))),
      weights_(kTile, kTile) {
  own_keys_.clear(), own_values_.clear();
}

void ByteProducts::find_centre(const QueryBlock& block) {
  if (!is_centred_) return;
  const Index width = call_.width();
  Span keys = call_.sequence(block.position(0));
  // Reads the next real key, and gives its position. If that is of no use: zeros, and -1.
  const auto take = [&](float* row) -> Index {
    while (keys.size() && !call_.key_mask.allows(block.n, keys.first)) ++keys.first;
    if (keys.size()) {
      Rows::of_head(call_.k, block.n, block.h / call_.group()).read(keys.first++, row);
      if (is_finite(row, width) && peak_of(row, width) < kLargestCentre) return keys.first - 1;
    }
    std::fill_n(row, whole_vectors(width), 0.f);
    return -1;
  };
  first_position_ = take(first_key());
  take(centre());
}

void ByteProducts::round(ByteQueries& queries, Matrix scaled, Index count) const {
  const Index width = call_.width();
  for (Index i = 0; i < count; ++i) {
    const Rounded rounded = round_row<true>(scaled[i], width, bytes_of(queries.bytes[i]));
    queries.scales[i] = rounded.scale;
    queries.excess[i] = uint32_t(rounded.sum) * kWeightOffset;
    queries.along_first[i] = is_centred_ ? sum(products(scaled[i], first_key(), width)) : 0;
    queries.along_centre[i] = is_centred_ ? sum(products(scaled[i], centre(), width)) : 0;
  }
  for (Index i = count; i < whole_vectors(count); ++i) {
    queries.scales[i] = queries.along_first[i] = queries.along_centre[i] = queries.excess[i] = 0;
  }
}

void ByteProducts::transpose(ByteQueries& queries, Index count) {
  keys_.copy(queries.bytes);  // No tile of keys is in use while queries open.
  ::transpose(queries.bytes, keys_, count, depth_);
}

// Where a tile starts in a cache, if its rows lie end to end.
FT_INLINE const char* ByteProducts::run_of(const KeyTile& keys, const Tensor& tensor) const {
  const bool is_run = !is_centred_ && tensor.stride[1] == tensor.size[3] && keys.count &&
                      !keys.block().owners && keys.is_consecutive(0, keys.count);
  return is_run ? keys.rows_of(tensor).address(keys.positions[0]) : nullptr;
}

FT_INLINE void ByteProducts::locate(const KeyTile& keys, const Tensor& tensor,
                                    const char** rows) const {
  const Rows source = keys.rows_of(tensor);
  if (!keys.block().owners && keys.is_consecutive(0, count_)) {
    typedef uintptr_t Four __attribute__((vector_size(4 * sizeof(uintptr_t))));
    const uintptr_t step = source.row_bytes;
    Four addresses = Four{0, 1, 2, 3} * step + uintptr_t(source.address(keys.positions[0]));
    FT_UNROLL for (Index j = 0; j < kTile; j += 4, addresses += 4 * step) {
      std::memcpy(rows + j, &addresses, sizeof addresses);
    }
  } else {
    const Index sample_bytes = tensor.stride[0] * tensor.element_size(), own = keys.block().n;
    for (Index j = 0; j < count_; ++j) {
      rows[j] = source.address(keys.positions[j]) + (keys.owner(j) - own) * sample_bytes;
    }
  }
}

// Rows that end within a vector are copied, so that nothing beyond the cache is read.
FT_INLINE void ByteProducts::take_bytes(const Tensor& tensor, const char** rows, float* scales,
                                        Matrix own) const {
  const Index width = tensor.channels(), count = count_;
  for (Index j = 0; j < count; ++j) scales[j] = load<float>(rows[j] + width);
  for (Index j = 0; own.data && j < count; ++j) {
    rows[j] = static_cast<char*>(std::memcpy(own[j], rows[j], width));
  }
}

void ByteProducts::round_floats(const KeyTile& keys) {
  const Rows k = keys.rows_of(call_.k), v = keys.rows_of(call_.v);
  float *const row = floats_[0], *const rest = floats_[1];
  firsts_ = 0;
  for (Index j = 0; j < count_; ++j) {
    Rows source = k;
    source.data = const_cast<char*>(key_rows_[j]);
    source.read(0, row);
    if (keys.positions[j] == first_position_) {
      firsts_ |= uint64_t{1} << j;
      std::fill_n(row, k.width, 0.f);
    }
    for (Index e = 0; e < k.width; e += kLanes) store(rest + e, load(row + e) - load(centre() + e));
    const bool is_nearer = peak_of(rest, k.width) < peak_of(row, k.width);
    shares_[j] = is_nearer;
    key_scales_[j] = round_row(is_nearer ? rest : row, k.width, bytes_of(own_keys_[j])).scale;
    key_rows_[j] = reinterpret_cast<char*>(own_keys_[j]);
  }
  for (Index j = 0; j < count_; ++j) {
    Rows source = v;
    source.data = const_cast<char*>(value_rows_[j]);
    source.read(0, row);
    value_scales_[j] = round_row(row, v.width, bytes_of(own_values_[j])).scale;
    value_rows_[j] = reinterpret_cast<char*>(own_values_[j]);
  }
}

FT_INLINE void ByteProducts::read(const KeyTile& keys) {
  const Index count = count_ = keys.count;
  locate(keys, call_.k, key_rows_), locate(keys, call_.v, value_rows_);
  if (is_centred_) {
    round_floats(keys);
  } else {
    take_bytes(call_.k, key_rows_, key_scales_, own_keys_);
    take_bytes(call_.v, value_rows_, value_scales_, own_values_);
  }
  for (Index j = count; j < whole_vectors(count); ++j) {
    key_rows_[j] = key_rows_[0], value_rows_[j] = value_rows_[0];
    key_scales_[j] = value_scales_[j] = shares_[j] = 0;
  }
  for (Index j = 0; j < count; j += kLanes) {
    lay_out_values(values_, j, call_.value_width(), [&](Index i) { return value_rows_[i]; });
  }
  mark_spoilt_keys();
}

// A value that is not finite reaches only the queries that may see it, through their scores.
FT_INLINE void ByteProducts::mark_spoilt_keys() {
  for (Index j = 0; j < count_; j += kLanes) {
    const Vec scales = load(value_scales_ + j);
    store(key_scales_ + j, scales == scales ? load(key_scales_ + j) : scales);
    store(value_scales_ + j, scales == scales ? scales : Vec{});
  }
}

void ByteProducts::read_for_lanes(const KeyTile& keys) {
  read(keys);
  fill(keys_, count_, depth_,
       [&](Index j, Index e) { return (Vec)(load<Bits>(key_rows_[j] + 4 * e) ^ 0x80808080); });
}

void ByteProducts::score_lanes(Matrix scores, const ByteQueries& queries,
                               const Patch& patch) const {
  const Matrix own = scores.from(0, patch.lane);
  const uint32_t* excess = queries.excess + patch.lane;
  const float *scales = queries.scales + patch.lane, *along = queries.along_centre + patch.lane;
  const float *key_scales = key_scales_ + patch.key, *shares = shares_ + patch.key;
  const bool is_centred = is_centred_;
  multiply_bytes<Unsigned::kLeft>(
      call_.fused_dots, plain(keys_.from(patch.key, 0)), queries.bytes.from(0, patch.lane),
      {patch.keys, patch.lanes, depth_}, [=](Index j, Index i, Bits sums) FT_INLINE_LAMBDA {
        const Vec score = floats(sums - load<Bits>(excess + i)) * load(scales + i) * key_scales[j];
        store(own[j] + i, is_centred ? score + shares[j] * load(along + i) : score);
      });
  for (Index j = 0; firsts_ && j < patch.keys; ++j) {
    if (firsts_ >> (patch.key + j) & 1)
      add_row(own[j], queries.along_first + patch.lane, patch.lanes);
  }
}

void ByteProducts::add_lanes(Matrix sums, Matrix weights, const Patch& patch, const float* shrink) {
  const Index keys = 4 * fours(patch.keys);
  const float* value_scales = value_scales_ + patch.key;
  const Matrix bytes = weights_;
  float steps[kTile];
  fill(weights.from(patch.keys, 0), keys - patch.keys, patch.lanes,
       [](Index, Index) { return Vec{}; });
  each_strip<2>(patch.lanes, [&](Index lane, auto vectors) FT_INLINE_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    const auto scaled = [&](Index j, int v) FT_INLINE_LAMBDA {
      return load(weights[j] + lane + v * kLanes) * value_scales[j];
    };
    Vec tops[kVectors], inverses[kVectors];
    FT_UNROLL for (Vec& top : tops) top = splat(kSmallestWeights);
    for (Index j = 0; j < keys; j += 2) {
      FT_UNROLL for (int v = 0; v < kVectors; ++v) {
        tops[v] = max(scaled(j, v) + scaled(j + 1, v), tops[v]);
      }
    }
    FT_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(steps + lane + v * kLanes, tops[v] / kWeightSteps);
      inverses[v] = kWeightSteps / tops[v];
    }
    for (Index j = 0; j < keys; j += 4) {
      FT_UNROLL for (int v = 0; v < kVectors; ++v) {
        Bits four{};
        FT_UNROLL for (int i = 0; i < 4; ++i) {
          four |= (Bits)nearest_integers(scaled(j + i, v) * inverses[v]) << 8 * i;
        }
        store(bytes[j / 4] + lane + v * kLanes, four);
      }
    }
  });
  multiply_bytes<Unsigned::kRight>(
      call_.fused_dots, transposed(values_.from(patch.key / 4, 0)), bytes,
      {call_.value_width(), patch.lanes, keys / 4},
      [own = sums.from(0, patch.lane), kept = shrink + patch.lane, steps = +steps](
          Index d, Index i, Bits added) FT_INLINE_LAMBDA {
        store(own[d] + i, load(own[d] + i) * load(kept + i) + floats(added) * load(steps + i));
      });
}

void ByteProducts::read_for_rows(const KeyTile& keys, const KeyTile& following) {
  const char *k = run_of(keys, call_.k), *next_k = run_of(following, call_.k);
  const char *v = run_of(keys, call_.v), *next_v = run_of(following, call_.v);
  const bool is_whole = k && v && keys.count == kTile && !own_keys_.data && !own_values_.data;
  Upcoming& upcoming = Upcoming::fresh();
  if (!is_whole || !next_k || !next_v) following.announce(upcoming, {&call_.k, &call_.v});
  if (!is_whole) {
    read(keys);
    for (Index j = 0; j < count_; j += kLanes) {
      lay_out_keys(keys_, j, depth_, [&](Index i) { return key_rows_[i]; });
    }
    return;
  }
  // Nearly every tile of a step. The scales and the next tile are fetched amid the shuffles.
  count_ = kTile;
  const Index width = call_.width(), value_width = call_.value_width();
  const auto key = [=](Index j) { return k + j * (width + kScaleBytes); };
  const auto value = [=](Index j) { return v + j * (value_width + kScaleBytes); };
  for (Index j = 0; j < kTile; j += kLanes) {
    fetch_rows(next_k, j, width + kScaleBytes);
    lay_out_keys(keys_, j, width / 4, key);
    FT_UNROLL for (Index i = 0; i < kLanes; ++i) {
      key_scales_[j + i] = load<float>(key(j + i) + width);
    }
    fetch_rows(next_v, j, value_width + kScaleBytes);
    lay_out_values(values_, j, value_width, value);
    FT_UNROLL for (Index i = 0; i < kLanes; ++i) {
      value_scales_[j + i] = load<float>(value(j + i) + value_width);
    }
  }
  mark_spoilt_keys();
}

void ByteProducts::score_rows(ScoreRow* scores, const ByteQueries& queries, Index rows) const {
  multiply_bytes<Unsigned::kRight>(
      call_.fused_dots, plain(queries.bytes), keys_, {rows, count_, depth_},
      [&, scores, is_centred = is_centred_](Index i, Index j, Bits sums) FT_INLINE_LAMBDA {
        const Vec score =
            floats(sums - queries.excess[i]) * queries.scales[i] * load(key_scales_ + j);
        store(scores[i] + j,
              is_centred ? score + load(shares_ + j) * queries.along_centre[i] : score);
      });
  for (Index j = 0; firsts_ && j < count_; ++j) {
    for (Index i = 0; firsts_ >> j & 1 && i < rows; ++i) scores[i][j] += queries.along_first[i];
  }
}

void ByteProducts::add_rows(Matrix sums, ScoreRow* weights, Index rows) {
  const Index count = count_;
  const Matrix bytes = weights_;
  float steps[kTile];
  for (Index i = 0; i < rows; ++i) {
    const auto scaled = [&](Index j) { return load(weights[i] + j) * load(value_scales_ + j); };
    Vec tops = splat(kSmallestWeights);
    for (Index j = 0; j < count; j += kLanes) tops = max(scaled(j) + partners<1>(scaled(j)), tops);
    const float top = largest(tops), inverse = kWeightSteps / top;
    steps[i] = top / kWeightSteps;
    for (Index j = 0; j < count; j += kLanes) {
      // By way of signed bytes, which is all that `low_bytes` takes.
      const Bits whole = (Bits)nearest_integers(scaled(j) * inverse) - 128;
      store(bytes_of(bytes[i]) + j, low_bytes((Ints)whole) ^ 0x80);
    }
  }
  multiply_bytes<Unsigned::kLeft>(
      call_.fused_dots, plain(bytes), values_, {rows, call_.value_width(), fours(count)},
      [sums, steps = +steps](Index i, Index d, Bits added)
          FT_INLINE_LAMBDA { add_to(sums[i] + d, floats(added) * steps[i]); });
}
