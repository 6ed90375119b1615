// Softmax attention over the keys and values that a decoder has stored, after adding some to them.
#include "core/runtime.h"
#include "softmax/rows.h"

namespace {

// `k` and `v` are those of the new tokens, which may be none, and `first`, `last` and `offset`
// count from the first of these. `key_mask` covers all positions.
struct StoredCall : SoftmaxForward {
  FT_MORE_FIELDS(SoftmaxForward,
  Tensor store;  // (N,S,heads,E), with contiguous rows. The new tokens go to its last positions.
  Index first_head;  // In `store`: the keys' G heads, and then the values'.
  Tensor owners;  // See `QueryBlock`.
  )

  Tensor heads_from(Index first) const {
    Tensor part = store;
    part.data = store.address(0, 0, first), part.size[2] = key_heads();
    return part;
  }
};

void append(const StoredCall& call, const SoftmaxCall& whole, Index start) {
  const Index bytes = call.width() * call.k.element_size(), count = call.keys();
  const double work = double(call.batch()) * call.key_heads() * count * bytes;
  run_tasks(call.batch(), threads_for(work, call.threads), [&] {
    return [&](Index n) {
      for (Index h = 0; h < call.key_heads(); ++h) {
        for (Index j = 0; j < count; ++j) {
          std::memcpy(whole.k.address(n, start + j, h), call.k.address(n, j, h), bytes);
          std::memcpy(whole.v.address(n, start + j, h), call.v.address(n, j, h), bytes);
        }
      }
    };
  });
}

void stored_softmax(const StoredCall& call) {
  const Index start = call.store.size[1] - call.keys();
  SoftmaxForward whole = call;
  whole.k = call.heads_from(call.first_head);
  whole.v = call.heads_from(call.first_head + call.key_heads());
  whole.first += start, whole.last += start, whole.offset += start;
  if (call.keys()) append(call, whole, start);
  call.owners ? decode(whole, &call.owners) : softmax(whole);
}

}  // namespace

FT_KERNEL(stored_softmax)
