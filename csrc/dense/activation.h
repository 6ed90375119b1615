// The activations of a feed-forward network, and their derivatives.
#pragma once

#include <type_traits>

#include "core/arguments.h"
#include "core/vector_math.h"

enum class Activation : uint64_t {
  kNone = word("none"),
  kRelu = word("relu"),
  kGelu = word("gelu"),
  kTanhGelu = word("tanhgelu"),
  kSilu = word("silu"),
  kSigmoid = word("sigmoid"),
  kSwiglu = word("swiglu"),  // silu of a row's first half, times its second half.
  kGeglu = word("geglu"),    // Likewise with gelu.
};

FT_INLINE bool joins_halves(Activation activation) {
  return activation == Activation::kSwiglu || activation == Activation::kGeglu;
}

FT_INLINE bool is_gelu(Activation activation) {
  return activation == Activation::kGelu || activation == Activation::kGeglu;
}

// Calls visit(the activation as a constant), so that a loop is compiled for each.
template <class Visit>
FT_INLINE void with_constant(Activation activation, Visit visit) {
  const auto visit_if = [&](auto constant) FT_INLINE_LAMBDA {
    if (activation == constant) visit(constant);
  };
  visit_if(std::integral_constant<Activation, Activation::kNone>());
  visit_if(std::integral_constant<Activation, Activation::kRelu>());
  visit_if(std::integral_constant<Activation, Activation::kGelu>());
  visit_if(std::integral_constant<Activation, Activation::kTanhGelu>());
  visit_if(std::integral_constant<Activation, Activation::kSilu>());
  visit_if(std::integral_constant<Activation, Activation::kSigmoid>());
  visit_if(std::integral_constant<Activation, Activation::kSwiglu>());
  visit_if(std::integral_constant<Activation, Activation::kGeglu>());
}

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

// GELU's approximation by tanh is x * logistic(x * (kTanhLinear + kTanhCubic * x * x)).
constexpr float kTanhLinear = 1.595769122f, kTanhCubic = 0.044715f * kTanhLinear;

FT_INLINE Vec tanh_gate(Vec x) { return logistic(x * (kTanhLinear + kTanhCubic * x * x)); }

// Of two halves, this and the next give the part that belongs to the first. NaN stays NaN.
FT_INLINE Vec activated(Activation activation, Vec x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kRelu) return max(Vec{}, x);
  if (is_gelu(activation)) return x * normal_below(x);
  if (activation == Activation::kTanhGelu) return x * tanh_gate(x);
  return activation == Activation::kSigmoid ? logistic(x) : x * logistic(x);
}

// The gradient of x, given that of activated(x).
FT_INLINE Vec pulled_back(Activation activation, Vec x, Vec gradient) {
  if (activation == Activation::kNone) return gradient;
  if (activation == Activation::kRelu) return x <= 0 ? Vec{} : gradient;
  if (is_gelu(activation)) return gradient * (normal_below(x) + 0.398942280f * x * bell(x));
  if (activation == Activation::kTanhGelu) {
    const Vec gate = tanh_gate(x);
    return gradient * (gate + gate * (1 - gate) * x * (kTanhLinear + 3 * kTanhCubic * x * x));
  }
  const Vec gate = logistic(x);
  return gradient * gate * (activation == Activation::kSigmoid ? 1 - gate : 1 + x * (1 - gate));
}
