// Applies the dropout mask of philox.h to a thread's elements: to the input in forward, to its gradient in backward.
#pragma once
#include "cuda/device/tile.cuh"
#include "philox.h"

namespace fused_norm::cuda {

template <typename Tile>
FUSED_NORM_DEVICE void drop_out(typename Tile::Values& x, const Tile& tile, int64_t row, const Dropout& dropout) {
  static_assert(Tile::kElements <= 32, "a word holds the thread's mask");
  const uint64_t seed = *dropout.seed;
  uint32_t kept = 0;
#pragma unroll 1
  for (int k = 0; tile.has(k); ++k) {
    const uint32_t column = tile.column(k);
    const uint32_t draw = kept_columns(seed, row, column / kColumnsPerDraw, dropout.threshold);
    kept |= (draw >> column % kColumnsPerDraw & ((1u << Tile::kPack) - 1)) << k * Tile::kPack;
  }
  unrolled<Tile::kElements>([&](int i) { x[i] *= kept >> i & 1 ? dropout.factor : 0.f; });
}

}  // namespace fused_norm::cuda
