// The instances for a weight or a bias that varies by row.
#include "cuda/kernels/backward_traits.cuh"

namespace fused_norm::cuda {

template <int kPack>
struct GeneralByRowBackward : GeneralBackward<Norm::kLayer, kPack> {
  using Index = uint32_t;
  static constexpr Stage kFromOutput = Stage::kNever;
  static constexpr Stage kMean = Stage::kIfAsked;
  static constexpr bool kLoadsParameters = true;
};

Kernel by_row_backward_kernel(const BackwardArgs& args, Needs needs) {
  return choose_by_pack<GeneralByRowBackward>(args, needs);
}

}  // namespace fused_norm::cuda
