// A block's share of a parameter's gradient.
#pragma once
#include "cuda/device/parameters.cuh"

namespace fused_norm::cuda {

// Adds up the sums of the block's rows pairwise, and stores them as its row of `partials`. All threads must call it,
// after the ring has drained: it borrows that memory.
template <typename Tile>
FUSED_NORM_DEVICE void store_column_sums(typename Tile::Values& sums, const Tile& tile, float* partials, int width,
                                         const Layout& layout) {
  const auto slots_of = [&](uint32_t row) {
    return Slots<Tile>(dynamic_shared() + layout.ring_offset, row * blockDim.x + threadIdx.x);
  };
  if (blockDim.y > 1) __syncthreads();  // the memory's last users are done
#pragma unroll 1
  for (uint32_t rows = blockDim.y; rows > 1; rows = (rows + 1) / 2) {
    const uint32_t half = (rows + 1) / 2;
    if (threadIdx.y >= half && threadIdx.y < rows) slots_of(threadIdx.y).write(sums);
    __syncthreads();
    if (threadIdx.y + half < rows) {
      const auto theirs = slots_of(threadIdx.y + half).read();
      unrolled<Tile::kElements>([&](int i) { sums[i] += theirs[i]; });
    }
  }
  char* const first = reinterpret_cast<char*>(partials + int64_t{blockIdx.x} * width + tile.column(0));
  tile.only_if(threadIdx.y == 0).template store<Float>(first, DType::kFloat32, sums);
}

}  // namespace fused_norm::cuda
