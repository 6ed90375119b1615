// The caller's memory: a pointer, a dtype, sizes and strides. The caller has checked them.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "core/arguments.h"
#include "core/matrix.h"
#include "core/upcoming.h"

// A row of kInt8 or kInt16 is contiguous, and its last four bytes are a float that scales the rest.
enum class Dtype : int64_t {
  kAbsent,
  kFloat32,
  kBfloat16,
  kFloat16,
  kBool,
  kInt64,
  kByte,
  kInt8,
  kInt16
};

struct Tensor {
  char* data;
  Dtype dtype;
  Index size[4], stride[4];  // Strides count elements. Axes that a tensor lacks have zeros.

  explicit operator bool() const { return dtype != Dtype::kAbsent; }

  Index element_size() const {
    constexpr Index kSizes[] = {0, 4, 2, 2, 1, 8, 1, 1, 2};
    return kSizes[int(dtype)];
  }
  Index bytes() const { return element_size() * size[0] * size[1] * size[2] * size[3]; }  // If 4-D.
  Index channels() const {
    return size[3] - (dtype == Dtype::kInt8 ? 4 : dtype == Dtype::kInt16 ? 2 : 0);
  }
  char* address(Index i, Index j = 0, Index k = 0, Index l = 0) const {
    return data + (i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3]) * element_size();
  }
  template <class T>
  T& at(Index i, Index j = 0, Index k = 0, Index l = 0) const {
    return reinterpret_cast<T*>(
        data)[i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3]];
  }
  // For a bool (N,S) tensor. An absent one allows everything.
  bool allows(Index n, Index j) const { return !*this || at<uint8_t>(n, j); }
};

using Tensors = std::initializer_list<const Tensor*>;

// A tensor without entries has no address, though its other axes may be too long to loop over.
inline bool all_empty(Tensors tensors) {
  return std::none_of(tensors.begin(), tensors.end(), [](const Tensor* t) { return t->data; });
}

// One sample and head of a tensor, seen as a matrix.
struct Rows {
  char* data;
  Dtype dtype;
  Index row_bytes, column_bytes, width;

  // For the layout (N, rows, H, width).
  static Rows of_head(const Tensor& t, Index n, Index h) {
    const Index bytes = t.element_size();
    return {t.address(n, 0, h), t.dtype, t.stride[1] * bytes, t.stride[3] * bytes, t.channels()};
  }
  // For the layout (N, H, rows, width).
  static Rows of_matrix(const Tensor& t, Index n, Index h) {
    const Index bytes = t.element_size();
    return {t.address(n, h), t.dtype, t.stride[2] * bytes, t.stride[3] * bytes, t.size[3]};
  }
  static Rows of_table(const Tensor& t) {
    const Index bytes = t.element_size();
    return {t.data, t.dtype, t.stride[0] * bytes, t.stride[1] * bytes, t.size[1]};
  }
  static Rows of_vector(const Tensor& t) {
    return {t.data, t.dtype, 0, t.stride[0] * t.element_size(), t.size[0]};
  }
  static Rows of_buffer(Matrix m, Index width) {
    return {reinterpret_cast<char*>(m.data), Dtype::kFloat32, m.stride * 4, 4, width};
  }
  Rows columns(Index first, Index count) const {
    return {data + first * column_bytes, dtype, row_bytes, column_bytes, count};
  }

  // Contiguous bfloat16s, to be copied two at a time as if they were floats.
  Rows in_pairs(bool flag) const {
    return flag ? Rows{data, Dtype::kFloat32, row_bytes, 4, width / 2} : *this;
  }
  // Lists the rows position(0) to position(count - 1), unless their entries are scattered.
  template <class Position>
  FT_INLINE void announce(Upcoming& upcoming, Index count, Position position) const {
    if (column_bytes > 4) return;
    upcoming.add(count, width * column_bytes, [=, *this](Index i) { return address(position(i)); });
  }

  char* address(Index row) const { return data + row * row_bytes; }
  bool is_whole_vectors() const {
    return dtype == Dtype::kFloat32 && column_bytes == 4 && width % kLanes == 0;
  }

  // Converts a row to floats and pads it with zeros to whole vectors. Bool becomes 0 or -inf.
  FT_INLINE void read(Index row, float* target) const {
    if (!is_whole_vectors()) return read_any(row, target);
    const char* source = address(row);
    for (Index i = 0, end = width; i < end; i += kLanes) store(target + i, load(source + 4 * i));
  }

  // If is_whole_vectors: the rows from `start` on, where they lie.
  Matrix in_place(Index start) const {
    return {reinterpret_cast<float*>(address(start)), row_bytes / 4};
  }
  // Reads `count` rows from `start` on.
  void read(Index start, Index count, Matrix target) const;
  // The rows in place if they can be; else a copy, in `spare`.
  Matrix view(Index start, Index count, Matrix spare) const {
    return is_whole_vectors() ? in_place(start) : (read(start, count, spare), spare);
  }

  // Writes factor * source. Outputs are contiguous along their rows.
  FT_INLINE void write(Index row, const float* source, float factor = 1) const {
    if (!is_whole_vectors()) return write_any(row, source, factor);
    char* target = address(row);
    for (Index i = 0, end = width; i < end; i += kLanes) {
      store(target + 4 * i, load(source + i) * factor);
    }
  }

  // Adds to a row of contiguous floats.
  void add(Index row, const float* source) const;

 private:
  void read_any(Index row, float* target) const;
  void write_any(Index row, const float* source, float factor) const;
};

// Asks for huge pages under a large fresh output: first touches otherwise cost more than the work.
void prepare_output(const Tensor& contiguous);
// Whether it is too large to stay near a core, and its rows are floats in whole cache lines.
bool is_worth_streaming(const Tensor& contiguous);
void fill_with_zeros(const Tensor& contiguous, Index threads);
