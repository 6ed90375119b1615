// The activations of a feed-forward network, and their derivatives.
#pragma once

#include <cmath>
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

#if defined(FT_PICKS)
// The tail of the normal distribution, as a quartic around each multiple of kStep. The last is 0.
struct NormalTail {
  static constexpr int kTerms = 5;
  static constexpr float kStep = 0.375f;
  alignas(64) float terms[kTerms][kLanes] = {};

  // Each passes through the tail at Chebyshev's nodes.
  NormalTail() {
    const double inner = 0.2938926261, outer = 0.4755282581;
    for (int piece = 0; piece < kLanes - 1; ++piece) {
      const auto tail = [=](double r) {
        return std::erfc((piece + r) * kStep / std::sqrt(2.)) / 2;
      };
      const auto fit = [&](int term, auto part) {  // part(r) = low + high r^2
        const double high = (part(outer) - part(inner)) / (outer * outer - inner * inner);
        terms[term + 2][piece] = high, terms[term][piece] = part(inner) - high * inner * inner;
      };
      terms[0][piece] = tail(0);
      fit(1, [&](double r) { return (tail(r) - tail(-r)) / (2 * r); });
      fit(2, [&](double r) { return (tail(r) + tail(-r) - 2 * tail(0)) / (2 * r * r); });
    }
  }
};
inline const NormalTail kNormalTail;

// Within 2e-7, for size >= 0. It takes half the time of the form below.
FT_INLINE Vec normal_above(Vec size) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const Vec place = max(splat(1 - kLanes), size * (-1 / NormalTail::kStep));
  const Vec piece = kRounder - place, r = (kRounder - piece) - place;
  Vec sum = pick(kNormalTail.terms[NormalTail::kTerms - 1], (Ints)piece);
  FT_UNROLL for (int term = NormalTail::kTerms - 2; term >= 0; --term) {
    sum = sum * r + pick(kNormalTail.terms[term], (Ints)piece);
  }
  return sum;
}
#else
// For size >= 0, through erfc by Abramowitz and Stegun's 7.1.26.
FT_INLINE Vec normal_above(Vec size) {
  constexpr float kTerms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                              0.254829592f};
  const Vec t = 1 / (1 + 0.3275911f * 0.707106781f * size);
  Vec sum{};
  FT_UNROLL for (float term : kTerms) sum = (sum + term) * t;
  return 0.5f * sum * bell(size);
}
#endif

// The normal distribution function.
FT_INLINE Vec normal_below(Vec x) {
  const Vec tail = normal_above((Vec)((Bits)x & 0x7fffffff));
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
