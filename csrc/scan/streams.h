// How a scan's tokens are shared among threads, and how they are fetched.
#pragma once

#include <cstdlib>

#include "scan/call.h"

constexpr Index kChunk = kLanes == 16 ? 32 : 16;  // The most tokens that are taken at a time.

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  // Cut into pieces of |step| from the beginning on: the first, or for a negative step the last.
  Range next(Index step) const {
    if (step > 0 || begin == end) return {begin, std::min(begin + std::abs(step), end)};
    return {end - 1 - (size() - 1) % -step, end};
  }
  // Removes that piece, and returns it.
  Range take(Index step) {
    const Range piece = next(step);
    step > 0 ? begin = piece.end : end = piece.begin;
    return piece;
  }
};

// One sequence and key head, or one of the segments that threads cut it into.
struct Stream {
  Index sequence, n, g;
  Range queries, keys;
  bool starts_sequence, ends_sequence;

  Stream neighbor(Index offset) const {
    Stream other = *this;
    other.g += offset;
    return other;
  }
};

// Lists a stream's rows of these tensors as upcoming. Null and absent tensors are passed over.
void announce(const ScanCall& call, const Stream& stream, Range tokens, Tensors by_key,
              Tensors by_query = {});

// An output to announce, or null if it is written past the caches.
inline const Tensor* unless_streamed(const Tensor& output) {
  return is_worth_streaming(output) ? nullptr : &output;
}

// Cuts the call into streams. Long sequences are segmented only if threads would otherwise idle.
struct Streams {
  const ScanCall& call;
  Index threads, segments = 1;

  explicit Streams(const ScanCall& call);
  Index count() const { return call.sequences() * call.key_heads() * segments; }
  Stream operator[](Index task) const;
  // How many neighboring heads a thread can take together, without leaving another thread idle,
  // if each keeps so many states.
  Index bundle(Index states) const;
  // Has the system back fresh outputs with memory, each huge page at one thread's request.
  void prepare(Tensors outputs) const;
};
