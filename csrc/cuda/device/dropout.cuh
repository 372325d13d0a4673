// Applies the dropout mask of philox.h to a thread's elements: to the input in forward, to its gradient in backward.
#pragma once
#include "cuda/device/tile.cuh"
#include "philox.h"

namespace fused_norm::cuda {

template <typename Tile>
FUSED_NORM_DEVICE void drop_out(typename Tile::Values& values, const Tile& tile, int64_t row, const Dropout& dropout) {
  static_assert(Tile::kPack * Tile::kPacks <= 32, "a word holds the thread's mask");
  constexpr int kRun = Tile::kVector ? Tile::kPack : 1;  // elements that one draw serves
  const uint64_t seed = *dropout.seed;
  uint32_t kept = 0;
#pragma unroll 1
  for (int i = 0; i < Tile::kPack * Tile::kPacks && tile.has(i / Tile::kPack); i += kRun) {
    const uint32_t column = tile.column(i / Tile::kPack, i % Tile::kPack);
    const uint32_t draw = kept_columns(seed, row, column / kColumnsPerDraw, dropout.threshold);
    kept |= (draw >> column % kColumnsPerDraw & ((1u << kRun) - 1)) << i;
  }
  tile.for_each([&](int k, int j) { values[k][j] *= kept >> (k * Tile::kPack + j) & 1 ? dropout.factor : 0.f; });
}

}  // namespace fused_norm::cuda
