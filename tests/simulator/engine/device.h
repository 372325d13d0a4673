// A card's limits, and what they mean for a kernel loaded on it.
#pragma once
#include "launch.h"

namespace simulator {

constexpr u32 kMaxThreadsPerBlock = 1024, kDefaultSharedLimit = 48 * 1024;

// A part of a card, such as a MIG partition, may have no room for a large cluster. Asked how many of those fit, CUDA
// answers with 0 or with cudaErrorInvalidClusterSize.
struct ClusterLimit {
  u32 blocks, is_error;
};

// The SMs on which a stream's kernels run: all of the device's, or fewer in a green context.
struct Context {
  u32 sm_count;
  ClusterLimit cluster_limit;
};

// runtime.py fills this in as an array, in this order.
struct Device {
  u32 capability, sm_count;
  u32 shared_per_block, shared_per_sm, shared_reserved, shared_granularity;
  u32 threads_per_sm, blocks_per_sm;
  u32 max_ptx;  // images for later architectures are treated as absent
  ClusterLimit cluster_limit;

  bool has_clusters() const { return capability >= 90; }
};

// One kernel on one device.
struct LoadedKernel {
  Device device;
  const Kernel* kernel;
  u32 ptx_version, binary_version, registers;
  u32 dynamic_shared_limit;

  u32 max_threads() const;
  u32 blocks_per_sm(u64 threads, u64 dynamic_shared_bytes) const;
  // These throw a Fault where a GPU would refuse.
  void set_dynamic_shared_limit(int bytes);
  void check_cluster(Dim3 cluster) const;
  void check_launch(const LaunchConfig&, const Context&) const;
};

}  // namespace simulator
