// The weight, the bias and the multiplier as one row sees them, and where that row's terms of their gradients go.
#pragma once
#include "cpu/kernels/pack.h"

namespace fused_norm::cpu {
namespace {

constexpr Tail kScalar{0, 1};

inline Vector parameter_row(const Problem& problem, const Parameter& parameter, int64_t row) {
  return {parameter.data ? parameter.for_row(row, problem.sets) : nullptr, parameter.dtype};
}

struct Affine {
  Vector weight, bias;
  bool zero_centered;

  Affine(const Problem& problem, int64_t row)
      : weight{problem.weight.for_row(row, problem.sets), problem.weight.dtype},
        bias(parameter_row(problem, problem.bias, row)),
        zero_centered(problem.zero_centered) {}

  // The weight with the 1 of `zero_centered`.
  template <typename At>
  Pack full_weight(At at) const {
    if (!weight.data) return filled(1);
    Pack values = load(weight, at);
    return zero_centered ? values + filled(1) : values;
  }

  template <typename At>
  Pack apply(const Pack& xhat, At at) const {
    Pack factor = full_weight(at);
    return bias.data ? multiply_add(xhat, factor, load(bias, at)) : xhat * factor;
  }
};

class Multiplier {
 public:
  Multiplier(const Problem& problem, int64_t row)
      : values_(parameter_row(problem, problem.multiplier, row)),
        is_scalar_(problem.multiplier.is_scalar),
        scalar_(values_.data && is_scalar_ ? load(values_, kScalar).part[0][0] : 0) {}

  template <typename At>
  Pack times(const Pack& x, At at) const {
    if (!values_.data) return x;
    return x * (is_scalar_ ? filled(scalar_) : load(values_, at));
  }

 private:
  Vector values_;
  bool is_scalar_;
  float scalar_;
};

// A row's terms are the gradient itself if that varies by row, and else they join the sums of the row's slab.
class GradientTerms {
 public:
  GradientTerms(const Parameter& gradient, int64_t row, float* sums)
      : own_row_{gradient.by_row() && gradient.data ? gradient.at(row) : nullptr, gradient.dtype},
        sums_(as_row(gradient.data ? sums : nullptr)) {}

  bool wanted() const { return sums_.data || own_row_.data; }

  template <typename At>
  void add(At at, const Pack& terms) const {
    const Whole padded{at.column};  // the sums run to a whole pack
    if (sums_.data) return store(sums_, padded, load(sums_, padded) + terms);
    if (own_row_.data) store(own_row_, at, terms);
  }

  template <typename At>
  void add_product(At at, const Pack& a, const Pack& b) const {
    const Whole padded{at.column};
    if (sums_.data) return store(sums_, padded, multiply_add(a, b, load(sums_, padded)));
    if (own_row_.data) store(own_row_, at, a * b);
  }

 private:
  Vector own_row_, sums_;
};

}  // namespace
}  // namespace fused_norm::cpu
