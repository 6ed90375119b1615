#include "scan/features.h"

#include <cmath>

void read_features(Feature feature, const Rows& source, Range tokens, Matrix rows,
                   float* inverse_norms) {
  constexpr float kNormEpsilon = 1e-6f;
  const Index start = tokens.begin, count = tokens.size(), width = source.width;
  if (feature == Feature::kIdentity) return source.read(start, count, rows);
  const Matrix x = source.view(start, count, rows);
  if (feature == Feature::kUnit) {
    for (Index t = 0; t < count; ++t) {
      inverse_norms[t] = 1 / std::sqrt(sum(products(x[t], x[t], width)) + kNormEpsilon);
    }
    return fill(rows, count, width, [x, factors = inverse_norms](Index t, Index e) {
      return load(x[t] + e) * factors[t];
    });
  }
  fill(rows, count, width, [x](Index t, Index e) FT_INLINE_LAMBDA {
    const Vec entries = load(x[t] + e);
    return entries > 0 ? entries + 1 : exp(entries);
  });
  for (Index t = 0; width % kLanes && t < count; ++t) {  // The padding's zeros became ones.
    float* tail = rows[t] + width / kLanes * kLanes;
    store(tail, lane_numbers() < int32_t(width % kLanes) ? load(tail) : Vec{});
  }
}

void Features::write_gradient(Matrix gradient, const Destination& target, Range tokens) const {
  const Matrix phi = *this;
  const auto write = [&](auto entries) FT_INLINE_LAMBDA {
    target.write(tokens.begin, tokens.size(), gradient, entries);
  };
  switch (feature_) {
    case Feature::kIdentity:
      return write([=](Index t, Index e) { return load(gradient[t] + e); });
    case Feature::kElu:
      return write([=](Index t, Index e) {
        const Vec features = load(phi[t] + e);
        return load(gradient[t] + e) * (features > 1 ? splat(1) : features);
      });
    case Feature::kUnit:
      float along[kChunk];
      for (Index t = 0; t < tokens.size(); ++t)
        along[t] = sum(products(gradient[t], phi[t], width_));
      return write([=, &along, factors = inverse_norms_](Index t, Index e) {
        return (load(gradient[t] + e) - load(phi[t] + e) * along[t]) * factors[t];
      });
  }
}
