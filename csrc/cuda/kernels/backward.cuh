// The backward kernel, for both norms, and the traits of its instances. It reads each row once, for the input's
// gradient and the parameters'.
#pragma once
#include "cuda/device/column_sums.cuh"
#include "cuda/device/dropout.cuh"
#include "cuda/device/statistics.cuh"
#include "cuda/kernels/traits.cuh"

namespace fused_norm::cuda {

// Stages the weight, and with `from_output` the bias, which the block's first row loads for all. All threads must call
// it.
template <typename Tile>
FUSED_NORM_DEVICE void stage_parameters(const Slots<Tile>& weight_slots, const Slots<Tile>& bias_slots,
                                        const Tile& tile, const BackwardArgs& args, bool from_output) {
  if (threadIdx.y == 0) {
    ParameterLoad<Any, Tile> weight_load(args.weight, tile), bias_load(args.bias, tile);
    weight_load.start();
    if (from_output) bias_load.start();
    const auto weight = weight_load.as_weight(args);
    weight_slots.write(weight);
    if (from_output) {
      const auto bias = bias_load.as_bias();
      if (args.bias.data) bias_slots.write(bias);
      bool failed = false;
      unrolled<Tile::kElements>(
          [&](int i) { failed |= tile.has(i / Tile::kPack) && !can_rebuild(weight[i], bias[i], args.saved.dtype); });
      if (failed && args.rebuild_failed && blockIdx.x == 0) ptx::raise_flag(args.rebuild_failed);
    }
  }
  __syncthreads();
}

// xhat from forward's output. No true xhat exceeds sqrt(width), so a larger one means that the weight has vanished.
template <typename Values>
FUSED_NORM_DEVICE void rebuild_xhat(Values& y, const Values& weight, int width) {
  const float limit = 2 * width * rsqrtf(width);
  unrolled<Values::kCount>([&](int i) {
    const float xhat = __fdividef(y[i], weight[i]), nothing = y[i] * 0.f;  // which keeps a NaN
    y[i] = fabsf(xhat) < limit ? xhat : nothing;
  });
}

template <typename Traits>
__global__ void __launch_bounds__(Traits::kLaunchBound, 1) backward(const __grid_constant__ BackwardLaunch launch) {
  using Tile = typename Traits::Tile;
  using Values = typename Tile::Values;
  using Index = std::conditional_t<Traits::kGeneral, int64_t, uint32_t>;
  using Ring = cuda::Ring<Tile, Index>;
  constexpr bool kLayer = Traits::kNorm == Norm::kLayer;
  const auto each = [](auto use) { unrolled<Tile::kElements>(use); };
  const BackwardArgs& args = launch.args;
  const Layout& layout = launch.layout;
  const bool from_output = runs<Traits::kFromOutput>(args.from_output);
  const bool adds = runs<Traits::kGradResidualOut>(args.grad_residual_out.data);

  const Tile columns(args, layout);
  prefetch_parameters(args, columns);
  RowReducer<1 + kLayer, Traits::kGeneral> reducer(args, layout, columns.slice_width());
  const auto weight_slots = parameter_slots<Tile>(0), bias_slots = parameter_slots<Tile>(1);
  RowLoop<Index> loop(args, layout);
  Ring ring(layout);
  const typename Ring::template Stream<typename Traits::Saved> saved(ring, args.saved, columns);
  const typename Ring::template Stream<typename Traits::GradOutput> grad_output(ring, args.grad_output, columns);
  const typename Ring::template Stream<typename Traits::GradResidualOut> grad_residual_out(ring, args.grad_residual_out,
                                                                                           columns);
  const Columns<typename Traits::GradInput> grad_input(args.grad_input, columns);
  const Columns<typename Traits::GradResidual> grad_residual(args.grad_residual, columns);
  const auto fetch = [&](Index row) {
    const Tile tile = columns.only_if(loop.has(row));
    saved.fetch(ring, row, tile);
    grad_output.fetch(ring, row, tile);
    if (adds) grad_residual_out.fetch(ring, row, tile);
  };
  const auto load_statistics = [&](Index row) {
    Statistics<Traits::kNorm> loaded{};
    ptx::load_global<4>(&loaded.rstd, reinterpret_cast<const char*>(args.rstd + row), loop.has(row));
    if (kLayer) ptx::load_global<4>(&loaded.mean, reinterpret_cast<const char*>(args.mean + row), loop.has(row));
    return loaded;
  };

  ptx::wait_for_earlier_kernels();
  if (layout.has_dependent) ptx::start_dependent_kernel();
  ring.fill(loop, fetch);
  auto upcoming = load_statistics(loop.row());
  stage_parameters(weight_slots, bias_slots, columns, args, from_output);

  Values grad_weight{}, grad_bias{};
  do {
    const Index row = loop.row();
    const Tile tile = columns.only_if(loop.has(row));
    const auto statistics = upcoming;
    upcoming = load_statistics(loop.row(1));

    ring.wait();
    Values xhat = saved.read(ring, row, tile), dx = grad_output.read(ring, row, tile);
    if (from_output) {
      if (args.bias.data) {
        const Values bias = bias_slots.read();
        each([&](int i) { xhat[i] -= bias[i]; });
      }
      rebuild_xhat(xhat, weight_slots.read(), args.width);
    } else {
      each([&](int i) { xhat[i] = statistics.only_if(columns.has(i / Tile::kPack)).standardize(xhat[i]); });
    }

    // `dx` starts as dy. With g = dy * weight, it ends as rstd * (g - xhat * mean(g * xhat) - mean(g)), plus
    // grad_residual_out.
    const Values weight = weight_slots.read();
    each([&](int i) {
      grad_weight[i] = fmaf(dx[i], xhat[i], grad_weight[i]);
      if (Traits::kGradBias) grad_bias[i] += dx[i];
      dx[i] *= weight[i];
    });
    Floats<1 + kLayer> sums;
    sums[0] = sum_elements<Tile::kElements>([&](int i, float sum) { return fmaf(dx[i], xhat[i], sum); });
    if constexpr (kLayer) sums[1] = sum_elements<Tile::kElements>([&](int i, float sum) { return sum + dx[i]; });
    if (adds) {
      const Values addend = grad_residual_out.read(ring, row, tile);
      each([&](int i) { dx[i] = fmaf(dx[i], statistics.rstd, addend[i]); });
    }
    ring.refill(loop, fetch);

    const bool stores_input = runs<Traits::kGradInput>(args.grad_input.data);
    const bool stores_residual = runs<Traits::kGradResidual>(args.grad_residual.data);
    if (!stores_input && !stores_residual) continue;
    sums = reducer.fold_subwarp(sums);
    if (!reducer.template reduce<Fold<1 + kLayer>>(sums, row)) continue;
    unrolled<1 + kLayer>([&](int i) { sums[i] = sums[i] * -layout.inverse_width * statistics.rstd; });
    const float factor = adds ? 1.f : statistics.rstd;  // the addition above has applied rstd already
    each([&](int i) { dx[i] = fmaf(dx[i], factor, fmaf(xhat[i], sums[0], kLayer ? sums[kLayer] : -0.f)); });

    if (stores_residual)
      tile.template store<typename Traits::GradResidual>(grad_residual.at(row), args.grad_residual.dtype, dx);
    if (!stores_input) continue;
    if (runs<Traits::kDropout>(args.dropout.seed)) drop_out(dx, tile, row, args.dropout);
    tile.template store<typename Traits::GradInput>(grad_input.at(row), args.grad_input.dtype, dx);
  } while (loop.advance());
  ring.drain();
  reducer.finish();

  if (!layout.last_launch) return;
  if (launch.weight_partials) store_column_sums(grad_weight, columns, launch.weight_partials, args.width, layout);
  if (Traits::kGradBias && launch.bias_partials)
    store_column_sums(grad_bias, columns, launch.bias_partials, args.width, layout);
}

// The instance with these traits, if it takes the call.
template <typename Traits>
Kernel backward_kernel_for(const BackwardArgs& args, Needs needs) {
  const bool has_stages = allows(Traits::kGradResidualOut, args.grad_residual_out.data) &&
                          allows(Traits::kGradInput, args.grad_input.data) &&
                          allows(Traits::kGradResidual, args.grad_residual.data) &&
                          allows(Traits::kDropout, args.dropout.seed) &&
                          allows(Traits::kFromOutput, args.from_output) && (Traits::kGradBias || !args.grad_bias.data);
  const bool has_formats = has_format<typename Traits::Saved>(args.saved) &&
                           has_format<typename Traits::GradOutput>(args.grad_output) &&
                           has_format<typename Traits::GradResidualOut>(args.grad_residual_out) &&
                           has_format<typename Traits::GradInput>(args.grad_input) &&
                           has_format<typename Traits::GradResidual>(args.grad_residual);
  if (args.norm != Traits::kNorm || needs.pack != Traits::Tile::kPack || !has_stages || !has_formats) return nullptr;
  const bool fits = Traits::kGeneral || (needs.simple_rows && !needs.relaunches);
  return fits ? reinterpret_cast<Kernel>(backward<Traits>) : nullptr;
}

// An instance for the backward of one usual call, with no branch on an option. The formats are those of forward's
// input, residual_out and output. Input and residual share one gradient, unless their formats differ.
template <Norm kNormKind, typename Input, typename Sum, typename Output>
struct LeanBackward {
  using Saved = std::conditional_t<std::is_same_v<Sum, Absent>, Input, Sum>;
  using GradOutput = Output;
  using GradResidualOut = Sum;
  using GradInput = Input;
  using GradResidual = std::conditional_t<std::is_same_v<Sum, Input>, Absent, Sum>;
  using Tile = cuda::Tile<kPackOf<Input, Sum, Output>, kBackwardElements>;
  static constexpr Norm kNorm = kNormKind;
  static constexpr bool kGeneral = false, kGradBias = kNorm == Norm::kLayer;
  static constexpr Stage kGradResidualOut = kStageOf<Sum>, kGradInput = Stage::kAlways;
  static constexpr Stage kGradResidual = kStageOf<GradResidual>, kDropout = Stage::kNever, kFromOutput = Stage::kNever;
  // Two rows of 5120 fit an SM where 96 registers are enough.
  static constexpr bool kFitsIn96Registers =
      Tile::kPack == 8 && (kNorm == Norm::kRms || kGradResidualOut == Stage::kNever);
  static constexpr int kLaunchBound = kFitsIn96Registers ? launch_bound(96) : kMaxThreads;

  static Kernel kernel_for(const BackwardArgs& args, Needs needs) {
    return backward_kernel_for<LeanBackward>(args, needs);
  }
};

// An instance for every dtype, stride and option that packs of kPack allow.
template <Norm kNormKind, int kPack>
struct GeneralBackward {
  using Saved = AnyWith<kPack>;
  using GradOutput = Saved;
  using GradResidualOut = Saved;
  using GradInput = Saved;
  using GradResidual = Saved;
  using Tile = cuda::Tile<kPack, kBackwardElements>;
  static constexpr Norm kNorm = kNormKind;
  static constexpr bool kGeneral = true, kGradBias = true;
  static constexpr Stage kGradResidualOut = Stage::kIfAsked, kGradInput = Stage::kIfAsked;
  static constexpr Stage kGradResidual = Stage::kIfAsked, kDropout = Stage::kIfAsked, kFromOutput = Stage::kIfAsked;
  static constexpr int kLaunchBound = kMaxThreads;

  static Kernel kernel_for(const BackwardArgs& args, Needs needs) {
    return backward_kernel_for<GeneralBackward>(args, needs);
  }
};

}  // namespace fused_norm::cuda
