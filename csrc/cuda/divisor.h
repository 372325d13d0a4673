// Division by a number that the host knows, as a multiplication and a shift.
#pragma once
#include "args.h"

namespace fused_norm::cuda {

// Exact for dividends below 2**31.
struct IndexDivisor {
  uint32_t value = 1, reciprocal = 1u << 31, shift = 31;

  IndexDivisor() = default;
  explicit IndexDivisor(uint32_t divisor) : value(divisor) {
    while (uint64_t{1} << (shift - 31) < value) ++shift;
    reciprocal = static_cast<uint32_t>(((uint64_t{1} << shift) + value - 1) / value);
  }

  FUSED_NORM_HOST_DEVICE uint32_t quotient(uint32_t n) const {
    return static_cast<uint32_t>(uint64_t{n} * reciprocal >> shift);
  }
  FUSED_NORM_HOST_DEVICE uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }
};

}  // namespace fused_norm::cuda
