// Softmax attention over the keys and values that a decoder has stored, after adding some to them.
#include "core/runtime.h"
#include "int8/rows.h"
#include "softmax/rows.h"

namespace {

// `k` and `v` are those of the new tokens, and `first`, `last` and `offset` count from the first of
// these. `key_mask` covers all positions. If `k` and `v` are absent, `q` is contiguous, and may
// have several neighbouring samples for each of the store's.
struct StoredCall : SoftmaxForward {
  FT_MORE_FIELDS(SoftmaxForward,
  Tensor store;  // (N,S,heads,E), with contiguous rows, or kInt8. The new tokens go to its end.
  Index first_head, stored_heads;  // So many heads of `store` are the keys, and as many the values.
  Tensor owners;  // See `QueryBlock`.
  )

  Tensor heads_from(Index first) const {
    Tensor part = store;
    part.data = store.address(0, 0, first), part.size[2] = stored_heads;
    return part;
  }
};

void append(const StoredCall& call, const SoftmaxCall& whole, Index start) {
  const Index bytes = call.width() * call.k.element_size(), count = call.keys();
  const double work = double(call.batch()) * call.key_heads() * count * bytes;
  run_tasks(call.batch(), threads_for(work, call.threads), [&] {
    return [&, scratch = Buffer(call.int8 ? 2 : 0, call.width())](Index n) {
      const auto put = [&](const Tensor& target, const Tensor& source, Index j, Index h) {
        char* row = target.address(n, start + j, h);
        if (!call.int8) return void(std::memcpy(row, source.address(n, j, h), bytes));
        Rows::of_head(source, n, h).read(j, scratch[0]);
        int8_t* rounded = reinterpret_cast<int8_t*>(scratch[1]);
        store(row + call.width(), round_row(scratch[0], call.width(), rounded).scale);
        std::memcpy(row, rounded, call.width());
      };
      for (Index h = 0; h < call.key_heads(); ++h) {
        for (Index j = 0; j < count; ++j) put(whole.k, call.k, j, h), put(whole.v, call.v, j, h);
      }
    };
  });
}

// The beams of a text are so many more queries.
void join_beams(Tensor& contiguous, Index texts) {
  Index *size = contiguous.size, *stride = contiguous.stride;
  size[1] *= size[0] / texts, size[0] = texts;
  stride[1] = size[2] * size[3], stride[0] = size[1] * stride[1];
}

void stored_softmax(const StoredCall& call) {
  const Index start = call.store.size[1] - call.keys();
  SoftmaxForward whole = call;
  whole.k = call.heads_from(call.first_head);
  whole.v = call.heads_from(call.first_head + call.stored_heads);
  whole.first += start, whole.last += start, whole.offset += start;
  if (call.k) {
    append(call, whole, start);
  } else {
    join_beams(whole.q, call.store.size[0]), join_beams(whole.output, call.store.size[0]);
  }
  call.owners ? decode(whole, &call.owners) : softmax(whole);
}

}  // namespace

FT_KERNEL(stored_softmax)
