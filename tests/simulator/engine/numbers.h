// PTX's value types and how they sit in register slots. The conversions have no branches, so that they vectorise.
#pragma once
#include <algorithm>

#include "base.h"

namespace simulator {

constexpr u32 kSignBit = 0x80000000, kInfinityBits = 0x7f800000;

inline u32 bits_of(float f) { return std::bit_cast<u32>(f); }
inline float float_of(u32 bits) { return std::bit_cast<float>(bits); }

// A format decodes a lane's bits to a C++ Value and encodes a Value back.
template <class T>
struct Plain {
  using Value = T;
  using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;
  static T decode(Bits b) {
    if constexpr (std::is_floating_point_v<T>) {
      return std::bit_cast<T>(b);
    } else {
      return T(b);
    }
  }
  static Bits encode(T v) {
    if constexpr (std::is_floating_point_v<T>) {
      return std::bit_cast<Bits>(v);
    } else {
      return Bits(v);
    }
  }
};
using U32 = Plain<u32>;
using U64 = Plain<u64>;
using F32 = Plain<float>;
using Pred = U32;  // only bit 0 counts

struct F32Ftz : F32 {
  static u32 flush(u32 bits) { return bits & (bits & kInfinityBits ? ~0u : kSignBit); }
  static float decode(u32 b) { return float_of(flush(b)); }
  static u32 encode(float v) { return flush(bits_of(v)); }
};

// Rounds the bits of a non-negative float, ties to even, to a narrower format that has no largest exponent.
template <int kMantissaBits, int kBias>
u32 round_magnitude(u32 bits) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr u32 kRebias = (127 - kBias) << 23, kSmallestNormal = kRebias + (1 << 23);
  // This number's last bit is worth the smallest subnormal, so adding it makes the host round for us.
  constexpr u32 kSubnormalAnchor = kSmallestNormal + (kDropped << 23);
  const u32 subnormal = bits_of(float_of(bits) + float_of(kSubnormalAnchor)) - kSubnormalAnchor;
  const u32 normal = (bits - kRebias + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  return bits < kSmallestNormal ? subnormal : normal;
}

struct BF16 : F32 {
  static float decode(u32 b) { return float_of(b << 16); }
  static u32 encode(float v) { return v != v ? 0x7fff : (bits_of(v) + 0x7fff + (bits_of(v) >> 16 & 1)) >> 16; }
};

struct F16 : F32 {
  static constexpr u32 kInfinity = 0x7c00, kSmallestNormal = 0x400;
  static float decode(u32 b) {
    const u32 magnitude = b & 0x7fff;
    const u32 normal = (magnitude << 13) + (magnitude >= kInfinity ? 224 << 23 : 112 << 23);
    const u32 subnormal = bits_of(float(int(magnitude)) * 0x1p-24f);
    return float_of((magnitude < kSmallestNormal ? subnormal : normal) | (b & 0x8000) << 16);
  }
  static u32 encode(float v) {
    const u32 magnitude = std::min(round_magnitude<10, 15>(bits_of(v) & ~kSignBit), kInfinity);
    return v != v ? 0x7fff : magnitude | (bits_of(v) & kSignBit) >> 16;
  }
};

// Always saturates, as .satfinite does.
struct E4M3 {
  static constexpr u32 kLargest = 0x7e, kNaN = 0x7f;
  static u32 encode(float v) {
    const u32 magnitude = std::min(round_magnitude<3, 7>(bits_of(v) & ~kSignBit), kLargest);
    return v != v ? kNaN : magnitude | (bits_of(v) & kSignBit) >> 24;
  }
};

// Likewise. It has no NaN, which becomes the largest positive number.
struct E2M1 {
  static constexpr u32 kLargest = 7;
  static u32 encode(float v) {
    const u32 magnitude = std::min(round_magnitude<1, 1>(bits_of(v) & ~kSignBit), kLargest);
    return v != v ? kLargest : magnitude | (bits_of(v) & kSignBit) >> 28;
  }
};

}  // namespace simulator
