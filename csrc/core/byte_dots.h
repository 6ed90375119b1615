// Sums of four products of bytes in each lane, in every way that a processor may have.
// A weight is stored plus 128. The other factor is signed, and within +-127.
#pragma once

#include "core/simd.h"

constexpr int32_t kWeightOffset = 128;

FT_INLINE Bits signed_weights(Bits stored) { return stored ^ 0x80808080; }

// For any processor. Two products are added in 16 bits, which +-128 * 127 * 2 fits.
struct PlainDots {
  static constexpr bool kKeepsOffset = false;
  static constexpr int kRows = 4;  // Of a tile. This way needs more registers for itself.

  static FT_INLINE Bits add(Bits sum, Bits stored, Bits x) {
    const Bits w = signed_weights(stored);
#if defined(__AVX512F__)  // The instruction wants one unsigned factor, so x takes over the sign.
    const __m512i flipped =
        _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)w), __m512i{}, (__m512i)x);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)w), flipped);
    return sum + (Bits)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), _mm256_sign_epi8((__m256i)x, (__m256i)w));
    return sum + (Bits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#else
    typedef int16_t Shorts __attribute__((vector_size(sizeof(Vec))));
    const auto odd = [](Bits bytes) { return (Shorts)bytes >> 8; };
    const Bits pairs = (Bits)(odd(w) * odd(x) + odd(w << 8) * odd(x << 8));
    return sum + (Bits)(((Ints)pairs >> 16) + ((Ints)(pairs << 16) >> 16));
#endif
  }
};

// VNNI, or Arm's dot product. Assembly, because the rest of a build must run without them.
#if defined(__AVX512F__) || (defined(__AVX2__) && __has_include(<avxvnniintrin.h>))
#define FT_BYTE_DOTS
struct FusedDots {
  static constexpr bool kKeepsOffset = true;  // Sums wrap around, so it can be taken off exactly.
  static constexpr int kRows = 6;

  static FT_INLINE Bits add(Bits sum, Bits stored, Bits x) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(stored), "v"(x));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(stored), "x"(x));
#endif
    return sum;
  }
};
#elif defined(__aarch64__)
#define FT_BYTE_DOTS
struct FusedDots {
  static constexpr bool kKeepsOffset = false;
  static constexpr int kRows = 5;

  static FT_INLINE Bits add(Bits sum, Bits stored, Bits x) {
    asm(".arch_extension dotprod\n sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum)
        : "w"(signed_weights(stored)), "w"(x));
    return sum;
  }
};
#else
using FusedDots = PlainDots;
#endif
