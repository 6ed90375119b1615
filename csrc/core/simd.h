// Everything that depends on the instruction set. The rest of the kernels see only `Vec`.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FT_INLINE inline __attribute__((always_inline))
#define FT_INLINE_LAMBDA __attribute__((always_inline))
#define FT_UNROLL _Pragma("GCC unroll 16")

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

template <class Vector = Vec>
FT_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
FT_INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// Subtracting zero, unlike adding it, changes no float, so it compiles to a bare broadcast.
FT_INLINE Vec splat(float value) { return value - Vec{}; }

// The first `count` < kLanes floats. Nothing beyond them is touched.
FT_INLINE Vec load_first(const float* source, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#else
  Vec vector{};
  for (int lane = 0; lane < count; ++lane) vector[lane] = source[lane];
  return vector;
#endif
}

FT_INLINE void store_first(float* target, Vec vector, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, (1u << count) - 1, vector);
#else
  for (int lane = 0; lane < count; ++lane) target[lane] = vector[lane];
#endif
}

constexpr bool kCanStream = kLanes >= 8;

// A store that need not read its cache line first, and leaves it in no cache. It pays only if
// whole lines are written in one go. Other threads may miss it until `finish_streaming`.
FT_INLINE void stream(float* aligned, Vec vector) {
#if defined(__AVX512F__)
  _mm512_stream_ps(aligned, vector);
#elif defined(__AVX2__)
  _mm256_stream_ps(aligned, vector);
#else
  store(aligned, vector);
#endif
}

FT_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// Starts to fetch a cache line. The address may lie outside any allocation.
FT_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// The same, all the way to the nearest cache.
FT_INLINE void prefetch_near(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// The same, and other cores give up their copies. Assembly, since the builtin needs a further flag.
FT_INLINE void prefetch_to_write(uintptr_t address) {
#if defined(__AVX2__)
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(reinterpret_cast<const void*>(address), 1, 2);
#endif
}

// Keeps the compiler from loading a vector again for each of its uses.
FT_INLINE Vec in_register(Vec vector) {
#if defined(__SSE2__)
  asm("" : "+v"(vector));
#endif
  return vector;
}

// A product that is rounded before anything is added to it, as on a processor without FMA.
FT_INLINE Vec unfused(Vec product) {
#if defined(__SSE2__)
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

// For the body of a loop that waits for another thread.
FT_INLINE void relax() {
#if defined(__SSE2__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The larger in each lane; `b` if either is NaN.
FT_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// One bit per lane, set where a > b or either is NaN.
FT_INLINE unsigned lanes_not_at_most(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ);
#elif defined(__SSE2__) && !defined(__AVX2__)
  return _mm_movemask_ps(_mm_cmpnle_ps(a, b));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLE_UQ));
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= unsigned(!(a[lane] <= b[lane])) << lane;
  return bits;
#endif
}

FT_INLINE Bits widen(Halves halves) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

FT_INLINE Bits widen(Bytes bytes) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)bytes);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes));
#else
  return __builtin_convertvector(bytes, Bits);
#endif
}

// Ties go to the even one.
FT_INLINE Ints nearest_integers(Vec vector) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtps_epi32(0xffff, vector);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(vector);
#elif defined(__SSE2__)
  return (Ints)_mm_cvtps_epi32(vector);
#elif defined(__aarch64__)
  return (Ints)vcvtnq_s32_f32(vector);
#else
  for (int lane = 0; lane < kLanes; ++lane) vector[lane] = __builtin_rintf(vector[lane]);
  return __builtin_convertvector(vector, Ints);
#endif
}

// Of integers from -128 to 127.
FT_INLINE Bytes low_bytes(Ints whole) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)whole);
#elif defined(__AVX2__)
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)whole),
                                         _mm256_extracti128_si256((__m256i)whole, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
#else
  return __builtin_convertvector(whole, Bytes);
#endif
}

// The same of four vectors, one after another.
FT_INLINE Bits low_bytes(Ints a, Ints b, Ints c, Ints d) {
#if defined(__AVX512F__)
  const __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b),
                                           _mm512_packs_epi32((__m512i)c, (__m512i)d));
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Bits)_mm512_maskz_permutexvar_epi32(0xffff, (__m512i)order, bytes);
#elif defined(__AVX2__)
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b),
                                           _mm256_packs_epi32((__m256i)c, (__m256i)d));
  return (Bits)_mm256_permutevar8x32_epi32(bytes, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7});
#else
  const Bytes all[] = {low_bytes(a), low_bytes(b), low_bytes(c), low_bytes(d)};
  return load<Bits>(all);
#endif
}

FT_INLINE Vec from_int8(Bytes bytes) {
#if defined(__AVX512F__)
  const Ints whole = (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)bytes);
#elif defined(__AVX2__)
  const Ints whole = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)bytes));
#else
  const Ints whole = (Ints)(widen(bytes) << 24) >> 24;
#endif
  return __builtin_convertvector(whole, Vec);
}

FT_INLINE Vec from_int16(Halves halves) {
  return __builtin_convertvector((Ints)(widen(halves) << 16) >> 16, Vec);
}

FT_INLINE Vec from_float16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  const Bits bits = widen(halves), size = bits & 0x7fff;
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
  const Bits normal = size >= 0x7c00 ? size << 13 | 0x7f800000 : (size << 13) + (112 << 23);
  return (Vec)((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

FT_INLINE Halves to_float16(Vec vector) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, vector, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT);
#else
  const Bits size = (Bits)vector & 0x7fffffff;
  // Adding 0.5 leaves the subnormal's bits, rounded, at the bottom of the mantissa.
  const Bits subnormal = (Bits)((Vec)size + 0.5f) - 0x3f000000;
  const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits infinite = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits bits = size >= 0x47800000 ? infinite : size < 0x38800000 ? subnormal : normal;
  return __builtin_convertvector(bits | ((Bits)vector >> 16 & 0x8000), Halves);
#endif
}

// sum + a . b, where each lane of a and b holds two bfloat16s. Assembly, because the rest of the
// AVX-512 build must also run on processors without this instruction.
#if defined(__AVX512F__)
#define FT_PAIR_DOTS
FT_INLINE Vec dot_pairs(Vec sum, Bits a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

// table[index % kLanes] in each lane, where that is one quick instruction.
#if defined(__AVX512F__)
#define FT_PICKS
FT_INLINE Vec pick(const float* table, Ints index) {
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)index, load(table));
}
#endif

// Lane i of the result is lane Source::of(i) of a and b laid end to end.
template <class Source, int... Lane>
FT_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source::of(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Source::of(Lane)...});
#endif
}

// While it lives, this thread treats subnormal floats as zero: they cost a hundred cycles each.
class FlushSubnormals {
#if defined(__SSE2__)
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  uint64_t saved_;

 public:
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24) : "memory");
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }
#endif
};
