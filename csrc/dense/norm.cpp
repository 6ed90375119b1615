// y = norm(x + update) in one pass over memory, and the gradients of norm(x) in another. The norm
// is LayerNorm if `centred`, else RMSNorm.
#include "dense/rowwise.h"

namespace {

struct NormCall {
  FT_FIELDS(
  Tensor x, update, y;  // (rows, width). `update` may be absent.
  Tensor weight, bias;  // (width), or absent.
  double eps;
  Index centred, threads;
  )
};

struct NormBackwardCall {
  FT_FIELDS(
  Tensor x, weight, y_gradient, x_gradient;
  // (tasks, width) floats. Each task sums its own rows, so that no result depends on the threads.
  Tensor weight_gradients, bias_gradients;
  double eps;
  Index centred, threads;
  )
};

const float* vector_or(float absent, const Tensor& vector, Index width, Scratch& scratch) {
  float* spare = scratch.take(width);
  if (vector) return row_of(Rows::of_vector(vector), 0, spare);
  std::fill_n(spare, whole_vectors(width), absent);
  return spare;
}

// The sum of all lanes of term(j), for j = 0, kLanes, ... Four chains hide the latency of a sum.
template <class Term>
FT_INLINE float sum_of(Index width, Term term) {
  Vec sums[4] = {};
  Index j = 0;
  for (; j + 3 * kLanes < width; j += 4 * kLanes) {
    FT_UNROLL for (int v = 0; v < 4; ++v) sums[v] += term(j + v * kLanes);
  }
  for (; j < width; j += kLanes) sums[0] += term(j);
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

float mean_of(const float* row, Index width) {
  return sum_of(width, [=](Index j) { return load(row + j); }) / width;
}

float mean_product(const float* a, const float* b, Index width) {
  return sum_of(width, [=](Index j) { return load(a + j) * load(b + j); }) / width;
}

// Centres a padded row if asked, and returns the factor that then normalises it.
float standardise(float* row, Index width, bool centred, float eps) {
  if (centred) {
    const Vec mean = splat(mean_of(row, width));
    for (Index j = 0; j < width; j += kLanes) add_to(row + j, -mean);
    std::fill(row + width, row + whole_vectors(width), 0.f);
  }
  return 1 / std::sqrt(mean_product(row, row, width) + eps);
}

class Norm {
  const NormCall& call_;
  const Index width_ = call_.x.size[1];
  Scratch scratch_;
  const Matrix spare_ = scratch_.take(2, width_);
  const float* const weight_ = vector_or(1, call_.weight, width_, scratch_);
  const float* const bias_ = vector_or(0, call_.bias, width_, scratch_);

 public:
  explicit Norm(const NormCall& call) : call_(call) {}

  void operator()(Index i) {
    const Rows x = Rows::of_table(call_.x), y = Rows::of_table(call_.y);
    const Rows update = call_.update ? Rows::of_table(call_.update) : x;
    float* row = spare_[0];
    const float* first = row_of(x, i, row);
    const float* second = call_.update ? row_of(update, i, spare_[1]) : nullptr;
    // Several passes over one row leave the memory idle, unless it is asked for later ones.
    const auto fetch = [later = i + 2](const Rows& rows, Index j) FT_INLINE_LAMBDA {
      prefetch(uintptr_t(rows.data) + later * rows.row_bytes + j * rows.column_bytes);
    };
    for (Index j = 0, end = width_; j < end; j += kLanes) {
      fetch(x, j), fetch(update, j);
      store(row + j, second ? load(first + j) + load(second + j) : load(first + j));
    }
    const float factor = standardise(row, width_, call_.centred, call_.eps);
    const float *weight = weight_, *bias = bias_;
    float* target = y.is_whole_vectors() ? y.in_place(i).data : row;
    for (Index j = 0, end = width_; j < end; j += kLanes) {
      prefetch_to_write(uintptr_t(y.data) + (i + 2) * y.row_bytes + j * y.column_bytes);
      store(target + j, load(row + j) * factor * load(weight + j) + load(bias + j));
    }
    if (target == row) y.write(i, row);
  }
};

class NormBackward {
  const NormBackwardCall& call_;
  const Index width_ = call_.x.size[1];
  Scratch scratch_;
  const Matrix spare_ = scratch_.take(2, width_), sums_ = scratch_.take(2, width_);
  const float* const weight_ = vector_or(1, call_.weight, width_, scratch_);

  // With n the normalised row and g its gradient, that of x is
  // factor * (g - n * mean(g * n)), less factor * mean(g) if centred.
  void one_row(Index i) {
    const Index width = width_;
    float *normal = spare_[0], *gradient = spare_[1];
    float *weight_sums = sums_[0], *bias_sums = sums_[1];
    const float* weight = weight_;
    Rows::of_table(call_.x).read(i, normal);
    const float factor = standardise(normal, width, call_.centred, call_.eps);
    const float* y_gradient = row_of(Rows::of_table(call_.y_gradient), i, gradient);
    for (Index j = 0; j < width; j += kLanes) {
      const Vec n = load(normal + j) * factor, outer = load(y_gradient + j);
      add_to(weight_sums + j, outer * n);
      add_to(bias_sums + j, outer);
      store(normal + j, n);
      store(gradient + j, outer * load(weight + j));
    }
    const float along = mean_product(gradient, normal, width);
    const float mean = call_.centred ? mean_of(gradient, width) : 0;
    for (Index j = 0; j < width; j += kLanes) {
      store(gradient + j, (load(gradient + j) - mean - load(normal + j) * along) * factor);
    }
    Rows::of_table(call_.x_gradient).write(i, gradient);
  }

 public:
  explicit NormBackward(const NormBackwardCall& call) : call_(call) {}

  void operator()(Index task) {
    const Index rows = call_.x.size[0], share = ceil_div(rows, call_.bias_gradients.size[0]);
    fill(sums_, 2, width_, [](Index, Index) { return Vec{}; });
    for (Index i = task * share; i < std::min(rows, (task + 1) * share); ++i) one_row(i);
    Rows::of_table(call_.weight_gradients).write(task, sums_[0]);
    Rows::of_table(call_.bias_gradients).write(task, sums_[1]);
  }
};

void norm(const NormCall& call) {
  prepare_table(call.y);
  each_row<Norm>(call, call.y);
}

void norm_backward(const NormBackwardCall& call) {
  prepare_table(call.x_gradient);
  run_tasks(call.bias_gradients.size[0], threads_for_rows(call.x, call.threads),
            [&] { return NormBackward(call); });
}

}  // namespace

FT_KERNEL(norm)
FT_KERNEL(norm_backward)
