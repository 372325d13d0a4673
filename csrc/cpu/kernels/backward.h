// Backward: with q = dy * scale, dx = rstd * (q - mean(q) - xhat * mean(q * xhat)). RMSNorm has no mean(q).
#pragma once
#include "cpu/kernels/plain.h"
#include "cpu/kernels/row.h"

namespace fused_norm::cpu {
namespace {

// What forward left of one row.
struct Saved {
  Vector values;
  float mean, rstd;
};

inline Saved saved_row(const BackwardArgs& args, int64_t row) {
  return {row_of(args.saved, row), args.mean ? args.mean[row] : 0, args.rstd[row]};
}

// No true xhat exceeds sqrt(width), so a larger one means that the scale has vanished, and counts as 0.
template <typename At>
Pack rebuild_xhat(const BackwardArgs& args, const Pack& y, At at) {
  const Pack scaled = args.bias.data ? y - load(args.bias, at) : y;
  if (!args.weight.data) return scaled;
  const float limit = 2 * __builtin_sqrtf(args.width);
  const auto divide = [=](Floats value, Floats scale) {
    const Ints plausible = Floats(magnitude_bits(value)) < limit * Floats(magnitude_bits(scale));
    return Floats(select(plausible, Words(value / scale), Words(value * 0)));
  };
  return map(divide, scaled, load_scale(args, at));
}

[[gnu::flatten]] bool can_rebuild_all(const Problem& problem, DType output) {
  int failures = 0;
  for_each_pack({0, problem.width}, [&](auto at) {
    float weights[kPack], biases[kPack];
    store(as_row(weights), Whole{0}, load_scale(problem, at));
    store(as_row(biases), Whole{0}, problem.bias.data ? load(problem.bias, at) : filled(0));
    const int count = static_cast<int>(smaller(kPack, problem.width - at.column));
    for (int i = 0; i < count; ++i) failures += !can_rebuild(weights[i], biases[i], output);
  });
  return failures == 0;
}

template <Norm kNorm, typename At>
Pack load_xhat(const BackwardArgs& args, const Saved& saved, At at) {
  const Pack x = load(saved.values, at);
  if (args.from_output) return rebuild_xhat(args, x, at);
  return (kNorm == Norm::kLayer ? x - filled(saved.mean) : x) * filled(saved.rstd);
}

template <Norm kNorm, typename Kind>
[[gnu::noinline, gnu::flatten]] void backward_rows(const BackwardArgs& given, Range rows, float* weight_floats,
                                                   float* bias_floats) {
  using At = typename Kind::At;
  const BackwardArgs args = Kind::pin(given);
  const Vector weight_sums = as_row(weight_floats), bias_sums = as_row(bias_floats);
  const bool wants_rows = args.grad_input.data || args.grad_residual.data;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Saved saved = saved_row(args, row);
    const Vector grad_output = row_of(args.grad_output, row), result = result_to_prefetch(args, args.grad_input, row);
    const auto [mean_q, mean_q_xhat] = row_means<At>(args.width, [&](auto at, Pack& qs, Pack& q_xhats) {
      if (result.data) prefetch(result, at);
      const Pack dy = load(grad_output, at);
      const Whole padded{at.column};  // the sums run to a whole pack
      if (bias_sums.data) store(bias_sums, padded, load(bias_sums, padded) + dy);
      if (!weight_sums.data && !wants_rows) return;
      const Pack xhat = inside(at, load_xhat<kNorm>(args, saved, at));
      if (weight_sums.data) store(weight_sums, padded, multiply_add(dy, xhat, load(weight_sums, padded)));
      if (!wants_rows) return;
      const Pack q = dy * load_scale(args, at);
      if (kNorm == Norm::kLayer) qs = qs + q;
      q_xhats = multiply_add(q, xhat, q_xhats);
    });
    if (!wants_rows) continue;

    const float shift = static_cast<float>(-mean_q), slope = static_cast<float>(-mean_q_xhat);
    const Vector grad_residual_out = row_of(args.grad_residual_out, row);
    const Vector grad_input = row_of(args.grad_input, row), grad_residual = row_of(args.grad_residual, row);
    const int64_t next = row_to_prefetch(args, row, 1);
    const Vector next_grad_output = row_of(args.grad_output, next), next_saved = row_of(args.saved, next);
    Mask mask;
    for_each_pack<At>({0, args.width}, [&](auto at) {
      prefetch(next_grad_output, at);
      prefetch(next_saved, at);
      const Pack dy = load(grad_output, at), scale = load_scale(args, at);
      Pack dx = kNorm == Norm::kLayer ? multiply_add(dy, scale, filled(shift)) : dy * scale;
      dx = multiply_add(load_xhat<kNorm>(args, saved, at), filled(slope), dx) * filled(saved.rstd);
      if (grad_residual_out.data) dx = dx + load(grad_residual_out, at);
      if (grad_residual.data) store(grad_residual, at, dx);
      if (!grad_input.data) return;
      store(grad_input, at, args.dropout.seed ? dx * mask.multipliers(args, row, at.column) : dx);
    });
  }
  if (!std::is_same_v<At, Paired>) return;
  for_each_pack({0, args.width}, [&](auto at) {
    if (weight_sums.data) store(weight_sums, at, in_order<At>(load(weight_sums, at)));
    if (bias_sums.data) store(bias_sums, at, in_order<At>(load(bias_sums, at)));
  });
}

void backward(const BackwardArgs& args, Range rows, float* weight_sums, float* bias_sums) {
  const size_t bytes = (args.width + kPack - 1) / kPack * sizeof(Pack);
  if (weight_sums) std::memset(weight_sums, 0, bytes);
  if (bias_sums) std::memset(bias_sums, 0, bytes);
  with_kind(args, [&](auto kind) {
    using Kind = decltype(kind);
    const auto kernel = args.norm == Norm::kLayer ? backward_rows<Norm::kLayer, Kind> : backward_rows<Norm::kRms, Kind>;
    kernel(args, rows, weight_sums, bias_sums);
  });
}

// Sums the slabs' sums in double. `add(row, sum)` adds a row's term, for a slab whose sum was not kept.
template <typename Add>
Pack sum_slabs(const Slabs& slabs, float* kept, int64_t rows, int64_t column, Add add) {
  const auto slab_sum = [&](int64_t slab) {
    if (kept) return load(as_row(kept), Whole{slab * slabs.pitch + column});
    Pack sum = filled(0);
    for (int64_t row = slab * slabs.rows; row < (slab + 1) * slabs.rows && row < rows; ++row) sum = add(row, sum);
    return sum;
  };
  double totals[kPack] = {};
  float terms[kPack];
  for (int64_t slab = 0; slab < slabs.count; ++slab) {
    const Pack sum = slab_sum(slab);
    if (slabs.count == 1) return sum;
    store(as_row(terms), Whole{0}, sum);
    for (int i = 0; i < kPack; ++i) totals[i] += terms[i];
  }
  for (int i = 0; i < kPack; ++i) terms[i] = static_cast<float>(totals[i]);
  return load(as_row(terms), Whole{0});
}

[[gnu::flatten]] void sum_columns(const BackwardArgs& given, const Slabs& slabs, Range columns) {
  const BackwardArgs args = given;
  for_each_pack(columns, [&](auto at) {
    const auto dy = [&](int64_t row) { return load(row_of(args.grad_output, row), at); };
    const auto add_dy = [&](int64_t row, const Pack& sum) { return sum + dy(row); };
    const auto add_dy_xhat = [&](int64_t row, const Pack& sum) {  // RMSNorm's saved mean is 0
      return multiply_add(dy(row), load_xhat<Norm::kLayer>(args, saved_row(args, row), at), sum);
    };
    if (args.grad_weight.data)
      store(args.grad_weight, at, sum_slabs(slabs, slabs.weight_sums, args.rows, at.column, add_dy_xhat));
    if (args.grad_bias.data) store(args.grad_bias, at, sum_slabs(slabs, slabs.bias_sums, args.rows, at.column, add_dy));
  });
}

}  // namespace
}  // namespace fused_norm::cpu
