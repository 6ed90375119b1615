#include "core/matrix_unit.h"

#include "core/runtime.h"
#include "core/upcoming.h"

// The headers show that the compiler is recent enough to assemble these instructions.
#if defined(FT_PAIR_DOTS) && defined(__linux__) && \
    (__has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>))
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// Whether the processor has the unit, and Linux lets this process use it.
FT_EXPORT int ft_request_matrix_unit() {
  constexpr unsigned kBfloat16AndTiles = 1 << 22 | 1 << 24 | 1 << 25;  // And int8.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBfloat16AndTiles) == kBfloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

namespace {

constexpr Index kSide = kLanes;
struct alignas(64) Square {
  float entries[kSide * kSide];
  operator Matrix() { return {entries, kSide}; }
};

template <int Register>
FT_INLINE void clear_register() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Register));
}
template <int Register>
FT_INLINE void load_register(Matrix m) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2"
               :
               : "r"(m.data), "r"(m.stride), "i"(Register)
               : "memory");
}
template <int Register>
FT_INLINE void store_register(Matrix m) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)"
               :
               : "r"(m.data), "r"(m.stride), "i"(Register)
               : "memory");
}
template <int Sum, int A, int B>
FT_INLINE void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
}

template <int Sum, int A, int B>
FT_INLINE void add_byte_product() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
}

// The corner of m, as a whole square. What lies beyond its end may be NaN, so zeros stand in.
FT_INLINE Matrix padded(Matrix m, Index rows, Index columns, Square& spare) {
  if (rows >= kSide && columns >= kSide) return m;
  const Matrix copy = spare;
  for (Index i = 0; i < kSide; ++i) {
    store(copy[i], i >= rows ? Vec{} : columns < kSide ? load_first(m[i], columns) : load(m[i]));
  }
  return copy;
}

FT_INLINE void land(const Product& p, Matrix sums, Index row, Index column) {
  const Matrix c = p.c.from(row, column);
  const Index rows = std::min(kSide, p.extent.rows - row);
  if (p.onto.mode == Onto::kOverwriteScaled) {
    const Vec factor = splat(*p.onto.factors);
    for (Index i = 0; i < rows; ++i) store(c[i], load(sums[i]) * factor);
  } else {
    const Vec factors = load(p.onto.factors + column);
    for (Index i = 0; i < rows; ++i) store(c[i], load(c[i]) * factors + load(sums[i]));
  }
}

// Up to 2 x 2 squares of the product. Registers 0 to 3 sum them, 4 and 5 hold a, 6 and 7 hold b.
void multiply_block(const Product& p, Index row, Index column, Upcoming& upcoming) {
  const Index rows = p.extent.rows - row;
  const bool tall = rows > kSide, wide = p.extent.columns - column > kSide;
  const Matrix a{const_cast<float*>(p.a.data), p.a.row_stride};
  Square spare[4];
  clear_register<0>(), clear_register<1>(), clear_register<2>(), clear_register<3>();
  for (Index at = 0; at < p.extent.depth; at += kSide) {
    const Index depth = p.extent.depth - at;
    load_register<4>(padded(a.from(row, at), rows, depth, spare[0]));
    load_register<6>(padded(p.b.from(at, column), depth, kSide, spare[1]));
    add_product<0, 4, 6>();
    if (wide) {
      load_register<7>(padded(p.b.from(at, column + kSide), depth, kSide, spare[2]));
      add_product<1, 4, 7>();
    }
    if (tall) {
      load_register<5>(padded(a.from(row + kSide, at), rows - kSide, depth, spare[3]));
      add_product<2, 5, 6>();
      if (wide) add_product<3, 5, 7>();
    }
  }
  const Upcoming::Lines lines = upcoming.take(2 * p.extent.depth, 4 * kSide * p.extent.depth);
  for (Index i = 0; i < lines.count; ++i) prefetch(lines.addresses[i]);
  store_register<0>(spare[0]);
  if (wide) store_register<1>(spare[1]);
  if (tall) store_register<2>(spare[2]);
  if (tall && wide) store_register<3>(spare[3]);
  land(p, spare[0], row, column);
  if (wide) land(p, spare[1], row, column + kSide);
  if (tall) land(p, spare[2], row + kSide, column);
  if (tall && wide) land(p, spare[3], row + kSide, column + kSide);
}

}  // namespace

MatrixUnit::MatrixUnit() {
  Shapes squares{};
  squares.palette = 1;
  for (int i = 0; i < 8; ++i) squares.rows[i] = kSide, squares.row_bytes[i] = sizeof(Vec);
  asm volatile("sttilecfg %0" : "=m"(saved_));
  asm volatile("ldtilecfg %0" : : "m"(squares));
}

// Unused registers were saved as palette 0, and loading that releases them.
MatrixUnit::~MatrixUnit() { asm volatile("ldtilecfg %0" : : "m"(saved_)); }

void MatrixUnit::multiply(const Product& product) {
  Upcoming& upcoming = Upcoming::mine();
  for (Index row = 0; row < product.extent.rows; row += 2 * kSide) {
    for (Index column = 0; column < product.extent.columns; column += 2 * kSide) {
      multiply_block(product, row, column, upcoming);
    }
  }
}

void MatrixUnit::multiply_bytes(Matrix sums, const int8_t* rows, Index stride, const char* first,
                                const char* second, Index depth) {
  const auto square = [](const void* start, Index bytes) {
    return Matrix{static_cast<float*>(const_cast<void*>(start)), bytes / 4};
  };
  clear_register<0>(), clear_register<1>(), clear_register<2>(), clear_register<3>();
  for (Index at = 0; at < depth; at += 4 * kSide) {
    load_register<4>(square(rows + at, stride));
    load_register<6>(square(first + at * kSide, 4 * kSide));
    add_byte_product<0, 4, 6>();
    load_register<7>(square(second + at * kSide, 4 * kSide));
    add_byte_product<1, 4, 7>();
    load_register<5>(square(rows + kSide * stride + at, stride));
    add_byte_product<2, 5, 6>();
    add_byte_product<3, 5, 7>();
  }
  store_register<0>(sums), store_register<1>(sums.from(0, kSide));
  store_register<2>(sums.from(kSide, 0)), store_register<3>(sums.from(kSide, kSide));
}

#else

FT_EXPORT int ft_request_matrix_unit() { return 0; }
MatrixUnit::MatrixUnit() { static_cast<void>(saved_); }  // Or Clang warns that it is unused.
MatrixUnit::~MatrixUnit() {}
void MatrixUnit::multiply(const Product&) { std::terminate(); }
void MatrixUnit::multiply_bytes(Matrix, const int8_t*, Index, const char*, const char*, Index) {
  std::terminate();
}

#endif
