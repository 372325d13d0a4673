// cvt.
#include <cmath>
#include <limits>

#include "lanewise.h"

namespace simulator {
namespace {

constexpr auto kSame = [](auto a) { return a; };

template <class Visit>
void with_any_integer(Name type, Visit visit) {
  if (type == "s8") visit(Plain<int8_t>{});
  if (type == "u8") visit(Plain<u8>{});
  with_integer(type, visit);
}

template <class T>
T saturate(float a) {
  using Limits = std::numeric_limits<T>;
  if (a != a) return 0;
  return a >= float(Limits::max()) ? Limits::max() : a <= float(Limits::min()) ? Limits::min() : T(a);
}

// The first source goes to the upper half.
template <class Narrow, int kBits>
void emit_pair(Decoder& d) {
  emit<U32, F32, F32>(d, [](float high, float low) { return Narrow::encode(high) << kBits | Narrow::encode(low); });
}

void decode_from_f32(Decoder& d, Name to) {
  if (to == "f64") return emit<Plain<double>, F32>(d, kSame);  // cuda_fp8.h goes through it before sm_89
  if (d.take("rzi")) {
    with_integer(to, [&]<class To>(To) { emit<To, F32>(d, [](float a) { return saturate<typename To::Value>(a); }); });
  } else if (d.take("rn")) {
    if (to == "f16") emit<F16, F32>(d, kSame);
    if (to == "bf16") emit<BF16, F32>(d, kSame);
    if (to == "f16x2") emit_pair<F16, 16>(d);
    if (to == "bf16x2") emit_pair<BF16, 16>(d);
    if (to == "e4m3x2" && d.take("satfinite")) emit_pair<E4M3, 8>(d);
    if (to == "e2m1x2" && d.take("satfinite")) emit_pair<E2M1, 4>(d);
  }
}

void decode_to_f32(Decoder& d, Name from) {
  if (from == "f16") emit<F32, F16>(d, kSame);
  if (from == "bf16") emit<F32, BF16>(d, kSame);
  if (!d.take("rn")) return;
  if (from == "f64") emit<F32, Plain<double>>(d, kSame);
  with_integer(from, [&]<class From>(From) { emit<F32, From>(d, kSame); });
}

template <class From>
void decode_between_integers(Decoder& d, Name to) {
  if (to == "u64" || to == "s64") emit<U64, From>(d, kSame);
  if (to == "u32" || to == "s32") emit<U32, From>(d, kSame);
  if (to == "u16") emit<Plain<u16>, From>(d, kSame);
  if (to == "s16") emit<Plain<int16_t>, From>(d, kSame);
  if (to == "u8") emit<Plain<u8>, From>(d, kSame);
}

}  // namespace

void decode_convert(Decoder& d) {
  if (!d.is("cvt")) return;
  const Name to = d.take_type(), from = d.take_type();
  if (from == "f32") return decode_from_f32(d, to);
  if (to == "f32") return decode_to_f32(d, from);
  with_any_integer(from, [&]<class From>(From) { decode_between_integers<From>(d, to); });
}

}  // namespace simulator
