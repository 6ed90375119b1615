// Which builds this processor can run. Only the baseline library contains this file.
#include "core/runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>

namespace {
bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }
}  // namespace
#endif

// 0 for the baseline alone, 1 with AVX2, 2 with AVX-512, 3 with its bfloat16 dot products too.
FT_EXPORT int ft_instruction_level() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d)) return 0;
  if (!has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_POPCNT)) return 0;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  // The operating system must also save the wide registers when it switches threads.
  unsigned saved;
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has(b, bit_AVX2) || !has(saved, 0x06)) return 0;
  const unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  if (!has(b, avx512) || !has(saved, 0xe6)) return 1;
  return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVX512BF16) ? 3 : 2;
#else
  return 0;
#endif
}

// MKL, which torch multiplies with on x86, keeps its best code for Intel's processors.
FT_EXPORT int ft_is_intel() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  return __get_cpuid(0, &a, &b, &c, &d) && b == signature_INTEL_ebx;
#else
  return 0;
#endif
}
