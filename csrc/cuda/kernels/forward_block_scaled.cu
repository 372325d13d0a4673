// The instances with block-scaled output. The build gives this file the targets that convert to FP8 and FP4 in
// hardware.
#include "cuda/kernels/forward_traits.cuh"

namespace fused_norm::cuda {

template <BlockFormat kFormat, typename Sum>
struct LeanBlockForward : LeanForward<Norm::kRms, BFloat16, Sum, BFloat16> {
  static constexpr bool kBlockScaled = true;
  static constexpr BlockFormat kBlockFormat = kFormat;
};

template <int kPack>
struct GeneralBlockForward : GeneralForward<Norm::kLayer, kPack> {
  using Index = uint32_t;
  static constexpr Stage kMean = Stage::kIfAsked, kBias = Stage::kIfAsked, kDropout = Stage::kNever;
  static constexpr bool kBlockScaled = true;
};

template <BlockFormat kFormat>
Kernel choose_lean(const ForwardArgs& args, Needs needs) {
  if (!needs.whole_blocks || args.blocks.format != kFormat || args.norm_dtype != DType::kBFloat16) return {};
  return choose<LeanBlockForward<kFormat, Absent>, LeanBlockForward<kFormat, BFloat16>>(args, needs);
}

Kernel block_scaled_forward_kernel(const ForwardArgs& args, Needs needs) {
  for (const auto lean :
       {choose_lean<BlockFormat::kFp8>, choose_lean<BlockFormat::kMxFp8>, choose_lean<BlockFormat::kNvFp4>})
    if (const Kernel kernel = lean(args, needs)) return kernel;
  return choose<GeneralBlockForward<8>, GeneralBlockForward<4>>(args, needs);
}

}  // namespace fused_norm::cuda
