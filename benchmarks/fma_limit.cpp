// Multiply-adds that wait for nothing, at the widest vectors that the compiler's target has.
#include "../csrc/core/simd.h"

// Returns the floating-point operations done. `sink` keeps the compiler from dropping them.
extern "C" double multiply_add(long rounds, float* sink) {
  constexpr int kChains = kRegisters * 3 / 4;
  const Vec factor = splat(*sink);
  Vec sums[kChains];
  FT_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = factor + float(i);
  for (long round = 0; round < rounds; ++round) {
    _Pragma("GCC unroll 24") for (Vec& sum : sums) sum += sum * factor;
  }
  FT_UNROLL for (const Vec& sum : sums)* sink += sum[0];
  return 2. * kLanes * kChains * rounds;
}
