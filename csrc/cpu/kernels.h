// What each instruction set's build of kernels/ offers. A kernel runs on one thread, over the share that it is given.
#pragma once
#include "args.h"

namespace fused_norm::cpu {

constexpr int kColumnStep = 32;  // a multiple of every instruction set's pack

struct Range {
  int64_t begin, end;
};

// Parameter gradients are summed within each slab of rows, then over the slabs. The slabs follow from the shape alone,
// so the bits do not depend on the number of threads.
struct Slabs {
  int64_t count, rows;
  int64_t pitch;                   // floats from a slab's sums to the next one's: the width, up to a whole kColumnStep
  float *weight_sums, *bias_sums;  // null if not wanted, or if `sum_columns` is to read the rows itself
};

struct Kernels {
  const char* name;
  void (*forward)(const ForwardArgs& args, Range rows);
  // Writes the rows' gradients, and overwrites the sums that are not null with those of these rows.
  void (*backward)(const BackwardArgs& args, Range rows, float* weight_sums, float* bias_sums);
  // Writes the parameter gradients. `columns` begins at a multiple of kColumnStep.
  void (*sum_columns)(const BackwardArgs& args, const Slabs& slabs, Range columns);
  bool (*can_rebuild_all)(const Problem& problem, DType output);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;  // the last two only on x86-64

}  // namespace fused_norm::cpu
