// Control flow, shuffles, and the barriers of warps, blocks, clusters and grids.
#include "decoder.h"
#include "machine.h"

namespace simulator {
namespace {

template <Step kStep>
Step just(Warp&, const Instr&, Mask) {
  return kStep;
}

Step trap(Warp&, const Instr&, Mask) { fail("trap"); }

// A collective goes ahead once every live lane in its member mask has reached this same instruction.
bool converged(Warp& w, Slot member_mask, Mask lanes) {
  const u32* members = w[member_mask];
  Mask needed = 0, outsiders = 0;
  for (int i = 0; i < kLanes; i++) {
    needed |= members[i] & -(lanes >> i & 1);
    outsiders |= ~members[i] & 1u << i;
  }
  if (outsiders & lanes) fail("a lane is missing from its own member mask");
  return !(needed & w.live & ~lanes);
}

enum class Shuffle { Up, Down, Butterfly, Index };

// Operands: result, value, lane or distance, segment and clamp, member mask, in-range predicate. Orders no memory.
template <Shuffle kMode>
Step shuffle(Warp& w, const Instr& in, Mask lanes) {
  if (!converged(w, in.r[4], lanes)) return Step::Blocked;
  const u32 *value = w[in.r[1]], *bs = w[in.r[2]], *cs = w[in.r[3]], *members = w[in.r[4]];
  Row source, absent, in_range, out;
  for (int i = 0; i < kLanes; i++) {
    const int b = bs[i] & 31, segment = cs[i] >> 8 & 31, limit = (i & segment) | (cs[i] & 31 & ~segment);
    const int j = kMode == Shuffle::Up          ? i - b
                  : kMode == Shuffle::Down      ? i + b
                  : kMode == Shuffle::Butterfly ? i ^ b
                                                : (i & segment) | (b & ~segment);
    in_range.lane[i] = kMode == Shuffle::Up ? j >= limit : j <= limit;
    source.lane[i] = in_range.lane[i] ? j : i;
    absent.lane[i] = ((lanes & members[i]) >> source.lane[i] & 1) - 1;
  }
  for (int i = 0; i < kLanes; i++) out.lane[i] = value[source.lane[i]];
  // Reading an absent lane is undefined on hardware, and a NaN here.
  w.write(in.r[0], lanes, [&](int i) { return out.lane[i] | absent.lane[i]; });
  if (in.r[5] != kNoSlot) w.write(in.r[5], lanes, [&](int i) { return in_range.lane[i]; });
  return Step::Next;
}

Step sync_warp(Warp& w, const Instr& in, Mask lanes) {
  if (!converged(w, in.r[0], lanes)) return Step::Blocked;
  const u32* members = w[in.r[0]];
  for_groups(
      lanes, [&](int lane) { return members[lane]; },
      [&](Mask, Mask group) { group == w.live ? w.clock.sync_all_lanes() : w.clock.sync_lanes(group); });
  return Step::Next;
}

void arrive(Warp& w, Barrier& b, u32 live_warps) {
  w.clock.release_into(b.gathering);
  b.arrived++;
  w.launch->side_effects++;
  w.launch->counters.barriers += b.release_if_complete(live_warps);
}

Step wait(Warp& w, const Barrier& b, u32 generation) {
  if (b.generation == generation) return Step::Blocked;
  w.clock.acquire(b.released);
  return Step::Next;
}

Barrier& named_barrier(Warp& w, const Instr& in, Mask lanes) {
  const u32 id = w[in.r[0]][first_lane(lanes)];
  if (id >= w.block->barriers.size()) fail("no barrier ", id);
  return w.block->barriers[id];
}

Step block_arrive(Warp& w, const Instr& in, Mask lanes) {
  if (lanes != w.live) return Step::Blocked;
  Barrier& b = named_barrier(w, in, lanes);
  b.expected = w[in.r[1]][first_lane(lanes)] / kLanes;
  w.block_generation = b.generation;
  arrive(w, b, w.block->live_warps);
  return Step::Next;
}

Step block_wait(Warp& w, const Instr& in, Mask lanes) {
  return wait(w, named_barrier(w, in, lanes), w.block_generation);
}

Step cluster_arrive(Warp& w, const Instr&, Mask lanes) {
  if (lanes != w.live) return Step::Blocked;
  if (w.cluster_generation != Warp::kNotArrived) fail("second barrier.cluster.arrive without a wait");
  Cluster& cluster = *w.block->cluster;
  w.cluster_generation = cluster.barrier.generation;
  arrive(w, cluster.barrier, cluster.live_warps);
  return Step::Next;
}

Step cluster_wait(Warp& w, const Instr&, Mask lanes) {
  if (lanes != w.live) return Step::Blocked;
  if (w.cluster_generation == Warp::kNotArrived) fail("barrier.cluster.wait without an arrive");
  const Step step = wait(w, w.block->cluster->barrier, w.cluster_generation);
  if (step == Step::Next) {
    w.cluster_generation = Warp::kNotArrived;
    w.is_sending = false;
  }
  return step;
}

Step wait_for_earlier_grid(Warp& w, const Instr&, Mask lanes) {
  w.may_use_global |= lanes;
  return Step::Next;
}

Step start_dependents(Warp& w, const Instr&, Mask) {
  w.launch->counters.starts_dependents = true;
  return Step::Next;
}

void decode_shuffle(Decoder& d) {
  const Handler run = d.take("up")     ? shuffle<Shuffle::Up>
                      : d.take("down") ? shuffle<Shuffle::Down>
                      : d.take("bfly") ? shuffle<Shuffle::Butterfly>
                      : d.take("idx")  ? shuffle<Shuffle::Index>
                                       : nullptr;
  if (!run || !d.take("sync") || !d.take("b32")) return;
  const Slot in_range = d.elements(0) > 1 ? d.slot(0, 4, 1) : kNoSlot;
  d.emit(run).r = {d.slot(0), d.slot(1), d.slot(2), d.slot(3), d.slot(4), in_range};
}

void decode_barrier(Decoder& d) {
  d.take_any({"aligned", "cta"});
  if (d.take("warp") && d.take("sync")) {
    d.emit(sync_warp).r = {d.slot(0)};
  } else if (d.take("cluster")) {
    d.take_ordering();
    if (d.take("arrive")) d.emit(cluster_arrive);
    if (d.take("wait")) d.emit(cluster_wait);
  } else if (d.take("sync")) {
    d.emit(block_arrive).r = {d.slot(0), d.operand_count() > 1 ? d.slot(1) : d.constant(0)};
    d.emit(block_wait).r = {d.slot(0)};
  }
}

}  // namespace

void decode_sync(Decoder& d) {
  if (d.is("bra")) {
    d.take("uni");
    d.emit(just<Step::Branch>);
  } else if (d.is("ret") || d.is("exit")) {
    d.emit(just<Step::Exit>);
  } else if (d.is("trap")) {
    d.emit(trap);
  } else if (d.is("shfl")) {
    decode_shuffle(d);
  } else if (d.is("bar") || d.is("barrier")) {
    decode_barrier(d);
  } else if (d.is("fence")) {
    d.take_ordering();
    d.take("mbarrier_init");
    d.emit(just<Step::Next>);
  } else if (d.is("griddepcontrol") && d.take("wait")) {
    d.kernel().waits_for_earlier_grid = true;
    d.emit(wait_for_earlier_grid);
  } else if (d.is("griddepcontrol") && d.take("launch_dependents")) {
    d.emit(start_dependents);
  }
}

}  // namespace simulator
