// How a scan's tokens are shared among threads, and in which order they are fetched.
#pragma once

#include "scan.h"

constexpr Index kChunk = kLanes == 16 ? 32 : 16;  // The most tokens that are taken at a time.

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  // Removes up to `most` positions from the front, and returns them.
  Range take(Index most) {
    const Range front{begin, std::min(begin + most, end)};
    begin = front.end;
    return front;
  }
};

// One sequence and key head, or one of the segments that threads cut it into.
struct Stream {
  Index sequence, n, g;
  Range queries, keys;
  Index chunk;  // At most kChunk.

  Stream neighbor(Index offset) const { return {sequence, n, g + offset, queries, keys, chunk}; }
};

// Lists a stream's rows of these tensors, for the chunk at `start`, as upcoming.
void announce(const ScanCall& call, const Stream& stream, Index start, Tensors by_key,
              Tensors by_query = {});

// Cuts the call into streams. Long sequences are segmented only if threads would otherwise idle.
struct Streams {
  const ScanCall& call;
  Index chunk, threads, segments = 1;

  Streams(const ScanCall& call, Index chunk);
  Index count() const { return call.sequences() * call.key_heads() * segments; }
  Stream operator[](Index task) const;
  // How many neighboring heads a thread can take together, without leaving another thread idle.
  Index bundle() const;
};

// Calls visit(stream, i) for `heads` streams from `first` on, to work on the chunk at `start`.
// Neighboring heads take turns because their rows lie side by side: memory delivers those much
// faster than one head's rows, which have gaps between them.
template <class Visit>
FT_INLINE void in_turns(const ScanCall& call, const Stream& first, Index heads, Index start,
                        Tensors by_key, Tensors by_query, Visit visit) {
  for (Index i = 0; i < heads; ++i) {
    const bool last = i + 1 == heads;
    announce(call, first.neighbor(last ? 0 : i + 1), last ? start + first.chunk : start, by_key,
             by_query);
    visit(first.neighbor(i), i);
  }
}
