// The error of an approximate instruction. It is always the largest that is allowed, and a hash of the operands says in
// which direction, so equal operands give equal bits, as on a GPU. Only normal numbers err, and they stay normal.
#pragma once
#include <cmath>

#include "numbers.h"

namespace simulator {

inline bool errs_outward(float a, float b) {
  const u32 mixed = (bits_of(a) ^ bits_of(b) * 0x85ebca6b) * 0x9e3779b1;
  return (mixed ^ mixed >> 15) * 0xc2b2ae35 >> 31;
}

// `ulps` places from the correctly rounded result.
inline float off_by_ulps(u32 ulps, float rounded, float a, float b = 0) {
  const float moved = float_of(bits_of(rounded) + (errs_outward(a, b) ? ulps : -ulps));
  return std::isnormal(rounded) && std::isnormal(moved) ? moved : rounded;
}

// The farthest number whose relative error is within `share`.
inline float off_by_share(double share, double exact, float a) {
  const bool outward = errs_outward(a, 0);
  const float edge = exact * (outward ? 1 + share : 1 - share);
  const bool is_beyond = std::fabs(edge - exact) > share * std::fabs(exact);
  return std::isnormal(edge) && is_beyond ? float_of(bits_of(edge) + (outward ? -1 : 1)) : edge;
}

}  // namespace simulator
