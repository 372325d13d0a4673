// The steps along a row that forward and backward share.
#pragma once
#include "cpu/kernels/pack.h"
#include "philox.h"

namespace fused_norm::cpu {
namespace {

inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

inline Vector row_of(const Rows& rows, int64_t row) { return {rows.data ? rows.at(row) : nullptr, rows.dtype}; }

constexpr int kMaxWidthInCache = 1 << 15;  // a wider row would leave the cache before it was needed

// Memory is idle while a row is summed, so that is when to fetch the lines that its result will overwrite.
inline Vector result_to_prefetch(const Problem& problem, const Rows& result, int64_t row) {
  const bool worthwhile = problem.width <= kMaxWidthInCache && result.dtype != DType::kFloat8;
  return {worthwhile ? row_of(result, row).data : nullptr, result.dtype};
}

// Prefetching the row in hand does no harm.
inline int64_t row_to_prefetch(const Problem& problem, int64_t row, int ahead) {
  return problem.width <= kMaxWidthInCache && row + ahead < problem.rows ? row + ahead : row;
}

// Absent unless it varies by row: any other parameter, or its gradient, stays in cache.
inline Vector parameter_to_prefetch(const Parameter& parameter, int64_t row) {
  return {parameter.by_row() ? row_of(parameter, row).data : nullptr, parameter.dtype};
}

template <typename At, typename... Vectors>
[[gnu::always_inline]] inline void prefetch_present(At at, Vectors... rows) {
  ((rows.data ? prefetch(rows, at) : void()), ...);
}

struct Means {
  double first, second;
};

// The means of two sums, to which `add(at, first, second)` adds each pack. A lane sums only a few terms in float32
// before they go into a double, so that the error does not grow with the width.
template <typename At, typename Add>
Means row_means(int width, Add add) {
  constexpr int kBlock = 16 * kPack;
  Means sums{};
  const auto add_totals = [&](const Pack& first, const Pack& second) {
    sums.first += horizontal_sum(first);
    sums.second += horizontal_sum(second);
  };
  const int whole = width & -kPack;
  for (int begin = 0; begin < whole; begin += kBlock) {
    Pack first = filled(0), second = filled(0);
    for (int64_t column = begin; column < smaller(begin + kBlock, whole); column += kPack)
      add(At{Whole{column}}, first, second);
    add_totals(in_order<At>(first), in_order<At>(second));
  }
  // The tail is a block of its own, or its calls would drive the loop's sums out of the registers.
  with_tail<At>(width, [&](auto at) {
    Pack first = filled(0), second = filled(0);
    add(at, first, second);
    add_totals(first, second);
  });
  const double share = 1.0 / width;
  return {sums.first * share, sums.second * share};
}

// One row's dropout mask, drawn many packs at a time so that the compiler can vectorize the generator.
class Mask {
 public:
  // 0 for each dropped column and 1 / (1 - p) for the others. Packs must come in order, from the row's first.
  Pack multipliers(const Problem& problem, int64_t row, int64_t column) {
    if (column % kColumns == 0) draw(*problem.dropout.seed, problem.dropout.threshold, row, column, problem.width);
    Words bit;
    for (int i = 0; i < kLanes; ++i) bit[i] = 1u << i;
    Pack pack;
#pragma GCC unroll 4
    for (int i = 0; i < kParts; ++i) {
      const uint32_t bits = read<PackBits>(kept_ + column % kColumns / kColumnsPerDraw) >> i * kLanes;
      pack.part[i] = Floats(Ints(splat(problem.dropout.factor)) & ((bit & bits) != 0));
    }
    return pack;
  }

 private:
  using PackBits = std::conditional_t<kPack == 32, uint32_t, uint16_t>;
  static constexpr int kColumns = 1024;

  [[gnu::noinline, gnu::flatten]] void draw(uint64_t seed, uint32_t threshold, int64_t row, int column, int width) {
    uint32_t kept[kLanes * 2];
    for (int done = 0; done < kColumns && column + done < width; done += kLanes * 2 * kColumnsPerDraw) {
      for (int i = 0; i < kLanes * 2; ++i)
        kept[i] = kept_columns(seed, row, (column + done) / kColumnsPerDraw + i, threshold);
      for (int i = 0; i < kLanes * 2; ++i) kept_[done / kColumnsPerDraw + i] = kept[i];
    }
  }

  uint8_t kept_[kColumns / kColumnsPerDraw];
};

}  // namespace
}  // namespace fused_norm::cpu
