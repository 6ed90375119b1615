// The feature maps of queries and keys.
#pragma once

#include "scan/rows.h"
#include "scan/streams.h"

// Fills `rows`, and for unit features `inverse_norms`.
void read_features(Feature feature, const Rows& source, Range tokens, Matrix rows,
                   float* inverse_norms);

// The features of a chunk's queries or keys.
class Features : public Buffer {
  const Feature feature_;
  const Index width_;
  float inverse_norms_[kChunk];

 public:
  explicit Features(const ScanCall& call)
      : Buffer(kChunk, call.width()), feature_(call.feature), width_(call.width()) {}
  void read(const Rows& source, Range tokens) {
    read_features(feature_, source, tokens, *this, inverse_norms_);
  }
  // Makes a token padding, whatever it held.
  void erase(Index t) {
    std::fill_n((*this)[t], whole_vectors(width_), 0.f);
    inverse_norms_[t] = 0;
  }
  // Takes the gradient of the features back to the input, and writes it. Spoils `gradient`.
  void write_gradient(Matrix gradient, const Destination& target, Range tokens) const;
};
