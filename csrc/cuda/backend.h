// The CUDA kernels, as the binding sees them. A build without CUDA links absent.cpp in place of the rest.
#pragma once
#include <map>
#include <string>

#include "args.h"

namespace fused_norm::cuda {

// Each returns 0 once it has launched, or the floats of workspace that it needs. Backward takes zero rows.
// They make `device` current on this thread and leave it so: restoring another device on a fresh thread, such as
// autograd's, would create a context on GPU 0.
int64_t run(const ForwardArgs& args, Workspace workspace, int device, uintptr_t stream);
int64_t run(const BackwardArgs& args, Workspace workspace, int device, uintptr_t stream);

// The toolkit and the architectures, or "" in a build without CUDA. Does not initialize CUDA.
std::string describe_build();

// Why the kernels cannot run on `device`, with the cure, or "" if they can.
std::string unavailable_reason(int device);

// The fields of `Tuning` in plan.h by name, for sweeps and tests.
std::map<std::string, int> tuning_values();
void set_tuning(const std::string& name, int value);

}  // namespace fused_norm::cuda
