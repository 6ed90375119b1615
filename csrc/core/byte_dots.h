// Sums of products of bytes in each lane, in every way that a processor may have.
// A weight is stored plus 128. The other factor is signed, and each pair of neighbours in it has
// |a| + |b| <= 127. `add` takes kLines vectors of weights, and four factors for each.
// `add_four` is the bare sum of four unsigned bytes times four signed ones, for any bytes whose
// products fit 16 bits in pairs.
#pragma once

#include "core/simd.h"

constexpr int32_t kWeightOffset = 128;

FT_INLINE Bits in_every_lane(const int8_t* four) { return Bits{} + load<uint32_t>(four); }

// For any processor. Thanks to the bound, two stored products fit 16 bits, and so do four true
// ones.
struct PlainDots {
  static constexpr bool kKeepsOffset = false;
  static constexpr int kLines = 2, kRows = 4;  // Of a tile. This way needs spare registers.
  typedef uint16_t Halves __attribute__((vector_size(sizeof(Vec))));  // They wrap around.

  static FT_INLINE Halves pairs(Bits stored, Bits x) {
#if defined(__AVX512F__)
    return (Halves)_mm512_maddubs_epi16((__m512i)stored, (__m512i)x);
#elif defined(__AVX2__)
    return (Halves)_mm256_maddubs_epi16((__m256i)stored, (__m256i)x);
#else
    typedef int16_t Shorts __attribute__((vector_size(sizeof(Vec))));
    const auto odd = [](Bits bytes) { return (Halves)((Shorts)bytes >> 8); };
    return ((Halves)stored >> 8) * odd(x) + ((Halves)stored & 255) * odd(x << 8);
#endif
  }

  static FT_INLINE Bits joined(Halves halves) {
#if defined(__AVX512F__)
    return (Bits)_mm512_madd_epi16((__m512i)halves, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    return (Bits)_mm256_madd_epi16((__m256i)halves, _mm256_set1_epi16(1));
#else
    return (Bits)(((Ints)halves >> 16) + ((Ints)((Bits)halves << 16) >> 16));
#endif
  }

  static FT_INLINE Bits add_four(Bits sum, Bits unsigned_bytes, Bits signed_bytes) {
    return sum + joined(pairs(unsigned_bytes, signed_bytes));
  }

  // Writes behind a row, for each eight of its factors, minus what the offset adds to their
  // products.
  static void append_excess(int8_t* x, Index depth) {
    typedef uint64_t Eights __attribute__((vector_size(sizeof(Vec))));
    for (Index i = 0; i < depth; i += sizeof(Vec)) {
      const Halves excess = pairs(Bits{} + 0x80808080, load<Bits>(x + i));
      store(x + depth + i, -(excess + (Halves)((Eights)excess >> 32)));
    }
  }

  static FT_INLINE Bits add(Bits sum, const Bits* stored, const int8_t* x, Index depth) {
    const Halves first = pairs(stored[0], in_every_lane(x)) + (Halves)in_every_lane(x + depth);
    return sum + joined(first + pairs(stored[1], in_every_lane(x + 4)));
  }
};

// VNNI, or Arm's dot product. Assembly, because the rest of a build must run without them.
#if defined(__AVX512F__) || (defined(__AVX2__) && __has_include(<avxvnniintrin.h>))
#define FT_BYTE_DOTS
struct FusedDots {
  static constexpr bool kKeepsOffset = true;  // Sums wrap around, so it can be taken off exactly.
  static constexpr int kLines = 1, kRows = 6;

  static FT_INLINE Bits add_four(Bits sum, Bits unsigned_bytes, Bits signed_bytes) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
    return sum;
  }

  static FT_INLINE Bits add(Bits sum, const Bits* stored, const int8_t* x, Index) {
    return add_four(sum, *stored, in_every_lane(x));
  }
};
#elif defined(__aarch64__)
#define FT_BYTE_DOTS
#if defined(__clang__) || defined(__ARM_FEATURE_DOTPROD)
#define FT_ALLOW_SDOT ".arch_extension dotprod\n"
#else  // GNU's assembler knows the extension only from Armv8.2 on.
#define FT_ALLOW_SDOT ".arch armv8.2-a+dotprod\n"
#endif
struct FusedDots {
  static constexpr bool kKeepsOffset = false;
  static constexpr int kLines = 1, kRows = 5;

  static FT_INLINE Bits add_signed(Bits sum, Bits a, Bits b) {
    asm(FT_ALLOW_SDOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }

  // u s = (u - 128) s - (-128) s
  static FT_INLINE Bits add_four(Bits sum, Bits unsigned_bytes, Bits signed_bytes) {
    return add_signed(sum, unsigned_bytes ^ 0x80808080, signed_bytes) -
           add_signed(Bits{}, Bits{} + 0x80808080, signed_bytes);
  }

  static FT_INLINE Bits add(Bits sum, const Bits* stored, const int8_t* x, Index) {
    return add_signed(sum, *stored ^ 0x80808080, in_every_lane(x));
  }
};
#else
using FusedDots = PlainDots;
#endif
