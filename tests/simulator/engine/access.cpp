#include "access.h"

#include <algorithm>

namespace simulator {
namespace {

constexpr u32 kSectorBytes = 32, kBanks = 32;

bool holds(const Buffer& b, u64 start, u64 end) { return start >= b.start && start < end && end <= b.end; }

bool allowed(const Launch& launch, u64 start, u64 end, bool writes) {
  return std::ranges::any_of(launch.settings.buffers, [&](const Buffer& b) {
    return holds(b, start, end) && b.device == launch.device && (b.writable || !writes);
  });
}

// Memory that nobody may write cannot race, so it needs no shadow.
bool may_be_written(const Launch& launch, u64 start, u64 end) {
  return std::ranges::any_of(launch.settings.buffers,
                             [&](const Buffer& b) { return b.writable && start < b.end && b.start < end; });
}

[[noreturn]] void refuse(const Launch& launch, u64 address, u32 bytes, bool writes) {
  const Buffer* nearest = nullptr;
  auto distance = [&](const Buffer& b) {
    return address < b.start ? b.start - address : address - std::min(address, b.end);
  };
  if (writes && allowed(launch, address, address + bytes, false)) fail("write to a read-only buffer");
  for (const Buffer& b : launch.settings.buffers) {
    if (holds(b, address, address + bytes))
      fail("a kernel on device ", launch.device, " accesses a buffer on device ", b.device);
    if (!nearest || distance(b) < distance(*nearest)) nearest = &b;
  }
  if (!nearest) fail("out-of-bounds global access: no buffer is registered");
  fail("out-of-bounds global ", writes ? "write" : "read", ": ", bytes, " bytes at offset ",
       int64_t(address - nearest->start), " of the nearest buffer, which has ", nearest->end - nearest->start);
}

}  // namespace

SharedRef find_shared(Warp& w, Space space, u64 address, u64 bytes) {
  Block* block = w.block;
  if (const u64 rank = address >> kRankShift) {
    if (rank > block->cluster->blocks.size()) fail("out-of-bounds shared access: no block of rank ", rank - 1);
    block = &block->cluster->blocks[rank - 1];
  }
  if (block != w.block) {
    if (space == Space::Shared) fail("a .shared::cta access to another block");
    if (!block->live_warps) fail("access to the shared memory of a block that has exited");
    if (std::ranges::none_of(block->warps, [&](const Warp& other) { return w.clock.has_heard_from(other.clock); }))
      fail("access to the shared memory of a block that may not have started");
  }
  const int64_t offset = int64_t(address & kOffsetMask) - kSharedBase;
  if (offset < 0 || offset + bytes > block->shared.size())
    fail("out-of-bounds shared access: ", bytes, " bytes at offset ", offset, " of ", block->shared.size());
  return {block, u32(offset)};
}

Access::Access(Warp& w, const Instr& in, const Request& request, Mask lanes) : w_(w), in_(in), request_(request) {
  const Address a = request.address;
  const u32* base = w[a.base];
  if (a.wide) {
    for (int i = 0; i < kLanes; i++) at_[i] = (base[i] | u64(base[kLanes + i]) << 32) + a.offset;
  } else {
    for (int i = 0; i < kLanes; i++) at_[i] = u32(base[i] + a.offset);
  }
  if (request.space != Space::Generic) {
    locate(request.space, lanes);
    return;
  }
  for_groups(
      lanes, [&](int lane) { return u32(at_[lane] >> kTagShift); },
      [&](u32 tag, Mask group) {
        const Space space = Space(tag);
        if (space != Space::Shared && space != Space::Local && space != Space::Param) return locate_global(group);
        shift(group, -generic_tag(space));
        locate(space == Space::Shared ? Space::Cluster : space, group);
      });
}

void Access::locate(Space space, Mask lanes) {
  if (space == Space::Global) return locate_global(lanes);
  if (space == Space::Local || space == Space::Param) return locate_private(space, lanes);
  if (space == Space::Shared) return locate_shared(space, lanes);
  for_groups(
      lanes, [&](int lane) { return at_[lane] >> kRankShift; }, [&](u64, Mask group) { locate_shared(space, group); });
}

void Access::shift(Mask lanes, u64 distance) {
  if (lanes != kAllLanes) return for_lanes(lanes, [&](int lane) { at_[lane] += distance; });
  for (u64& address : at_) address += distance;
}

// Finds the bytes that `lanes` cover, so that one bounds check serves them all. Checks their alignment.
Access::Span Access::measure(Mask lanes) {
  const u64 bytes = request_.bytes, first = at_[first_lane(lanes)];
  u64 low = first, high = first, gaps = 0, all_bits = 0;
  if (lanes == kAllLanes) {
    u64 expected = first;
    for (u64 address : at_) {
      gaps |= address ^ expected;
      all_bits |= address;
      expected += bytes;
    }
    high = at_[kLanes - 1];
  }
  if (lanes != kAllLanes || gaps) {
    const u64 origin = first - first_lane(lanes) * bytes;
    for_lanes(lanes, [&](int lane) {
      low = std::min(low, at_[lane]);
      high = std::max(high, at_[lane]);
      gaps |= at_[lane] ^ (origin + lane * bytes);
      all_bits |= at_[lane];
    });
  }
  if (all_bits % request_.align) fail("misaligned access: the address is not a multiple of ", request_.align);
  one_run_ = lanes == kAllLanes && !gaps;
  return {low, std::max(high, high + bytes), !gaps, low == high};
}

template <class AnyShadow>
[[gnu::flatten]] void Access::check_races(AnyShadow& shadow, const Span& span, Mask lanes) {
  const WarpClock& clock = w_.clock;
  Event now = clock.now(lanes, in_.line);
  if (request_.use == Use::AsyncWrite) now.time = kInFlight;
  if (request_.use == Use::Read && span.uniform)
    return shadow.read(shadow[span.start], span.start, request_.bytes, clock, now);
  auto check_lanes = [&](auto bytes) {
    if (request_.use == Use::Read) {
      for_lanes(lanes, [&](int lane) { shadow.read(shadow[at_[lane]], at_[lane], bytes, clock, now.of_lane(lane)); });
    } else {
      for_lanes(lanes, [&](int lane) { shadow.write(shadow[at_[lane]], at_[lane], bytes, clock, now.of_lane(lane)); });
    }
  };
  // Whole packs are most of the traffic, and a constant size removes most of the work.
  if (request_.bytes == kGranuleBytes) return check_lanes(std::integral_constant<u32, kGranuleBytes>());
  check_lanes(request_.bytes);
}

void Access::locate_global(Mask lanes) {
  Launch& launch = *w_.launch;
  const u32 bytes = request_.bytes;
  const bool writes = request_.use == Use::Write || request_.use == Use::RelaxedWrite;
  const Span span = measure(lanes);
  if (!allowed(launch, span.start, span.end, writes) || span.end - span.start < bytes) {
    for_lanes(lanes, [&](int lane) {  // lanes may be in different buffers
      if (!allowed(launch, at_[lane], at_[lane] + bytes, writes)) refuse(launch, at_[lane], bytes, writes);
    });
  }
  u64& prefetched = w_.block->bytes_prefetched;
  if (request_.use == Use::Prefetch) {
    prefetched += 32 * count_sectors(span, lanes);
    launch.counters.widest_prefetched = std::max(launch.counters.widest_prefetched, prefetched);
    return;
  }
  if (!writes) prefetched -= std::min<u64>(prefetched, bytes * std::popcount(lanes));
  if (lanes & ~w_.may_use_global) fail("global access before griddepcontrol.wait in a dependent launch");
  (writes ? launch.counters.bytes_written : launch.counters.bytes_read) += bytes * std::popcount(lanes);
  (writes ? launch.counters.sectors_written : launch.counters.sectors_read) += count_sectors(span, lanes);
  if (launch.settings.check_races && request_.use != Use::RelaxedWrite && may_be_written(launch, span.start, span.end))
    check_races(launch.shadow, span, lanes);
}

void Access::locate_shared(Space space, Mask lanes) {
  Span span = measure(lanes);
  const auto [block, offset] = find_shared(w_, space, span.start, span.end - span.start);
  shift(lanes, offset - span.start);
  span.start = offset;
  // An st.async is waited for through its mbarrier instead.
  if (block != w_.block && request_.use != Use::AsyncWrite) {
    const Event now = w_.clock.now(lanes, in_.line);
    block->visitors[now.actor] = now;
  }
  if (!span.contiguous && !span.uniform) w_.launch->counters.bank_conflicts += count_bank_conflicts(lanes);
  if (w_.launch->settings.check_races) check_races(block->shadow, span, lanes);
  shift(lanes, reinterpret_cast<u64>(block->shared.data()));
}

void Access::locate_private(Space space, Mask lanes) {
  const bool local = space == Space::Local;
  const u64 limit = local ? w_.local.size() / kLanes : w_.launch->params.size();
  if (const Span span = measure(lanes); span.end > limit)
    fail("out-of-bounds ", local ? "local" : "parameter", " access: it ends at byte ", span.end, " of ", limit);
  if (!local && request_.use != Use::Read) fail("write to a kernel parameter");
  const u64 base = reinterpret_cast<u64>(local ? w_.local.data() : w_.launch->params.data());
  for_lanes(lanes, [&](int lane) { at_[lane] += base + (local ? lane * limit : 0); });
  one_run_ = false;
}

u32 Access::count_sectors(const Span& span, Mask lanes) const {
  if (one_run_ || span.uniform) return (span.end - 1) / kSectorBytes - span.start / kSectorBytes + 1;
  u64 sectors[kLanes], *end = sectors;
  for_lanes(lanes, [&](int lane) {
    const u64 sector = at_[lane] / kSectorBytes;
    if (end == sectors || end[-1] != sector) *end++ = sector;
  });
  if (std::is_sorted(sectors, end)) return end - sectors;
  u32 distinct = 0;
  for (u64* sector = sectors; sector != end; sector++) distinct += std::find(sectors, sector, *sector) == sector;
  return distinct;
}

// Lanes are served 128 bytes at a time; within such a group, distinct words in one bank take turns.
u32 Access::count_bank_conflicts(Mask lanes) const {
  const u32 group = 4 * kBanks / std::max(request_.bytes, 4u);
  u32 conflicts = 0;
  for (u32 first = 0; first < kLanes; first += group) {
    u32 words[kBanks][kLanes];
    u8 depth[kBanks] = {}, worst = 1;
    for_lanes(lanes & kAllLanes >> (kLanes - group) << first, [&](int lane) {
      const u32 word = at_[lane] / 4, bank = word % kBanks;
      u32* end = words[bank] + depth[bank];
      if (std::find(words[bank], end, word) != end) return;
      *end = word;
      worst = std::max(worst, ++depth[bank]);
    });
    conflicts += worst - 1;
  }
  return conflicts;
}

}  // namespace simulator
