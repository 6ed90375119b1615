#include "dense/linear.h"

#include "dense/rowwise.h"

void finish(const LinearCall& call, const Matrix* sums, Area area) {
  const Activation activation = call.activation;
  const bool gated = call.parts() == 2;
  float bias[2][kWidestFinish];
  for (Index part = 0; part < call.parts(); ++part) {
    if (call.bias) {
      const Index first = part * call.outputs() + area.column;
      Rows::of_vector(call.bias).columns(first, area.columns).read(0, bias[part]);
    } else {
      std::fill_n(bias[part], whole_vectors(area.columns), 0.f);
    }
  }
  const Rows y = Rows::of_table(call.y).columns(area.column, area.columns);
  for (Index i = 0; i < area.rows; ++i) {
    float* row = sums[0][i];
    for (Index j = 0; j < area.columns; j += kLanes) {
      const Vec result = activated(activation, load(row + j) + load(bias[0] + j));
      store(row + j, gated ? result * (load(sums[1][i] + j) + load(bias[1] + j)) : result);
    }
    if (call.addend) {
      float spare[kWidestFinish];
      const Rows addend = Rows::of_table(call.addend).columns(area.column, area.columns);
      add_row(row, row_of(addend, area.row + i, spare), area.columns);
    }
    y.write(area.row + i, row);
  }
}

static void linear(const LinearCall& call) {
  if (!call.y.data) return;
  prepare_table(call.y);
  const bool by_dots = call.rows() <= kMostDotRows && call.weight.stride[1] == 1;
  by_dots ? linear_by_dots(call) : linear_by_panels(call);
}

FT_KERNEL(linear)
