// The forward kernel, for both norms and both schedules, and the traits of its instances.
#pragma once
#include "cuda/device/dropout.cuh"
#include "cuda/device/quantize.cuh"
#include "cuda/device/statistics.cuh"
#include "cuda/kernels/forward_schedules.cuh"

namespace fused_norm::cuda {

// x = xhat * weight + bias.
template <typename Traits, typename Schedule, typename Values>
FUSED_NORM_DEVICE void normalize(Values& x, Statistics<Traits::kNorm> statistics, Schedule& schedule,
                                 const ForwardArgs& args) {
  const auto each = [](auto use) { unrolled<Values::kCount>(use); };
  const bool rounds = runs<Traits::kRoundBeforeWeight>(args.round_before_weight);
  each([&](int i) { x[i] = statistics.standardize(x[i]); });
  if (rounds) round_to<typename Traits::Input>(args.input.dtype, x);

  const Values weight = schedule.weight();
  if (!runs<Traits::kBias>(args.bias.data)) return each([&](int i) { x[i] *= weight[i]; });
  if constexpr (Traits::kRoundBeforeWeight != Stage::kNever) {
    if (rounds) {
      each([&](int i) { x[i] *= weight[i]; });
      round_to<typename Traits::Output>(args.output.dtype, x);
      const Values bias = schedule.bias();
      return each([&](int i) { x[i] += bias[i]; });
    }
  }
  const Values bias = schedule.bias();
  each([&](int i) { x[i] = fmaf(x[i], weight[i], bias[i]); });
}

template <typename Traits, template <typename> typename Schedule>
__global__ void __launch_bounds__((Schedule<Traits>::kLaunchBound), 1)
    forward(const __grid_constant__ ForwardLaunch launch) {
  using Tile = typename Traits::Tile;
  using Reducer = RowReducer<Traits::kNorm == Norm::kLayer ? Moments::Partial::kCount : 1, Traits::kGeneral>;
  const ForwardArgs& args = launch.args;
  const Layout& layout = launch.layout;

  const Tile columns(args, layout);
  prefetch_parameters(args, columns);
  Reducer reducer(args, layout, columns.slice_width());
  const RowStatistics<Traits::kNorm, Tile, Reducer> row_statistics(columns, reducer);
  Schedule<Traits> schedule(launch, columns);
  const bool saves_statistics = ptx::keep_in_register(uint32_t{args.rstd && columns.column(0) == 0});

  ptx::wait_for_earlier_kernels();
  if (Traits::kGeneral && layout.has_dependent) ptx::start_dependent_kernel();
  const OutputStage<typename Traits::Output> output_stage(args);
  schedule.start();

  do {
    const auto row = schedule.row();
    const Tile tile = columns.only_if(schedule.has_row());

    auto x = schedule.input();
    if (runs<Traits::kDropout>(args.dropout.seed)) drop_out(x, tile, row, args.dropout);
    if (runs<Traits::kResidual>(args.residual.data)) {
      const auto residual = schedule.residual();
      unrolled<Tile::kElements>([&](int i) { x[i] += residual[i]; });
    }
    // The statistics are of the rounded sum. An earlier launch must not store it: it may overwrite the residual.
    if (runs<Traits::kResidual>(args.residual_out.data)) {
      tile.only_if(!Traits::kGeneral || layout.last_launch)
          .template store<typename Traits::Sum, true>(schedule.residual_out(), args.residual_out.dtype, x);
    }
    schedule.inputs_were_read();

    Statistics<Traits::kNorm> statistics;
    if (!row_statistics.find(statistics, x, row, layout.inverse_width, args.eps)) continue;
    normalize<Traits>(x, statistics, schedule, args);
    if (!output_stage.apply(x, tile, row, reducer)) continue;
    tile.template store<typename Traits::Output>(schedule.output(), args.output.dtype, x);

    const auto save = [&](float* rows, float value) {
      ptx::store_global<4>(reinterpret_cast<char*>(rows + row), &value, schedule.has_row() && saves_statistics);
    };
    save(args.rstd, statistics.rstd);
    if constexpr (Traits::kNorm == Norm::kLayer) save(args.mean, statistics.mean);
  } while (schedule.advance());
  reducer.finish();
}

// The instance with these traits, if it takes the call.
template <typename Traits>
Kernel forward_kernel_for(const ForwardArgs& args, Needs needs) {
  using Sum = typename Traits::Sum;
  using Parameter = typename Traits::Parameter;
  // Rounding to fp32 changes nothing, unless it keeps the product apart from the sum with the bias.
  const bool rounds = args.round_before_weight && (args.input.dtype != DType::kFloat32 || stages_bias(args));
  const bool has_stages = allows(Traits::kResidual, args.residual.data) &&
                          allows(Traits::kResidual, args.residual_out.data) &&
                          allows(Traits::kDropout, args.dropout.seed) && allows(Traits::kRoundBeforeWeight, rounds) &&
                          allows(Traits::kBias, stages_bias(args));
  const bool has_formats = has_format<typename Traits::Input>(args.input) && has_format<Sum>(args.residual) &&
                           has_format<Sum>(args.residual_out) && has_format<typename Traits::Output>(args.output);
  if (args.norm != Traits::kNorm || needs.pack != Traits::Tile::kPack || !has_stages || !has_formats) return nullptr;
  if (needs.relaunches && !Traits::kGeneral) return nullptr;

  if (needs.one_shot) {
    const bool has_parameters = has_format<Parameter>(args.weight) && has_format<Parameter>(args.bias);
    return has_parameters ? reinterpret_cast<Kernel>(forward<Traits, OneShot>) : nullptr;
  }
  return Traits::kGeneral || needs.simple_rows ? reinterpret_cast<Kernel>(forward<Traits, Looping>) : nullptr;
}

// An instance for one usual call, with no branch on an option. `Sum` is the format of residual and residual_out.
// `Parameter` binds only the one-shot kernel: the looping one converts parameters of any dtype before its loop.
template <Norm kNormKind, typename InputFormat, typename SumFormat, typename OutputFormat,
          typename ParameterFormat = InputFormat, Stage kRounds = Stage::kNever>
struct LeanForward {
  using Input = InputFormat;
  using Sum = SumFormat;
  using Output = OutputFormat;
  using Parameter = ParameterFormat;
  using Tile = cuda::Tile<kPackOf<Input, Sum, Output>, forward_elements(kPackOf<Input, Sum, Output>)>;
  static constexpr Norm kNorm = kNormKind;
  static constexpr bool kGeneral = false;
  static constexpr Stage kResidual = kStageOf<Sum>, kDropout = Stage::kNever, kRoundBeforeWeight = kRounds;
  static constexpr Stage kBias = kNorm == Norm::kLayer ? Stage::kAlways : Stage::kNever;

  static Kernel kernel_for(const ForwardArgs& args, Needs needs) {
    return forward_kernel_for<LeanForward>(args, needs);
  }
};

// An instance for every dtype, stride and option that packs of kPack allow.
template <Norm kNormKind, int kPack, typename OutputFormat = AnyWith<kPack>>
struct GeneralForward {
  using Input = AnyWith<kPack>;
  using Sum = AnyWith<kPack>;
  using Output = OutputFormat;
  using Parameter = Any;
  using Tile = cuda::Tile<kPack, forward_elements(kPack)>;
  static constexpr Norm kNorm = kNormKind;
  static constexpr bool kGeneral = true;
  static constexpr Stage kResidual = Stage::kIfAsked;
  static constexpr Stage kDropout = std::is_same_v<Output, Float8> ? Stage::kNever : Stage::kIfAsked;
  static constexpr Stage kRoundBeforeWeight = kDropout;
  static constexpr Stage kBias = kNorm == Norm::kLayer ? Stage::kAlways : Stage::kIfAsked;

  static Kernel kernel_for(const ForwardArgs& args, Needs needs) {
    return forward_kernel_for<GeneralForward>(args, needs);
  }
};

}  // namespace fused_norm::cuda
