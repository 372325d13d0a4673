// cp.async: a thread's copies from global to shared memory, and its waits for them.
#include "access.h"
#include "decoder.h"

namespace simulator {
namespace {

// The last operand is the number of bytes to read or, with kIgnoreSource, a predicate that says to read none.
template <bool kIgnoreSource>
Step copy_async(Warp& w, const Instr& in, Mask lanes) {
  const u32 bytes = in.immediate;
  const Access to(w, in, {Space::Shared, in.address, Use::AsyncWrite, bytes, bytes}, lanes);
  const u8* shared = w.block->shared.data();
  const auto source_size = [&](int lane) {
    const u32 operand = w[in.r[0]][lane];
    return !kIgnoreSource ? operand : operand & 1 ? 0 : bytes;
  };
  auto issue = [&](int lane, const u8* source) {
    w.copies.push_back(
        {source, u32(to[lane] - shared), w.committed_groups[lane], u8(bytes), u8(source_size(lane)), u8(lane)});
  };
  for_groups(lanes, source_size, [&](u32 source_bytes, Mask group) {
    if (source_bytes > bytes) fail("cp.async source size exceeds the copy size");
    if (!source_bytes) return for_lanes(group, [&](int lane) { issue(lane, nullptr); });
    const Access from(w, in, {Space::Global, in.address2, Use::Read, source_bytes, bytes}, group);
    for_lanes(group, [&](int lane) { issue(lane, from[lane]); });
    w.block->bytes_in_flight += source_bytes * std::popcount(group);
  });
  u64& widest = w.launch->counters.widest_in_flight;
  widest = std::max(widest, w.block->bytes_in_flight);
  return Step::Next;
}

Step commit_group(Warp& w, const Instr&, Mask lanes) {
  for (int lane = 0; lane < kLanes; lane++) w.committed_groups[lane] += lanes >> lane & 1;
  return Step::Next;
}

// A copy becomes a write by its own thread at the time of the wait, so others need a barrier after that.
[[gnu::flatten]] void land(Warp& w, const AsyncCopy& copy) {
  Block& block = *w.block;
  u8* to = &block.shared[copy.offset];
  if (copy.source_bytes == 16) {
    std::memcpy(to, copy.source, 16);
  } else {
    std::memset(to, 0, copy.bytes);
    if (copy.source) std::memcpy(to, copy.source, copy.source_bytes);
  }
  block.bytes_in_flight -= copy.source_bytes;
  if (w.launch->settings.check_races) block.shadow.land(copy.offset, copy.bytes, w.clock.now(1u << copy.lane, 0));
}

Step wait_group(Warp& w, const Instr& in, Mask lanes) {
  std::erase_if(w.copies, [&](const AsyncCopy& copy) {
    const bool due = lanes >> copy.lane & 1 && copy.group + in.immediate < w.committed_groups[copy.lane];
    if (due) land(w, copy);
    return due;
  });
  return Step::Next;
}

}  // namespace

void decode_async_copy(Decoder& d) {
  if (!d.is("cp") || !d.take("async")) return;
  if (d.take("commit_group")) {
    d.emit(commit_group);
  } else if (d.take("wait_group")) {
    d.emit(wait_group).immediate = d.immediate(0);
  } else if (d.take("wait_all")) {
    d.emit(commit_group);
    d.emit(wait_group);
  } else if (d.take_any({"ca", "cg"}) && d.take("global") && d.take_space() == Space::Shared) {
    d.take_any({"L2::64B", "L2::128B", "L2::256B"});
    Instr& in = d.emit(d.is_predicate(d.operand_count() - 1) ? copy_async<true> : copy_async<false>);
    in.address = d.address(0);
    in.address2 = d.address(1);
    in.immediate = d.immediate(2);
    in.r = {d.slot(d.operand_count() - 1)};  // without a fourth operand, the copy size
  }
}

}  // namespace simulator
