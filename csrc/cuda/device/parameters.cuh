// The weight and the bias as fp32. A looping kernel converts them once for all of its rows, so its loop depends neither
// on their dtypes nor on `zero_centered`.
#pragma once
#include "cuda/device/ring.cuh"

namespace fused_norm::cuda {

// Safe while an earlier kernel is still running.
template <typename Tile>
FUSED_NORM_DEVICE void prefetch_parameters(const Problem& problem, const Tile& tile) {
  if (blockIdx.x != 0 || threadIdx.y != 0) return;
  if (problem.weight.data) tile.prefetch(problem.weight.data, problem.weight.dtype);
  if (problem.bias.data) tile.prefetch(problem.bias.data, problem.bias.dtype);
}

// A parameter on its way from global memory to a thread's registers. One that the call lacks loads as zeros.
template <typename T, typename Tile>
class ParameterLoad {
 public:
  FUSED_NORM_DEVICE ParameterLoad(const Parameter& vector, const Tile& tile)
      : tile_(tile.only_if(vector.data)),
        first_(vector.data + tile.template offset<T>(vector.dtype)),
        dtype_(vector.dtype) {}

  FUSED_NORM_DEVICE void start() { packed_ = tile_.template load<T>(first_, dtype_); }

  FUSED_NORM_DEVICE typename Tile::Values as_bias() const { return packed_.unpack(dtype_); }

  FUSED_NORM_DEVICE typename Tile::Values as_weight(const Problem& problem) const {
    const float offset = problem.zero_centered || !problem.weight.data ? 1.f : -0.f;  // x + -0 is x, to the bit
    auto weight = packed_.unpack(dtype_);
    unrolled<Tile::kElements>([&](int i) { weight[i] += offset; });
    return weight;
  }

 private:
  Tile tile_;
  char* first_;
  DType dtype_;
  typename Tile::template Packed<T> packed_;
};

// Shared memory for one fp32 of each of a thread's elements. Eight threads' quads lie side by side, so no access has a
// bank conflict, and one address serves all of a thread's.
template <typename Tile>
class Slots {
 public:
  // For `threads`, rounded up to a multiple of kSlotLanes.
  static FUSED_NORM_DEVICE uint32_t bytes(uint32_t threads) { return (threads + kSlotLanes - 1) / kSlotLanes * kRun; }

  FUSED_NORM_DEVICE Slots(uint32_t start, uint32_t thread)
      : address_(ptx::keep_in_register(start + thread / kSlotLanes * kRun + thread % kSlotLanes * kAccessBytes)) {}

  FUSED_NORM_DEVICE void write(const typename Tile::Values& x) const {
    unrolled<kQuads>([&](int q) { ptx::store_shared<kAccessBytes>(address_ + q * kLine, x.values + 4 * q); });
  }

  FUSED_NORM_DEVICE typename Tile::Values read() const {
    typename Tile::Values x;
    unrolled<kQuads>([&](int q) { ptx::load_shared<kAccessBytes>(x.values + 4 * q, address_ + q * kLine); });
    return x;
  }

 private:
  static constexpr int kQuads = Tile::kElements / 4, kLine = kSlotLanes * kAccessBytes, kRun = kQuads * kLine;
  uint32_t address_;
};

// The slots of the `index`-th parameter that a kernel stages. The block's rows share them.
template <typename Tile>
FUSED_NORM_DEVICE Slots<Tile> parameter_slots(int index) {
  return {dynamic_shared() + index * Slots<Tile>::bytes(blockDim.x), threadIdx.x};
}

}  // namespace fused_norm::cuda
