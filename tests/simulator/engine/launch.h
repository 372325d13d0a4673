// What goes into the machine for one launch, and what comes out.
#pragma once
#include "kernel.h"

namespace simulator {

// A span of host memory that kernels may use as global memory. Buffers may overlap.
struct Buffer {
  u64 start, end;
  int device;
  bool writable;
};

struct LaunchConfig {
  Dim3 grid, block, cluster;
  u32 dynamic_shared_bytes = 0;
  int device = 0;
  u64 stream = 0;
  bool dependent = false;  // may start before the previous kernel ends
  std::vector<u8> params;
};

// What the tests choose.
struct Settings {
  std::vector<Buffer> buffers;
  bool check_races = true;
  u32 last_clusters = ~0u;  // run only this many along grid.x
};

struct Counters {
  u64 thread_instructions = 0;  // each instruction times the lanes that reach it, predicated off or not
  u64 bytes_read = 0, bytes_written = 0;
  u64 sectors_read = 0, sectors_written = 0;  // distinct 32-byte sectors of each warp instruction
  u64 bank_conflicts = 0;
  u64 barriers = 0;           // of blocks and of clusters, once each time one opens
  u64 widest_in_flight = 0;   // the most cp.async bytes that one block had outstanding
  u64 widest_prefetched = 0;  // the most bytes by which one block's prefetches were ahead of its reads
  bool starts_dependents = false;
};

// Runs the launch to its end, or throws a Fault. Not reentrant.
Counters run(const Kernel&, const LaunchConfig&, const Settings&);

}  // namespace simulator
