// One token. The old state is fetched once and the new one written once, each where it lies.
#include "core/runtime.h"
#include "scan/features.h"

namespace {

class Step {
  enum Row { kKey, kQuery, kDecay, kKeySum, kValue, kNumerator, kRows };

  const ScanForward& call_;
  const Index width_, value_width_;
  Buffer rows_;
  Buffer spare_state_{0, 0};  // Only for a state that is absent, or not in whole vectors.

  Matrix spare_state() {
    if (!spare_state_.data) spare_state_ = Buffer(width_, value_width_);
    return spare_state_;
  }

  void read_row(const Tensor& tensor, Index n, Index h, Row row) {
    float inverse_norm;
    read_features(call_.feature, Rows::of_head(tensor, n, h), {0, 1}, rows_.from(row, 0),
                  &inverse_norm);
  }

  void read_decay(Index n, Index g) {
    float* decay = rows_[kDecay];
    if (call_.gated()) {
      Rows::of_head(call_.log_decay, n, g).read(0, decay);
      for (Index e = 0; e < width_; e += kLanes) store(decay + e, exp(load(decay + e)));
      return;
    }
    float logarithm[kLanes] = {};
    if (call_.log_decay) read_gates(call_.log_decay, n, g, 0, 1, logarithm);
    const Vec factor = exp(splat(logarithm[0]));
    for (Index e = 0; e < width_; e += kLanes) store(decay + e, factor);
  }

  Matrix old_memory(Index n, Index g) {
    if (!call_.memory) {
      fill(spare_state(), width_, value_width_, [](Index, Index) { return Vec{}; });
      return spare_state_;
    }
    const Rows rows = Rows::of_matrix(call_.memory, n, g);
    return rows.is_whole_vectors() ? rows.in_place(0) : rows.view(0, width_, spare_state());
  }

  // The delta rule writes beta (v - what the decayed state recalls for the key).
  void correct_value(Index n, Index g, Matrix memory) {
    float beta[kLanes], *value = rows_[kValue];
    read_gates(call_.beta, n, g, 0, 1, beta);
    const float *key = rows_[kKey], *decay = rows_[kDecay];
    sum_rows(
        width_, value_width_,
        [=](Index e, Index d) { return load(memory[e] + d) * (key[e] * decay[e]); },
        [=, rate = beta[0]](Index d, Vec recalled) {
          store(value + d, (load(value + d) - recalled) * rate);
        });
  }

  void answer(Index n, Index h, Matrix memory) {
    read_row(call_.q, n, h, kQuery);
    float *query = rows_[kQuery], *numerator = rows_[kNumerator], factor = call_.scale;
    sum_rows(
        width_, value_width_, [=](Index e, Index d) { return load(memory[e] + d) * query[e]; },
        [=](Index d, Vec total) { store(numerator + d, total); });
    if (call_.normalize) {
      const float denominator =
          sum(products(query, rows_[kKeySum], width_)) * factor + float(call_.eps);
      if (call_.denominators) call_.denominators.at<float>(n, 0, h) = denominator;
      if (denominator != 0) factor /= denominator;
    }
    Rows::of_head(call_.output, n, h).write(0, numerator, factor);
  }

  void absorb(Index n, Index g, Matrix before, Matrix after) {
    read_row(call_.k, n, g, kKey);
    Rows::of_head(call_.v, n, g).read(0, rows_[kValue]);
    read_decay(n, g);
    const float *key = rows_[kKey], *value = rows_[kValue], *decay = rows_[kDecay];
    if (call_.beta) correct_value(n, g, before);
    for (Index e = 0; !call_.beta && e < width_; e += kLanes) {
      store(rows_[kKeySum] + e, load(rows_[kKeySum] + e) * load(decay + e) + load(key + e));
    }
    // Row by row, which is the order in memory.
    for (Index e = 0, width = width_, value_width = value_width_; e < width; ++e) {
      const float kept = decay[e], weight = key[e], *old = before[e];
      float* row = after[e];
      for (Index d = 0; d < value_width; d += kLanes) {
        store(row + d, load(old + d) * kept + load(value + d) * weight);
      }
    }
  }

 public:
  explicit Step(const ScanForward& call)
      : call_(call),
        width_(call.width()),
        value_width_(call.value_width()),
        rows_(kRows, std::max(width_, value_width_)) {}

  void operator()(Index task) {
    const Index n = task / call_.key_heads(), g = task % call_.key_heads(), group = call_.group();
    std::fill_n(rows_[kKeySum], whole_vectors(width_), 0.f);
    if (call_.key_sum) key_sum_row(call_.key_sum, n, g).read(0, rows_[kKeySum]);
    const Rows target = Rows::of_matrix(call_.final_memory, n, g);
    const bool real = call_.k.size[1] && call_.key_mask.allows(n, 0);
    const bool in_place = real && target.is_whole_vectors();
    const Matrix before = old_memory(n, g);
    const Matrix after = in_place ? target.in_place(0) : real ? spare_state() : before;
    if (real) absorb(n, g, before, after);
    for (Index h = g * group; h < (g + 1) * group; ++h) answer(n, h, after);
    for (Index e = 0; call_.final_memory && !in_place && e < width_; ++e) target.write(e, after[e]);
    if (call_.final_key_sum) key_sum_row(call_.final_key_sum, n, g).write(0, rows_[kKeySum]);
  }
};

}  // namespace

void scan_step(const ScanForward& call) {
  const Index heads = call.sequences() * call.key_heads();
  const double state = double(call.width()) * call.value_width();
  prepare_output(call.final_memory);
  run_tasks(heads, threads_for(state * heads * (call.group() + 2), call.threads),
            [&] { return Step(call); });
}
