// The instances with FP8 output. This file alone is also compiled for sm_89, which converts in hardware.
#include "cuda/kernels/forward.cuh"

namespace fused_norm::cuda {

Kernel fp8_forward_kernel(const ForwardArgs& args, Needs needs) {
  return choose<LeanForward<Norm::kRms, BFloat16, Absent, Float8>,    //
                LeanForward<Norm::kRms, BFloat16, BFloat16, Float8>,  //
                LeanForward<Norm::kRms, Half, Absent, Float8>,        //
                LeanForward<Norm::kRms, Half, Half, Float8>,          //
                GeneralForward<Norm::kLayer, 8, Float8>,              //
                GeneralForward<Norm::kLayer, 4, Float8>,              //
                GeneralForward<Norm::kLayer, 1, Float8>,              //
                GeneralForward<Norm::kRms, 8, Float8>,                //
                GeneralForward<Norm::kRms, 4, Float8>,                //
                GeneralForward<Norm::kRms, 1, Float8>>(args, needs);
}

}  // namespace fused_norm::cuda
