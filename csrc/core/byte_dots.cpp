#include "core/byte_dots.h"

#include "core/arguments.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

// Whether this processor can run this build's FusedDots.
FT_EXPORT int ft_has_byte_dots() {
#if !defined(FT_BYTE_DOTS)
  return 0;
#elif defined(__AVX512F__)
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && c >> 11 & 1;
#elif defined(__AVX2__)
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 &&
         __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) >> 20 & 1;  // HWCAP_ASIMDDP
#elif defined(__APPLE__)
  return 1;
#else
  return 0;
#endif
}
