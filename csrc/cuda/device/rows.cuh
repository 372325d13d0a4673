// Which rows a block takes, and where a thread finds its share of them.
#pragma once
#include "cuda/device/tile.cuh"

namespace fused_norm::cuda {

// The block's iterations. All its threads make the same ones, so a barrier is safe; in the last, a thread may have no
// row. `Index` is uint32_t in a lean loop, and else int64_t.
template <typename Index>
class RowLoop {
 public:
  FUSED_NORM_DEVICE RowLoop(const Problem& problem, const Layout& layout)
      : first_(static_cast<Index>(blockIdx.x) * blockDim.y),
        row_(first_ + threadIdx.y),
        rows_(problem.rows),
        step_(layout.row_step) {}

  // Returns false when the block has no rows left.
  FUSED_NORM_DEVICE bool advance() {
    row_ += step_;
    return (first_ += step_) < rows_;
  }
  FUSED_NORM_DEVICE Index row(int iterations_ahead = 0) const { return row_ + iterations_ahead * step_; }
  FUSED_NORM_DEVICE bool has(Index row) const { return row < rows_; }

 private:
  Index first_, row_, rows_, step_;
};

// A thread's columns of one tensor, whose format is T.
template <typename T>
class Columns {
 public:
  template <typename Tile>
  FUSED_NORM_DEVICE Columns(const Rows& rows, const Tile& tile)
      : rows_(rows), offset_(tile.template offset<T>(rows.dtype)), first_(rows.data + offset_) {
    if constexpr (kIsFixed<T>) first_ = ptx::keep_in_register(first_);
  }

  FUSED_NORM_DEVICE char* at(int64_t row) const { return rows_.at(row) + offset_; }

  // For a lean loop, whose tensors have one stride that fits 32 bits.
  FUSED_NORM_DEVICE char* at(uint32_t row) const {
    return first_ + uint64_t{row} * static_cast<uint32_t>(rows_.stride);
  }

 private:
  const Rows& rows_;
  uint32_t offset_;
  char* first_;
};

}  // namespace fused_norm::cuda
