// Turns a call from Python into the arguments of a backend, and runs it. fused_norm/_C.pyi describes the calls.
#pragma once
#include <pybind11/pybind11.h>

#include <cstdint>

namespace fused_norm::binding {

void forward(pybind11::handle tensors, pybind11::handle results, pybind11::handle options, uintptr_t stream);
void backward(pybind11::handle tensors, pybind11::handle results, pybind11::handle options, uintptr_t stream);
bool can_rebuild_on_cpu(pybind11::handle tensors, pybind11::handle options);

}  // namespace fused_norm::binding
