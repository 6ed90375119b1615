// What a step decides by the count of tokens so far. See functional/global_tokens.py.
#include <cstring>

#include "core/runtime.h"
#include "core/tensor.h"

namespace {

struct Arguments {
  FT_FIELDS(
  Tensor k, v;                    // (N,1,G,E)
  Tensor first_k, first_v, seen;  // (N,count,G,E) in the same dtypes, and int64 (N)
  Tensor next_k, next_v, next_seen, is_near, is_filled, shift;  // Contiguous.
  Index behind, threads;
  )
};

void copy_token(const Tensor& from, Index source, const Tensor& to, Index target, Index n) {
  const Index run = from.stride[3] == 1 ? from.size[3] : 1;
  for (Index h = 0; h < from.size[2]; ++h) {
    for (Index e = 0; e < from.size[3]; e += run) {
      std::memcpy(to.address(n, target, h, e), from.address(n, source, h, e),
                  run * from.element_size());
    }
  }
}

void admit_token(const Arguments& call) {
  const Index count = call.first_k.size[1];
  for (Index n = 0; n < call.k.size[0]; ++n) {
    const Index position = call.seen.at<Index>(n);
    for (Index slot = 0; slot < count; ++slot) {
      const bool is_new = slot == position;
      copy_token(is_new ? call.k : call.first_k, is_new ? 0 : slot, call.next_k, slot, n);
      copy_token(is_new ? call.v : call.first_v, is_new ? 0 : slot, call.next_v, slot, n);
      call.is_filled.at<uint8_t>(n, slot) = slot <= position;
    }
    call.next_seen.at<Index>(n) = position + 1;
    call.is_near.at<uint8_t>(n) = position >= count;
    call.shift.at<Index>(n) = std::min<Index>(call.behind + count - position, 0);
  }
}

}  // namespace

FT_KERNEL(admit_token)
