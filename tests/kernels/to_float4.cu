// The product's conversion to FP4, by itself.
#include <cuda_runtime.h>

#include "cuda/device/ptx.cuh"

__global__ void convert(const float* values, uint32_t* eights, uint32_t* fours) {
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  eights[thread] = fused_norm::cuda::ptx::to_float4s<8>(values + 8 * thread);
  fours[thread] = fused_norm::cuda::ptx::to_float4s<4>(values + 8 * thread);
}

extern "C" void convert_all(const float* values, uint32_t* eights, uint32_t* fours, int blocks) {
  convert<<<blocks, 128>>>(values, eights, fours);
}
