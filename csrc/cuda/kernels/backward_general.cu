// The instances that take any backward call.
#include "cuda/kernels/backward.cuh"

namespace fused_norm::cuda {

Kernel general_backward_kernel(const BackwardArgs& args, Needs needs) {
  return choose<GeneralBackward<Norm::kLayer, 8>, GeneralBackward<Norm::kLayer, 4>, GeneralBackward<Norm::kLayer, 1>,
                GeneralBackward<Norm::kRms, 8>, GeneralBackward<Norm::kRms, 4>, GeneralBackward<Norm::kRms, 1>>(args,
                                                                                                                needs);
}

}  // namespace fused_norm::cuda
