// The instances that take any forward call without FP8 output.
#include "cuda/kernels/forward.cuh"

namespace fused_norm::cuda {

Kernel general_forward_kernel(const ForwardArgs& args, Needs needs) {
  return choose<GeneralForward<Norm::kLayer, 8>, GeneralForward<Norm::kLayer, 4>, GeneralForward<Norm::kLayer, 1>,
                GeneralForward<Norm::kRms, 8>, GeneralForward<Norm::kRms, 4>, GeneralForward<Norm::kRms, 1>>(args,
                                                                                                             needs);
}

}  // namespace fused_norm::cuda
