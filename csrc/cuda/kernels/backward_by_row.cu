// The instances for a weight or a bias that varies by row.
#include "cuda/kernels/backward_traits.cuh"

namespace fused_norm::cuda {

// AdaLN for each token.
struct LeanByRowBackward : LeanBackward<Norm::kLayer, BFloat16, Absent, BFloat16> {
  static constexpr bool kLoadsParameters = true;
  static constexpr int kLaunchBound = kMaxThreads;
};

template <int kPack>
struct GeneralByRowBackward : GeneralBackward<Norm::kLayer, kPack> {
  using Index = uint32_t;
  static constexpr Stage kFromOutput = Stage::kNever;
  static constexpr Stage kMean = Stage::kIfAsked;
  static constexpr bool kLoadsParameters = true;
};

Kernel by_row_backward_kernel(const BackwardArgs& args, Needs needs) {
  const Kernel lean = choose<LeanByRowBackward>(args, needs);
  return lean ? lean : choose_by_pack<GeneralByRowBackward>(args, needs);
}

}  // namespace fused_norm::cuda
