// Products of a chunk's decays. A decay per head is held as one vector of equal lanes.
#pragma once

#include "scan/streams.h"

class Decay {
  const ScanCall& call_;
  const Index column_mask_;
  bool active_ = false;

 public:
  Buffer step, from_start, to_end;  // kChunk x E: at t, from the start through t, and after t
  Buffer across;                    // 1 x E: over the whole chunk
  Buffer between;                   // kChunk x kChunk: after j through i, if the decay is per head

  explicit Decay(const ScanCall& call);
  // False if the call has no decay, or the chunk no real token. The products are then unset.
  explicit operator bool() const { return active_; }
  void read(const Stream& stream, Range tokens, const bool* real);
  // rows * factors, in `target`; or the rows themselves if there is no decay.
  Matrix scaled(Matrix rows, Matrix factors, Index count, Matrix target) const;
  // How a product lands on a state that crosses this chunk, whose channels are rows or columns.
  Onto onto(Onto::Mode channels) const { return active_ ? Onto{channels, across.data} : kAdd; }
};
