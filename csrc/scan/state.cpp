#include "scan/state.h"

#include "scan/rows.h"

void State::clear() {
  memory.clear();
  key_sum.clear();
  blank = true, is_turned = false;
}

void State::copy(const State& other) {
  memory.copy(other.memory);
  key_sum.copy(other.key_sum);
  blank = other.blank;
}

void State::scale(const float* row_factors) {
  if (blank) return;
  for (Index e = 0; e < width; ++e) key_sum.data[e] *= row_factors[e];
  fill(memory, width, value_width,
       [=, rows = Matrix(memory)](Index e, Index d) { return load(rows[e] + d) * row_factors[e]; });
}

void State::add(const State& other) {
  for (Index e = 0; e < width; ++e) {
    key_sum.data[e] += other.key_sum.data[e];
    for (Index d = 0; d < value_width; d += kLanes)
      add_to(memory[e] + d, load(other.memory[e] + d));
  }
  blank = blank && other.blank;
}

void State::turn() {
  if (is_turned) return;
  if (!turned.data) turned = Buffer(whole_vectors(value_width), width);
  blank ? turned.clear() : transpose(turned, memory, width, value_width);
  is_turned = true;
}

void State::read(const Tensor& memories, const Tensor& key_sums, const Stream& stream) {
  const Index n = stream.sequence, g = stream.g;
  memories ? Rows::of_matrix(memories, n, g).read(0, width, memory) : memory.clear();
  key_sums ? key_sum_row(key_sums, n, g).read(0, key_sum.data) : key_sum.clear();
  blank = !memories && !key_sums, is_turned = false;
}

void State::write(const Tensor& memories, const Tensor& key_sums, const Stream& stream) const {
  if (memories) {
    const Rows rows = Rows::of_matrix(memories, stream.sequence, stream.g);
    for (Index e = 0; e < width; ++e) rows.write(e, memory[e]);
  }
  if (key_sums) key_sum_row(key_sums, stream.sequence, stream.g).write(0, key_sum.data);
}

void Checkpoints::reserve(Index count, const State& like) {
  if (count <= Index(blank_.size())) return;
  memories_ = Buffer(count, like.width * like.memory.stride);
  key_sums_ = Buffer(count, like.width);
  blank_.resize(count);
  prepare_output({reinterpret_cast<char*>(memories_.data),
                  Dtype::kFloat32,
                  {1, 1, count, memories_.stride},
                  {}});
}

void Checkpoints::save(Index number, const State& state) {
  std::copy_n(state.memory.data, state.width * state.memory.stride, memories_[number]);
  std::copy_n(state.key_sum.data, whole_vectors(state.width), key_sums_[number]);
  blank_[number] = state.blank;
}

void Checkpoints::restore(Index number, State& state) const {
  std::copy_n(memories_[number], state.width * state.memory.stride, state.memory.data);
  std::copy_n(key_sums_[number], whole_vectors(state.width), state.key_sum.data);
  state.blank = blank_[number];
}
