// Picks the compiled instance of a kernel for a call. The usual calls have lean ones, and the rest share general ones.
#pragma once
#include "cuda/layout.h"

namespace fused_norm::cuda {

// What the plan asks of a kernel, beyond the call's own arguments.
struct Needs {
  int pack;          // 8, 4 or 1 elements
  bool one_shot;     // forward without a loop
  bool relaunches;   // slices meet in the workspace, between launches
  bool simple_rows;  // one 32-bit multiplication finds a row in every tensor, which is all that a lean loop can do
};

using Kernel = const void*;

// Each is one list of instances, in a source file of its own so that they compile side by side. It returns
// null if none of them takes the call.
Kernel plain_forward_kernel(const ForwardArgs& args, Needs needs);
Kernel add_forward_kernel(const ForwardArgs& args, Needs needs);
Kernel general_forward_kernel(const ForwardArgs& args, Needs needs);
Kernel fp8_forward_kernel(const ForwardArgs& args, Needs needs);
Kernel lean_backward_kernel(const BackwardArgs& args, Needs needs);
Kernel general_backward_kernel(const BackwardArgs& args, Needs needs);

Kernel finalize_kernel();

}  // namespace fused_norm::cuda
