#include "device.h"

#include <algorithm>

namespace simulator {
namespace {

// Each quarter of an SM has its own registers, and hands them to warps in units of 256.
u32 warps_that_fit(u32 registers_per_thread) {
  constexpr u32 kQuarters = 4, kRegistersPerQuarter = 16384, kUnit = 256;
  return kQuarters * (kRegistersPerQuarter / round_up(kLanes * std::max(registers_per_thread, 1u), kUnit));
}

}  // namespace

u32 LoadedKernel::max_threads() const {
  const auto& declared = kernel->bounds.max_block;
  return std::min<u64>(declared ? declared->count() : kMaxThreadsPerBlock, warps_that_fit(registers) * kLanes);
}

u32 LoadedKernel::blocks_per_sm(u64 threads, u64 dynamic_shared_bytes) const {
  if (!threads) fail("empty block");
  if (threads > max_threads() || dynamic_shared_bytes > dynamic_shared_limit) return 0;
  const u32 warps = round_up(threads, kLanes) / kLanes;
  const u32 shared =
      round_up(device.shared_reserved + kernel->static_shared_bytes + dynamic_shared_bytes, device.shared_granularity);
  return std::min({device.blocks_per_sm, device.threads_per_sm / kLanes / warps, warps_that_fit(registers) / warps,
                   device.shared_per_sm / std::max(shared, 1u)});
}

void LoadedKernel::set_dynamic_shared_limit(int bytes) {
  if (bytes < 0 || bytes + kernel->static_shared_bytes > device.shared_per_block)
    fail("too much shared memory: ", bytes, " dynamic and ", kernel->static_shared_bytes, " static bytes, of ",
         device.shared_per_block);
  dynamic_shared_limit = bytes;
}

void LoadedKernel::check_cluster(Dim3 cluster) const {
  constexpr u32 kPortableClusterSize = 8;
  if (!cluster.count()) fail("empty cluster");
  if (cluster.count() > kPortableClusterSize) fail("cluster is too large: ", cluster.count(), " blocks");
  if (cluster.count() > 1 && !device.has_clusters()) fail("clusters need capability 90, not ", device.capability);
  if (cluster.count() > 1 && ptx_version < 90) fail("clusters need PTX for compute_90, not compute_", ptx_version);
}

void LoadedKernel::check_launch(const LaunchConfig& c, const Context& context) const {
  const LaunchBounds& bounds = kernel->bounds;
  if (!c.grid.count() || !c.block.count()) fail("empty grid or block");
  if (c.grid.x > INT32_MAX || c.grid.y > 65535 || c.grid.z > 65535) fail("grid is too large");
  if (c.block.count() > max_threads() || c.block.z > 64)
    fail("block is too large: ", c.block.count(), " threads, where this kernel allows ", max_threads());
  if (bounds.required_block && c.block != *bounds.required_block) fail("block differs from .reqntid");
  if (bounds.required_cluster && c.cluster != *bounds.required_cluster) fail("cluster differs from .reqnctapercluster");
  check_cluster(c.cluster);
  if (c.cluster.count() > context.cluster_limit.blocks)
    fail("the stream's context has no room for a cluster of ", c.cluster.count(), " blocks");
  if (c.grid.x % c.cluster.x || c.grid.y % c.cluster.y || c.grid.z % c.cluster.z) fail("cluster does not divide grid");
  if (c.dynamic_shared_bytes > dynamic_shared_limit)
    fail(c.dynamic_shared_bytes, " bytes of dynamic shared memory exceed cudaFuncAttributeMaxDynamicSharedMemorySize (",
         dynamic_shared_limit, ")");
  if (c.dependent && !kernel->waits_for_earlier_grid) fail("dependent launch of code that has no griddepcontrol.wait");
}

}  // namespace simulator
