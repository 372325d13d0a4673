// Scheduling: clusters, then warps, then the divergent paths of a warp.
#include "machine.h"

#include <algorithm>

namespace simulator {
namespace {

constexpr u8 kPoison = 0xff;  // NaN in every float format
constexpr u32 kNoPc = ~0u;
// A warp's turn is bounded, so that an endless loop is noticed.
constexpr int kBranchesPerSlice = 32, kSlicesPerTurn = 128, kIdleRoundsBeforeDeadlock = 1000;

std::string describe(const Warp& w, u32 pc) {
  const Kernel& kernel = w.launch->kernel;
  const Dim3 id = w.block->id;
  return concat(" [block (", id.x, ",", id.y, ",", id.z, ") warp ", w.index, ", PTX line ", kernel.code[pc].line, " '",
                kernel.opcodes[pc], "']");
}

void check_block_exit(const Block& block) {
  for (auto& [actor, visit] : block.visitors)
    if (std::ranges::none_of(block.warps, [&](const Warp& w) { return w.clock.has_seen(visit, kAllLanes); }))
      fail("block may exit before another block's access to its shared memory at PTX line ", visit.line);
  for (auto& [offset, m] : block.mbarriers)
    if (!m.in_flight.empty()) fail("block exits with an st.async to its shared memory in flight");
}

void retire(Warp& w) {
  // PTX does not promise that the send survives this, and compute-sanitizer asks for the barrier.
  if (w.is_sending) fail("a sender exits with no cluster barrier after its st.async");
  if (!w.copies.empty()) fail("a thread exits with a cp.async in flight");
  Block& block = *w.block;
  Cluster& cluster = *block.cluster;
  block.live_warps--;
  cluster.live_warps--;
  w.launch->side_effects++;
  for (Barrier& b : block.barriers) w.launch->counters.barriers += b.release_if_complete(block.live_warps);
  // A warp that arrived and never waited must not count twice.
  if (w.cluster_generation == cluster.barrier.generation) cluster.barrier.arrived--;
  w.launch->counters.barriers += cluster.barrier.release_if_complete(cluster.live_warps);
  if (!block.live_warps) check_block_exit(block);
}

// Keeps paths sorted by pc, and merges those that meet.
void add_path(Warp& w, Warp::Path path) {
  if (!path.lanes) return;
  const auto it = std::ranges::lower_bound(w.paths, path.pc, {}, &Warp::Path::pc);
  if (it != w.paths.end() && it->pc == path.pc) {
    *it = {path.pc, it->lanes | path.lanes};
  } else {
    w.paths.insert(it, path);
  }
}

// Runs one path until it splits, stalls or catches up with another at `meeting_pc`.
void run_path(Warp& w, Warp::Path path, u32 meeting_pc) {
  const Instr* code = w.launch->kernel.code.data();
  u32 pc = path.pc;
  u64 executed = 0;
  int branches_left = w.paths.empty() ? kBranchesPerSlice : 0;  // with other paths about, a branch may meet one
  Step step = Step::Next;
  Mask lanes = path.lanes;
  try {
    while (pc != meeting_pc) {
      const Instr& in = code[pc];
      lanes = path.lanes;
      if (in.guard != kNoSlot) {
        const u32* guard = w[in.guard];
        lanes &= lanes_where([&](int lane) { return guard[lane] & 1; }) ^ (in.guard_negated ? kAllLanes : 0);
      }
      step = lanes ? in.run(w, in, lanes) : Step::Next;
      executed += in.counted;
      if (step == Step::Next) {
        pc++;
      } else if (step == Step::Branch && lanes == path.lanes && branches_left-- > 0) {
        pc = in.immediate;
      } else {
        break;
      }
    }
    switch (step) {
      case Step::Next:
        add_path(w, {pc, path.lanes});
        break;
      case Step::Blocked:
        executed -= code[pc].counted;
        add_path(w, {pc, path.lanes, true});
        break;
      case Step::Branch:
        add_path(w, {code[pc].immediate, lanes});
        add_path(w, {pc + 1, path.lanes & ~lanes});
        break;
      case Step::Exit:
        add_path(w, {pc + 1, path.lanes & ~lanes});
        if (!(w.live &= ~lanes)) retire(w);
    }
  } catch (const Fault& e) {
    fail(e.what(), describe(w, pc));
  }
  w.launch->counters.thread_instructions += executed * std::popcount(path.lanes);
}

// Lowest pc first, which brings diverged lanes back together.
void run_warp(Warp& w) {
  for (auto& path : w.paths) path.stalled = false;
  for (int slice = 0; slice < kSlicesPerTurn; slice++) {
    auto it = std::ranges::find(w.paths, false, &Warp::Path::stalled);
    if (it == w.paths.end()) return;
    const Warp::Path path = *it;
    it = w.paths.erase(it);
    run_path(w, path, it == w.paths.end() ? kNoPc : it->pc);
  }
}

// Sets up what all of a launch's clusters have in common.
void prepare(Cluster& cluster, Launch& launch) {
  const Kernel& kernel = launch.kernel;
  Row poison;
  std::memset(&poison, kPoison, sizeof poison);
  cluster.first_actor = cluster.actors = 0;
  cluster.blocks.resize(launch.cluster.count());
  for (u32 rank = 0; Block& block : cluster.blocks) {
    block.cluster = &cluster;
    block.rank = rank++;
    block.warps.resize(round_up(launch.block.count(), kLanes) / kLanes);
    for (u32 index = 0; Warp& w : block.warps) {
      w.launch = &launch;
      w.block = &block;
      w.index = index++;
      w.registers.assign(kernel.slots, poison);
      for (auto [slot, value] : kernel.constants) std::fill_n(w[slot], kLanes, value);
    }
  }
}

void start_warp(Warp& w) {
  const Launch& launch = *w.launch;
  Cluster& cluster = *w.block->cluster;
  const u32 threads = std::min<u32>(kLanes, launch.block.count() - w.index * kLanes);
  w.live = kAllLanes >> (kLanes - threads);
  w.may_use_global = launch.dependent ? 0 : kAllLanes;
  w.paths = {{0, w.live}};
  w.clock.start(cluster.first_actor, cluster.actors++);
  w.cluster_generation = Warp::kNotArrived;
  w.is_sending = false;
  w.copies.clear();
  w.committed_groups = {};
  w.local.assign(launch.kernel.local_bytes * kLanes, kPoison);
  for (auto [slot, fill] : launch.kernel.specials) fill(w, w[slot]);
}

void start_cluster(Cluster& cluster, const Launch& launch, Dim3 id) {
  const Dim3 shape = launch.cluster;
  cluster.id = id;
  cluster.first_actor += std::exchange(cluster.actors, 0);
  cluster.barrier.reset();
  for (Block& b : cluster.blocks) {
    const Dim3 at = shape.unflatten(b.rank);
    b.id = {id.x * shape.x + at.x, id.y * shape.y + at.y, id.z * shape.z + at.z};
    b.live_warps = b.warps.size();
    b.shared.assign(launch.kernel.static_shared_bytes + launch.dynamic_shared_bytes, kPoison);
    if (launch.settings.check_races) b.shadow.reset(b.shared.size());
    b.bytes_in_flight = b.bytes_prefetched = 0;
    for (Barrier& barrier : b.barriers) barrier.reset();
    b.mbarriers.clear();
    b.visitors.clear();
    for (Warp& w : b.warps) start_warp(w);
  }
  cluster.live_warps = cluster.actors;
}

void run_cluster(Cluster& cluster, const Launch& launch) {
  for (int idle_rounds = 0; cluster.live_warps;) {
    const u64 before = launch.side_effects;
    for (Block& block : cluster.blocks) {
      for (Warp& w : block.warps) {
        if (w.live && idle_rounds > kIdleRoundsBeforeDeadlock)
          fail("deadlock: ", cluster.live_warps, " warps are stuck", describe(w, w.paths[0].pc));
        run_warp(w);
      }
    }
    idle_rounds = launch.side_effects == before ? idle_rounds + 1 : 0;
  }
}

}  // namespace

void Barrier::reset() {
  arrived = expected = generation = 0;
  gathering.clear();
}

bool Barrier::release_if_complete(u32 live_warps) {
  if (!arrived || arrived < (expected ? expected : live_warps)) return false;
  std::swap(released, gathering);
  gathering.clear();
  arrived = 0;
  generation++;
  return true;
}

Counters run(const Kernel& kernel, const LaunchConfig& config, const Settings& settings) {
  // Kept between launches for their allocations.
  static Cluster cluster;
  static GlobalShadow shadow;
  shadow.reset();
  Launch launch{config, kernel, settings, shadow};
  prepare(cluster, launch);
  const Dim3 clusters{config.grid.x / config.cluster.x, config.grid.y / config.cluster.y,
                      config.grid.z / config.cluster.z};
  for (u32 z = 0; z < clusters.z; z++) {
    for (u32 y = 0; y < clusters.y; y++) {
      for (u32 x = clusters.x - std::min(clusters.x, settings.last_clusters); x < clusters.x; x++) {
        start_cluster(cluster, launch, {x, y, z});
        run_cluster(cluster, launch);
      }
    }
  }
  return launch.counters;
}

}  // namespace simulator
