#include "dense/linear.h"

#include "dense/rowwise.h"

void finish(const LinearCall& call, const Matrix* sums, Area area) {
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
  const Rows addend = Rows::of_table(call.addend).columns(area.column, area.columns);
  const bool adds = bool(call.addend), is_direct = y.is_whole_vectors() && !adds;
  with_constant(call.activation, [&](auto activation) FT_INLINE_LAMBDA {
    const Matrix first = sums[0], second = sums[joins_halves(activation)];
    const Matrix target = is_direct ? y.in_place(area.row) : first;
    fill(target, area.rows, area.columns, [&](Index i, Index j) FT_INLINE_LAMBDA {
      const Vec result = activated(activation, load(first[i] + j) + load(bias[0] + j));
      return joins_halves(activation) ? result * (load(second[i] + j) + load(bias[1] + j)) : result;
    });
  });
  for (Index i = 0; !is_direct && i < area.rows; ++i) {
    float spare[kWidestFinish];
    if (adds) add_row(sums[0][i], row_of(addend, area.row + i, spare), area.columns);
    y.write(area.row + i, sums[0][i]);
  }
}

static void linear(const LinearCall& call) {
  if (!call.y.data) return;
  prepare_table(call.y);
  if (call.rows() <= kMostDotRows && call.weight.stride[1] == 1) return linear_by_dots(call);
  const bool by_columns = call.rows() <= kMostColumnRows && call.weight.stride[0] == 1;
  by_columns ? linear_by_columns(call) : linear_by_panels(call);
}

FT_KERNEL(linear)
