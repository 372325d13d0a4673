// A gate's activation and its derivative.
#pragma once
#include "cpu/kernels/pack.h"

namespace fused_norm::cpu {
namespace {

// 1 / (1 + exp(-gate)), within 5 roundings. It is 0 below a gate of -88.4, and NaN stays NaN.
inline Floats sigmoid(Floats gate) {
  // Beyond these limits the result does not change. At the lower one, 2**n has the bits of infinity.
  gate = splat(-89) > gate ? splat(-89) : gate;
  gate = splat(20) < gate ? splat(20) : gate;
  // exp(-gate) = 2**n * exp(-rest). Adding the carrier rounds n, and leaves its biased exponent in the lowest bits.
  const Floats carrier = splat(0x1.8p23f + 127);
  const Floats carried = multiply_add(gate, splat(-1.44269504f), carrier), n = carried - carrier;
  const Floats rest = multiply_add(n, splat(-2.12194440e-4f), multiply_add(n, splat(0.693359375f), gate));  // ln 2
  constexpr float kCoefficients[] = {0.041898392f, -0.1666764f, 0.49999145f, -0.9999997f, 1};  // a minimax fit
  Floats fraction = splat(-0.008290229f);
#pragma GCC unroll 5
  for (const float coefficient : kCoefficients) fraction = multiply_add(fraction, rest, splat(coefficient));
  return 1 / multiply_add(fraction, Floats(Words(carried) << 23), splat(1));
}

class Activated {
 public:
  template <typename At>
  Activated(const Problem& problem, Vector gate, At at) : is_silu_(problem.gate.activation == Activation::kSilu) {
    Pack gates = load(gate, at);
    sigma_ = map([](Floats x) { return sigmoid(x); }, gates);
    value_ = is_silu_ ? gates * sigma_ : sigma_;
  }

  const Pack& value() const { return value_; }

  Pack derivative() const {
    Pack complement = filled(1) - sigma_;
    return is_silu_ ? multiply_add(value_, complement, sigma_) : value_ * complement;
  }

 private:
  bool is_silu_;
  Pack sigma_, value_;
};

inline bool gates_first(const Problem& problem) { return problem.gate.data && problem.gate.first; }
inline bool gates_last(const Problem& problem) { return problem.gate.data && !problem.gate.first; }

}  // namespace
}  // namespace fused_norm::cpu
