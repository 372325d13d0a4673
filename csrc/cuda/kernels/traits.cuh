// What an instance of a kernel fixes at compile time, and how the host finds one that takes a call.
#pragma once
#include "cuda/device/tile.cuh"
#include "cuda/kernels.h"

namespace fused_norm::cuda {

// The launch bound that holds a kernel to this many registers, and so makes room for more blocks on an SM.
constexpr int launch_bound(int registers) { return 65536 / registers / (4 * kWarp) * (4 * kWarp); }

// Whether an instance has an optional stage. Only kIfAsked costs a branch.
enum class Stage { kNever, kAlways, kIfAsked };

template <Stage kStage>
FUSED_NORM_DEVICE bool runs(bool asked) {
  return kStage == Stage::kAlways || (kStage == Stage::kIfAsked && asked);
}

constexpr bool allows(Stage stage, bool asked) {
  return stage == Stage::kIfAsked || asked == (stage == Stage::kAlways);
}

// The stage that reads or writes a tensor of format T, in a lean instance.
template <typename T>
constexpr Stage kStageOf = std::is_same_v<T, Absent> ? Stage::kNever : Stage::kAlways;

// A pack fills one access of the widest of the formats.
template <typename... Formats>
constexpr int kPackOf = ((Formats::kBits == 32) || ...) ? 4 : 8;

// The formats that a general instance takes with packs of kPack.
template <int kPack>
using AnyWith = std::conditional_t<kPack == 8, Any16Bit, Any>;

// True of a tensor that the call lacks: the stages say which it must have.
template <typename T, typename Tensor>
bool has_format(const Tensor& tensor) {
  if constexpr (kIsFixed<T>) return !tensor.data || tensor.dtype == T::kDType;
  return true;
}

// The first of the instances that takes the call. Each has `kernel_for(args, needs)`, which may return null.
template <typename... Instances, typename Args>
Kernel choose(const Args& args, Needs needs) {
  Kernel kernel = nullptr;
  static_cast<void>(((kernel = Instances::kernel_for(args, needs)) || ...));
  return kernel;
}

}  // namespace fused_norm::cuda
