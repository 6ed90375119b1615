// What a scan carries from chunk to chunk.
#pragma once

#include <vector>

#include "scan/streams.h"

// The memory S (E x D) and the key sum z, or their gradients.
struct State {
  Index width, value_width;
  Buffer memory, key_sum;
  bool blank = true;  // Known to be zeros, so that products with it can be left out.
  // After `turn`, the memory's transpose (D x E). Chunks are then written to that alone.
  Buffer turned{0, 0};
  bool is_turned = false;

  explicit State(const ScanCall& call)
      : width(call.width()),
        value_width(call.value_width()),
        memory(width, value_width),
        key_sum(1, width) {}
  void clear();
  void copy(const State& other);
  void scale(const float* row_factors);
  void add(const State& other);
  void turn();
  // Absent tensors read as zeros.
  void read(const Tensor& memories, const Tensor& key_sums, const Stream& stream);
  void write(const Tensor& memories, const Tensor& key_sums, const Stream& stream) const;
};

// Many states in one allocation, which gets huge pages if it is large.
class Checkpoints {
  Buffer memories_{0, 0}, key_sums_{0, 0};
  std::vector<bool> blank_;

 public:
  void reserve(Index count, const State& like);
  void save(Index number, const State& state);
  void restore(Index number, State& state) const;
};
