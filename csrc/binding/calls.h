// Turns a call from Python into the arguments of a backend, and runs it.
#pragma once
#include "binding/call.h"

namespace fused_norm::binding {

void forward(Call& call);
void backward(Call& call);
void check_rebuild(Call& call);

}  // namespace fused_norm::binding
