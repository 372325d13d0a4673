// Loads, stores, prefetches and address arithmetic.
#include "access.h"
#include "decoder.h"

namespace simulator {
namespace {

// Writes the destination of a load. `value(lane)` is sign- or zero-extended by its type.
template <class Value>
[[gnu::always_inline]] inline void deliver(Warp& w, const Instr& in, Slot to, Mask lanes, Value value) {
  if (!in.wide) return w.write(to, lanes, value);
  w.write64(to, lanes, [&](int lane) { return Halves::of(value(lane)); });
}

template <class T, int N>
Step load(Warp& w, const Instr& in, Mask lanes) {
  constexpr u32 kBytes = N * sizeof(T);
  const Access access(w, in, {in.space, in.address, Use::Read, kBytes, kBytes}, lanes);
  T gathered[kLanes * N];
  if (!access.is_one_run()) {
    if (lanes != kAllLanes) std::memset(gathered, 0, sizeof gathered);
    for_lanes(lanes, [&](int lane) { std::memcpy(&gathered[lane * N], access[lane], kBytes); });
  }
  const T* values = access.is_one_run() ? reinterpret_cast<const T*>(access[0]) : gathered;
  T elements[N][kLanes];  // transposing all of them in one loop is what vectorises
  for (int lane = 0; lane < kLanes; lane++)
    for (int i = 0; i < N; i++) elements[i][lane] = values[lane * N + i];
  for (int i = 0; i < N; i++) deliver(w, in, in.r[i], lanes, [&](int lane) { return elements[i][lane]; });
  return Step::Next;
}

// Every warp begins with dozens of these, nearly always with one address for all lanes.
template <class T, int N>
Step load_param(Warp& w, const Instr& in, Mask lanes) {
  const std::vector<u8>& params = w.launch->params;
  const u32* base = w[in.address.base];
  const u32 first = base[first_lane(lanes)];
  const u64 address = w.address(in.address, first_lane(lanes));
  T values[N];
  if (lanes & lanes_where([&](int lane) { return base[lane] != first; }) || address % sizeof values ||
      address >= params.size() || address + sizeof values > params.size())
    return load<T, N>(w, in, lanes);
  std::memcpy(values, &params[address], sizeof values);
  for (int i = 0; i < N; i++) deliver(w, in, in.r[i], lanes, [&](int) { return values[i]; });
  return Step::Next;
}

template <class T, int N, Use kUse = Use::Write>
Step store(Warp& w, const Instr& in, Mask lanes) {
  constexpr u32 kBytes = N * sizeof(T);
  const Access access(w, in, {in.space, in.address, kUse, kBytes, kBytes}, lanes);
  const u32* rows[N];
  for (int i = 0; i < N; i++) rows[i] = w[in.r[i]];
  T values[kLanes][N];
  for (int lane = 0; lane < kLanes; lane++)
    for (int i = 0; i < N; i++)
      values[lane][i] = rows[i][lane] | (sizeof(T) == 8 ? u64(rows[i][kLanes + lane]) << 32 : 0);
  if (access.is_one_run()) {
    std::memcpy(access[0], values, sizeof values);
  } else {
    for_lanes(lanes, [&](int lane) { std::memcpy(access[lane], values[lane], kBytes); });
  }
  w.launch->side_effects++;
  return Step::Next;
}

Step prefetch(Warp& w, const Instr& in, Mask lanes) {
  Access(w, in, {in.space, in.address, Use::Prefetch, 1, 1}, lanes);
  return Step::Next;
}

template <bool kToGeneric>
Step convert_address(Warp& w, const Instr& in, Mask lanes) {
  const u32 tag = generic_tag(in.space) >> 32;
  const u32* from = w[in.r[1]];
  w.write64(in.r[0], lanes, [&](int i) { return Halves{from[i], from[kLanes + i] + (kToGeneric ? tag : -tag)}; });
  return Step::Next;
}

Step map_to_rank(Warp& w, const Instr& in, Mask lanes) {
  for_lanes(lanes, [&](int lane) {
    w[in.r[0]][lane] = (w[in.r[1]][lane] & kOffsetMask) | (w[in.r[2]][lane] + 1) << kRankShift;
    if (in.wide) w[in.r[0] + 1][lane] = w[in.r[1] + 1][lane];
  });
  return Step::Next;
}

template <class T, int N>
Handler transfer(bool loads, Space space) {
  if constexpr (N * sizeof(T) > kGranuleBytes) {
    fail("accesses are at most 16 bytes");
  } else {
    if (!loads) return store<std::make_unsigned_t<T>, N>;
    return space == Space::Param ? load_param<T, N> : load<T, N>;
  }
}

template <class T>
Handler transfer(bool loads, Space space, int n) {
  return n == 4 ? transfer<T, 4>(loads, space) : n == 2 ? transfer<T, 2>(loads, space) : transfer<T, 1>(loads, space);
}

Handler transfer(bool loads, Space space, int n, Name type) {
  if (type == "s8") return transfer<int8_t>(loads, space, n);
  if (type == "s16") return transfer<int16_t>(loads, space, n);
  if (type == "s32") return transfer<int32_t>(loads, space, n);
  if (type.ends_with("8")) return transfer<u8>(loads, space, n);
  if (type.ends_with("16")) return transfer<u16>(loads, space, n);
  if (type.ends_with("32")) return transfer<u32>(loads, space, n);
  if (type.ends_with("64")) return transfer<u64>(loads, space, n);
  fail("unknown type");
}

void decode_transfer(Decoder& d) {
  const bool loads = d.is("ld");
  const int n = d.take("v4") ? 4 : d.take("v2") ? 2 : 1, data = loads ? 0 : 1;
  const Name type = d.take_type();
  const Space space = d.take_space();
  d.take_any({"weak", "volatile", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::evict_first", "L1::evict_last",
              "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"});
  const bool relaxed =
      !loads && space == Space::Global && n == 1 && type == "b32" && d.take("relaxed") && d.take("sys");
  Instr& in = d.emit(relaxed ? store<u32, 1, Use::RelaxedWrite> : transfer(loads, space, n, type));
  in.space = space;
  in.address = d.address(1 - data);
  for (int i = 0; i < n; i++) {
    in.r[i] = d.slot(data, type.ends_with("64") ? 8 : 4, i);
    in.wide |= d.is_wide(data, i);
  }
}

}  // namespace

void decode_memory(Decoder& d) {
  if (d.is("ld") || d.is("st")) {
    decode_transfer(d);
  } else if (d.is("prefetch") && d.take("L2")) {
    d.take_any({"L2::evict_last", "L2::evict_normal"});
    Instr& in = d.emit(prefetch);
    in.space = d.take_space();
    in.address = d.address(0);
  } else if (d.is("cvta") && d.take("u64")) {
    d.emit(d.take("to") ? convert_address<false> : convert_address<true>, {8, 8}).space = d.take_space();
  } else if (d.is("mapa")) {
    d.take("shared::cluster");
    const u32 bytes = d.take_type() == "u64" ? 8 : 4;
    d.emit(map_to_rank, {bytes, bytes, 4}).wide = bytes == 8;
  }
}

}  // namespace simulator
