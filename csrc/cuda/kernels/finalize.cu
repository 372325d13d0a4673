// Sums backward's partial rows into the parameter gradients, in a fixed order and without atomics.
#include "cuda/device/reduce.cuh"
#include "cuda/kernels.h"

namespace fused_norm::cuda {

__global__ void __launch_bounds__(kWarp* kFinalizeRows) finalize(const __grid_constant__ FinalizeLaunch launch) {
  __shared__ float sums[kFinalizeRows][kWarp];
  const ColumnSum task = launch.sums[blockIdx.y];
  const int64_t column = int64_t{blockIdx.x} * kWarp + threadIdx.x;
  const int64_t rows = column < task.columns ? task.rows : 0;

  ptx::wait_for_earlier_kernels();
  float sum = 0;
#pragma unroll 1
  for (int64_t first = threadIdx.y * kFinalizeLoads; first < rows; first += kFinalizeLoads * blockDim.y) {
    const float* partials = task.partials + first * task.columns + column;
    float terms[kFinalizeLoads] = {};
    unrolled<kFinalizeLoads>([&](int i) {
      ptx::load_global<4>(terms + i, reinterpret_cast<const char*>(partials + i * task.columns), first + i < rows);
    });
    sum += fold_tree<kFinalizeLoads>([&](int i) { return terms[i]; });
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= task.columns) return;

  sum = fold_tree<kFinalizeRows>([&](uint32_t row) { return row < blockDim.y ? sums[row][threadIdx.x] : 0.f; });
  store_element(task.result + column * (bits_of(task.dtype) / 8), task.dtype, sum, true);
}

const void* finalize_kernel() { return reinterpret_cast<const void*>(finalize); }

}  // namespace fused_norm::cuda
