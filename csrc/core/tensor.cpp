#include "core/tensor.h"

#include <algorithm>

#include "core/runtime.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace {

template <class Element, class Vector, class Convert>
FT_INLINE void read_as(const char* source, Index step, Index width, float* target,
                       Convert convert) {
  Index i = 0;
  if (step == sizeof(Element)) {
    for (; i + kLanes <= width; i += kLanes)
      store(target + i, convert(load<Vector>(source + i * step)));
  }
  for (; i < width; i += kLanes) {
    Vector vector{};
    const int count = std::min<Index>(kLanes, width - i);
    for (int lane = 0; lane < count; ++lane)
      vector[lane] = load<Element>(source + (i + lane) * step);
    store(target + i, convert(vector));
  }
}

template <class Convert>
FT_INLINE void write_halves(char* target, Index width, const float* source, float factor,
                            Convert convert) {
  for (Index i = 0; i < width; i += kLanes) {
    const Halves halves = convert(load(source + i) * factor);
    if (i + kLanes <= width) {
      store(target + 2 * i, halves);
    } else {
      std::memcpy(target + 2 * i, &halves, 2 * (width - i));
    }
  }
}

// Calls visit(i, load, store) on each vector of a row of contiguous floats; the last may be
// partial.
template <class Visit>
FT_INLINE void each_vector(float* row, Index width, Visit visit) {
  Index i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    visit(i, [=] { return load(row + i); }, [=](Vec x) { store(row + i, x); });
  }
  if (const int rest = width - i) {
    visit(
        i, [=] { return load_first(row + i, rest); },
        [=](Vec x) { store_first(row + i, x, rest); });
  }
}

}  // namespace

void Rows::read_any(Index row, float* target) const {
  char* source = address(row);
  switch (dtype) {
    case Dtype::kBfloat16:
      return read_as<uint16_t, Halves>(source, column_bytes, width, target,
                                       [](Halves x) { return from_bfloat16(x); });
    case Dtype::kFloat16:
      return read_as<uint16_t, Halves>(source, column_bytes, width, target,
                                       [](Halves x) { return from_float16(x); });
    case Dtype::kInt8:
      return read_as<uint8_t, Bytes>(
          source, 1, width, target,
          [scale = load<float>(source + width)](Bytes x) { return from_int8(x) * scale; });
    case Dtype::kInt16:
      return read_as<uint16_t, Halves>(
          source, 2, width, target,
          [scale = load<float>(source + 2 * width)](Halves x) { return from_int16(x) * scale; });
    case Dtype::kBool:
      return read_as<uint8_t, Bytes>(source, column_bytes, width, target, [](Bytes x) {
        return widen(x) != 0 ? Vec{} : splat(-kInfinity);
      });
    default:
      if (column_bytes != sizeof(float)) {
        return read_as<float, Vec>(source, column_bytes, width, target, [](Vec x) { return x; });
      }
      each_vector(reinterpret_cast<float*>(source), width,
                  [=](Index i, auto get, auto) { store(target + i, get()); });
  }
}

void Rows::read(Index start, Index count, Matrix target) const {
  if (is_whole_vectors()) {
    return fill(target, count, width,
                [source = in_place(start)](Index i, Index j) { return load(source[i] + j); });
  }
  for (Index i = 0; i < count; ++i) read_any(start + i, target[i]);
}

void Rows::write_any(Index row, const float* source, float factor) const {
  char* target = address(row);
  switch (dtype) {
    case Dtype::kBfloat16:
      return write_halves(target, width, source, factor, [](Vec x) { return to_bfloat16(x); });
    case Dtype::kFloat16:
      return write_halves(target, width, source, factor, [](Vec x) { return to_float16(x); });
    default:
      each_vector(reinterpret_cast<float*>(target), width,
                  [=](Index i, auto, auto put) { put(load(source + i) * factor); });
  }
}

void Rows::add(Index row, const float* source) const {
  each_vector(reinterpret_cast<float*>(address(row)), width,
              [=](Index i, auto get, auto put) { put(get() + load(source + i)); });
}

void prepare_output([[maybe_unused]] const Tensor& contiguous) {
#if defined(__linux__) && defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(contiguous.data);
  const uintptr_t bytes = contiguous.bytes();
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

bool is_worth_streaming(const Tensor& contiguous) {
  constexpr Index kSmallest = 4 << 20, kLine = 64;
  return kCanStream && contiguous.dtype == Dtype::kFloat32 && contiguous.bytes() >= kSmallest &&
         contiguous.size[3] * 4 % kLine == 0 &&
         reinterpret_cast<uintptr_t>(contiguous.data) % kLine == 0;
}

void fill_with_zeros(const Tensor& contiguous, Index threads) {
  constexpr Index kPiece = 1 << 20;
  const Index bytes = contiguous.bytes();
  prepare_output(contiguous);
  run_tasks(ceil_div(bytes, kPiece), threads, [&] {
    return [&](Index piece) {
      std::memset(contiguous.data + piece * kPiece, 0, std::min(kPiece, bytes - piece * kPiece));
    };
  });
}
