// The activations of a feed-forward network, and their derivatives.
#pragma once

#include "core/arguments.h"
#include "core/vector_math.h"

enum class Activation : uint64_t {
  kNone = word("none"),
  kRelu = word("relu"),
  kGelu = word("gelu"),
  kSilu = word("silu"),
  kSigmoid = word("sigmoid"),
  kSwiglu = word("swiglu"),  // silu of a row's first half, times its second half.
};

FT_INLINE Vec logistic(Vec x) {
  const Vec small = exp(-max(-x, x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

FT_INLINE Vec bell(Vec x) { return exp(-0.5f * x * x); }

// The normal distribution function, through erfc by Abramowitz and Stegun's 7.1.26.
FT_INLINE Vec normal_below(Vec x) {
  constexpr float kTerms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                              0.254829592f};
  const Vec t = 1 / (1 + 0.3275911f * 0.707106781f * max(-x, x));
  Vec sum{};
  FT_UNROLL for (float term : kTerms) sum = (sum + term) * t;
  const Vec tail = 0.5f * sum * bell(x);
  return x < 0 ? tail : 1 - tail;
}

// For swiglu, this and the next give the part that belongs to the first half. NaN stays NaN.
FT_INLINE Vec activated(Activation activation, Vec x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kRelu) return max(Vec{}, x);
  if (activation == Activation::kGelu) return x * normal_below(x);
  return activation == Activation::kSigmoid ? logistic(x) : x * logistic(x);
}

// The gradient of x, given that of activated(x).
FT_INLINE Vec pulled_back(Activation activation, Vec x, Vec gradient) {
  if (activation == Activation::kNone) return gradient;
  if (activation == Activation::kRelu) return x <= 0 ? Vec{} : gradient;
  if (activation == Activation::kGelu) {
    return gradient * (normal_below(x) + 0.398942280f * x * bell(x));
  }
  const Vec gate = logistic(x);
  return gradient * gate * (activation == Activation::kSigmoid ? 1 - gate : 1 + x * (1 - gate));
}
