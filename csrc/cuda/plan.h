// Decides how a call is laid out on a device. Pure: it makes no CUDA call.
//
// The threads of a row and its slices, and so the order of every sum along it, follow from the width, the dtypes and
// the device. The number of rows, the strides and the schedule change only the instance, the rows in a block and the
// grid: that is batch invariance.
#pragma once
#include <optional>

#include "cuda/kernels.h"

namespace fused_norm::cuda {

// Every value is estimated; none has been measured on a GPU. `fused-norm bench --sweep` tries others.
struct Tuning {
  int forward_threads = 128;    // per block: several blocks on an SM hide each other's barriers
  int backward_threads = 512;   // per block: each block writes a row of partial sums, so few blocks are better
  int narrow_threads = 2;       // the fewest on a row, where it has the packs: their accesses fill a 32-byte sector
  int max_slice = 16384;        // elements; less makes a cluster of a row that one block could hold
  int ring_depth = 0;           // 0: the least that keeps `bytes_in_flight_target` outstanding
  int one_shot_threads = 1024;  // per SM: a forward call that needs no more takes the one-shot kernel
  int backward_tile = 64;       // iterations of a block that is not persistent: partial rows are then 2% of the traffic
  int backward_min_rows = 4;    // per block, so that few rows make few partial rows
  int clusters = 1;
  int dependent_launch = 1;
};

struct DeviceInfo {
  int capability;  // 90 for 9.0
  int code;        // the PTX target of the code that is loaded, which may be older than the device
  int sm_count, threads_per_sm, shared_per_sm, shared_per_block;
  bool has_clusters;
};

// What a call asks of a block.
struct Demand {
  int pack, elements;  // of one access, and of one thread
  int parameters;      // that a looping kernel stages in shared memory, as fp32
  int streamed_bytes;  // for each column, of all the tensors that pass through the ring
  int reserved_bytes;  // at least `streamed_bytes`: slices leave room for these, so that related calls share slices
  bool backward;
  int block_packs = 0;     // that share a scale, with block-scaled output
  bool pads_rows = false;  // of its scales, to a multiple of kSwizzleRows
};

struct Geometry {
  int blocks_x, blocks_y, threads_x, threads_y;
  uint32_t shared_bytes;
  bool cluster;  // of all `blocks_y`
};

struct Plan {
  Geometry geometry;
  Layout layout;
  bool is_sliced;  // a block then has one row, even if it joins the slices
};

// The steps, in order. The first decides all that a row's bits depend on.
Plan plan_row(const Problem& problem, const Demand& demand, const DeviceInfo& device, const Tuning& tuning);

// The same for a backward block that takes both slices of a row, and so has twice the elements in each thread. Nothing
// if the row has another number of slices, or shared memory has no room.
struct JoinedRow {
  Plan plan;
  Demand demand;
};
std::optional<JoinedRow> join_slices(const Plan& plan, const Demand& demand, const DeviceInfo& device);

// Adds `parameter` to what a looping block stages, unless it varies by row or those slices leave no room for it.
bool try_to_stage(const Parameter& parameter, const Plan& plan, Demand& demand, const DeviceInfo& device);

// Whether a forward call takes the one-shot kernel. If so, `plan_one_shot` finishes its plan.
bool takes_one_shot(const Plan& plan, const Problem& problem, const DeviceInfo& device, const Tuning& tuning);
void plan_one_shot(Plan& plan, int64_t rows, const Demand& demand, const DeviceInfo& device, const Tuning& tuning);

// The block and the ring of a looping kernel, whose instance uses `registers`.
void plan_block(Plan& plan, int64_t rows, int registers, const Demand& demand, const DeviceInfo& device,
                const Tuning& tuning);

// Shares out the rows among its blocks, of which the device holds `resident` for each slice at once.
void plan_grid(Plan& plan, const Problem& problem, bool backward, int resident, const Tuning& tuning);

}  // namespace fused_norm::cuda
