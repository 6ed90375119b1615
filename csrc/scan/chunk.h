// What the scan's two passes share. A chunk's queries meet its own keys through a small matrix of
// affinities, and all earlier keys through the state. The delta rule is the same scan on other
// values: it writes u = beta (v - what the state already recalls for the key).
#pragma once

#include "scan/decay.h"
#include "scan/features.h"
#include "scan/state.h"

// The keys and values of up to kChunk tokens.
struct Chunk {
  const ScanCall& call;
  Range tokens{};
  bool real[kChunk], any_real = false;  // A chunk of nothing but padding sets nothing below.
  Features keys;
  Buffer values;  // What is written to the state: v, or u.
  Decay decay;
  // For the delta rule: u = beta * errors, and the affinities between keys.
  float beta[kChunk];
  Buffer errors, overlaps;

  explicit Chunk(const ScanCall& call);
  Index count() const { return tokens.size(); }
  // `state` is the one before these tokens. `scratch` is kChunk x E, here and below.
  void read(const Stream& stream, Range next, const State& state, Matrix scratch);
  // target[i][j] = q_i . k_j, decayed from j to i, for j <= i; else 0.
  void affinities(Matrix queries, Matrix target) const;
  void write_to(State& state, Matrix scratch) const;
  // Keeps the lower triangle of a chunk's matrix, from `skipped` diagonals down, and decays it.
  void keep_lower(Matrix square, int skipped) const;

 private:
  void correct_values(const State& state, Matrix scratch);
};
