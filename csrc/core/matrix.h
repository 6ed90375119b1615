// Float matrices in a thread's own memory, whose rows are padded to whole vectors.
#pragma once

#include <memory>
#include <new>
#include <type_traits>

#include "core/vector_math.h"

struct Matrix {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
  Matrix from(Index row, Index column) const { return {(*this)[row] + column, stride}; }
};

// A matrix that owns its memory. It starts uninitialised.
class Buffer : public Matrix {
  static constexpr Index kLine = 16;  // Floats in a cache line.
  Index size_;
  std::unique_ptr<float[]> memory_;

  // Rows at a large power of two apart would compete for the same few cache sets.
  static Index stride_for(Index columns) {
    const Index padded = whole_vectors(columns);
    return padded % 128 == 0 ? padded + kLine : padded;
  }

 public:
  Buffer(Index rows, Index columns) : Matrix{nullptr, stride_for(columns)} {
    if (rows && stride > (Index{1} << 58) / rows) throw std::bad_alloc();
    size_ = rows * stride;
    if (!size_) return;
    memory_.reset(new float[size_ + kLine - 1]);
    data = memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) / sizeof(float) % kLine;
  }

  void clear() {
    if (size_) std::memset(data, 0, size_ * sizeof(float));
  }
  void clear(Index rows) {
    if (size_) std::memset(data, 0, rows * stride * sizeof(float));
  }
  void copy(const Buffer& other) {
    if (size_) std::memcpy(data, other.data, size_ * sizeof(float));
  }
};

// Calls visit(first column, number of vectors) on strips of a matrix, each as wide as it can be.
// The number is a constant, so that a loop over the rows can hold a strip's row in registers.
template <int Vectors = 4, class Visit>
FT_INLINE void each_strip(Index columns, Visit visit, Index column = 0) {
  for (; column + (Vectors - 1) * kLanes < columns; column += Vectors * kLanes) {
    visit(column, std::integral_constant<int, Vectors>());
  }
  if constexpr (Vectors > 1) each_strip<Vectors / 2>(columns, visit, column);
}

// target[row][column...] = entries(row, column), a vector at a time.
template <class Entries>
FT_INLINE void fill(Matrix target, Index rows, Index columns, Entries entries) {
  each_strip(columns, [&](Index column, auto vectors) FT_INLINE_LAMBDA {
    for (Index row = 0; row < rows; ++row) {
      constexpr int kVectors = decltype(vectors)::value;
      Vec x[kVectors];
      FT_UNROLL for (int v = 0; v < kVectors; ++v) x[v] = entries(row, column + v * kLanes);
      float* start = target[row] + column;
      FT_UNROLL for (int v = 0; v < kVectors; ++v) store(start + v * kLanes, x[v]);
    }
  });
}

// The left factor of a product. Its entries are read one by one, so any layout will do.
struct Left {
  const float* data;
  Index row_stride, depth_stride;
  // Zeros above or below the diagonal, which the product need not visit.
  enum Shape { kDense, kLower, kUpper } shape = kDense;
  // Whether each entry, here and in the right factor, is two bfloat16s along the depth.
  bool paired = false;

  Left in_pairs(bool flag) const { return {data, row_stride, depth_stride, shape, flag}; }
};

inline Left plain(Matrix a, Left::Shape shape = Left::kDense) {
  return {a.data, a.stride, 1, shape};
}
inline Left transposed(Matrix a, Left::Shape shape = Left::kDense) {
  return {a.data, 1, a.stride, shape};
}
inline Left ones() {
  static constexpr float kOne = 1;
  return {&kOne, 0, 0};
}

// What a product does with the matrix that it lands on.
struct Onto {
  enum Mode {
    kOverwrite,        // c = product
    kOverwriteScaled,  // c = factors[0] product
    kOverwriteRows,    // c = factors[row] product
    kAdd,              // c += product
    kScaleRows,        // c = factors[row] c + product
    kScaleColumns,     // c = factors[column] c + product
    kScaledSum,        // c = factors[row] (addend + product)
  } mode;
  const float* factors = nullptr;
  Matrix addend{};
  bool streamed = false;  // With kScaledSum: whether c is written by `stream`.
};
constexpr Onto kOverwrite{Onto::kOverwrite}, kAdd{Onto::kAdd};

struct Extent {
  Index rows, columns, depth;
};

struct Product {
  Matrix c;
  Onto onto;
  Left a;
  Matrix b;
  Extent extent;
};
void multiply(const Product& product);

// c (rows x columns) = a (rows x depth) b (depth x columns), on whole vectors of columns.
// Inline, because copying arguments that were only just stored waits for all earlier stores.
FT_INLINE void matmul(Matrix c, Onto onto, Left a, Matrix b, Extent extent) {
  multiply({c, onto, a, b, extent});
}

// target[i][j] = a[i] . b[j] for j <= i < rows. It works on blocks of up to 4 x 4, so the matrices
// must have room for whole blocks, and entries outside the triangle may become anything.
void lower_dots(Matrix target, Matrix a, Matrix b, Index rows, Index width);

// Rounds rows 2i and 2i + 1 to bfloat16, and leaves them paired in row i.
void pair_rows(Matrix m, Index rows, Index columns);

// target = the transpose of source (rows x columns), on whole blocks of kLanes x kLanes.
// Lanes beyond `rows` become zero.
void transpose(Matrix target, Matrix source, Index rows, Index columns);
