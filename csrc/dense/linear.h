// y = activation(x W^T + bias) + addend, summed in floats and rounded once.
#pragma once

#include "core/tensor.h"
#include "dense/activation.h"

// x and W may have any strides, so the products of a backward pass are calls on transposed views.
struct LinearCall {
  FT_FIELDS(
  Tensor x;  // (rows, depth)
  Tensor weight, bias;  // (parts * outputs, depth), and (parts * outputs) or absent.
  Tensor addend, y;  // (rows, outputs). The first may be absent, and the second is contiguous.
  Activation activation;
  Index threads;
  )

  Index rows() const { return x.size[0]; }
  Index depth() const { return x.size[1]; }
  Index outputs() const { return y.size[1]; }
  Index parts() const { return joins_halves(activation) ? 2 : 1; }
  // Reading an entry of W takes about as long as multiplying it with four rows.
  double work() const { return double(rows() + 4) * depth() * weight.size[0]; }
};

// A rectangle of a matrix.
struct Area {
  Index row, rows, column, columns;
};

constexpr Index kWidestFinish = 256;
// Turns the sums of each part into an area of y. It overwrites them.
void finish(const LinearCall& call, const Matrix* sums, Area area);

// Panels round the rows up to whole vectors, which wastes most where those are widest.
constexpr Index kMostDotRows = kLanes == 16 ? 24 : 15;
// For up to so many rows, and W with contiguous rows. It runs at the speed of reading W.
void linear_by_dots(const LinearCall& call);
constexpr Index kMostColumnRows = 6;
// For up to so many rows, and W with contiguous columns. Likewise.
void linear_by_columns(const LinearCall& call);
// For anything. It runs at the speed of the arithmetic.
void linear_by_panels(const LinearCall& call);
