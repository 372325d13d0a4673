// Sums backward's partial rows into the parameter gradients, in a fixed order and without atomics.
#include "cuda/device/reduce.cuh"
#include "cuda/kernels.h"

namespace fused_norm::cuda {

__global__ void __launch_bounds__(kWarp* kFinalizeRows) finalize(const __grid_constant__ FinalizeLaunch launch) {
  __shared__ float sums[kFinalizeRows][kWarp];
  const int column = blockIdx.x * kWarp + threadIdx.x;
  const int rows = column < launch.width ? launch.partial_rows : 0;
  const ColumnSum task = launch.sums[blockIdx.y];

  ptx::wait_for_earlier_kernels();
  float sum = 0;
#pragma unroll 1
  for (int first = threadIdx.y * kFinalizeLoads; first < rows; first += kFinalizeLoads * blockDim.y) {
    const float* partials = task.partials + int64_t{first} * launch.width + column;
    float terms[kFinalizeLoads] = {};
    unrolled<kFinalizeLoads>([&](int i) {
      ptx::load_global<4>(terms + i, reinterpret_cast<const char*>(partials + i * launch.width), first + i < rows);
    });
    sum += fold_tree<kFinalizeLoads>([&](int i) { return terms[i]; });
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= launch.width) return;

  sum = fold_tree<kFinalizeRows>([&](uint32_t row) { return row < blockDim.y ? sums[row][threadIdx.x] : 0.f; });
  with_format<Any>(task.result.dtype, [&](auto format) {
    using F = decltype(format);
    ptx::Word word;
    encode<F, 1>(&word, &sum);
    ptx::store_global<bytes_in<F>(1)>(task.result.data + bytes_in<F>(column), &word, true);
  });
}

const void* finalize_kernel() { return reinterpret_cast<const void*>(finalize); }

}  // namespace fused_norm::cuda
