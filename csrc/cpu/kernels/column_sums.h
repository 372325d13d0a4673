// The last step of the parameters' gradients: the sum over the slabs.
#pragma once
#include "cpu/kernels/saved.h"

namespace fused_norm::cpu {
namespace {

// Sums `count` packs in double.
template <typename Term>
Pack sum_in_double(int64_t count, Term term) {
  double totals[kPack] = {};
  float terms[kPack];
  for (int64_t index = 0; index < count; ++index) {
    Pack pack = term(index);
    if (count == 1) return pack;
    store(as_row(terms), Whole{0}, pack);
    for (int i = 0; i < kPack; ++i) totals[i] += terms[i];
  }
  for (int i = 0; i < kPack; ++i) terms[i] = static_cast<float>(totals[i]);
  return load(as_row(terms), Whole{0});
}

[[gnu::flatten]] void sum_slabs(const Parameter& gradient, const Slabs& slabs, const Sums& sums, int64_t set,
                                Range columns) {
  const bool by_set = gradient.varies == Varies::kBySet;
  const int64_t count = by_set ? slabs.count : slabs.count * slabs.sets, step = by_set ? slabs.sets : 1;
  Vector result{gradient.at(set), gradient.dtype}, first = as_row(sums.data);
  const int64_t pitch = sums.pitch;
  for_each_pack(columns, [&](auto at) {
    const auto slab_sum = [&](int64_t slab) { return load(first, Whole{(slab * step + set) * pitch + at.column}); };
    store(result, at, sum_in_double(count, slab_sum));
  });
}

[[gnu::flatten]] void sum_rows(const BackwardArgs& given, const Slabs& slabs, Range columns) {
  BackwardArgs args = given;
  args.weight.varies = args.bias.varies = Varies::kNever;  // as the caller knows, and the compiler does not
  for_each_pack(columns, [&](auto at) {
    const auto write_sum = [&](const Parameter& gradient, auto add) {
      const auto slab_sum = [&](int64_t slab) {
        Pack sum = filled(0);
        for (int64_t row = slab * slabs.rows; row < smaller((slab + 1) * slabs.rows, args.rows); ++row)
          sum = add(row, load(row_of(args.grad_output, row), at), sum);
        return sum;
      };
      if (gradient.data) store({gradient.data, gradient.dtype}, at, sum_in_double(slabs.count, slab_sum));
    };
    write_sum(args.grad_weight, [&](int64_t row, const Pack& dy, const Pack& sum) {
      Saved saved(args, row);  // RMSNorm's has a mean of 0
      return multiply_add(dy, to_xhat<Norm::kLayer>(args, saved, load(saved.values, at), at), sum);
    });
    write_sum(args.grad_bias, [](int64_t, const Pack& dy, const Pack& sum) { return sum + dy; });
  });
}

}  // namespace
}  // namespace fused_norm::cpu
