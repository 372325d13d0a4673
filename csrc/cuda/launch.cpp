// From a checked call to its launches.
#include <algorithm>
#include <initializer_list>

#include "cuda/backend.h"
#include "cuda/runtime.h"
#include "cuda/tuning.h"

namespace fused_norm::cuda {
namespace {

using Tensors = std::initializer_list<const Rows*>;

int bytes_per_column(Tensors tensors) {
  int bits = 0;
  for (const Rows* rows : tensors) bits += rows->data ? bits_of(rows->dtype) : 0;
  return bits / 8;
}

// The elements that fill one access of the widest dtype, or fewer if they do not divide the width. Taking a smaller
// pack for a misaligned tensor would let an address change the bits, so that is refused and the caller copies it.
int choose_pack(const Problem& problem, Tensors tensors) {
  const auto is_fp32 = [](const Rows* rows) { return rows->data && rows->dtype == DType::kFloat32; };
  if (problem.width % 4) return 1;
  const int pack = problem.width % 8 || std::any_of(tensors.begin(), tensors.end(), is_fp32) ? 4 : 8;
  const auto require_aligned = [&](const void* data, int64_t strides, DType dtype) {
    const int access = std::min(kAccessBytes, pack * bits_of(dtype) / 8);
    if ((reinterpret_cast<uintptr_t>(data) | strides) & (access - 1))
      throw Refusal("a tensor is not aligned to 16 bytes");
  };
  for (const Rows* rows : tensors) require_aligned(rows->data, rows->stride | rows->jump, rows->dtype);
  for (const Parameter* vector : {&problem.weight, &problem.bias}) require_aligned(vector->data, 0, vector->dtype);
  return pack;
}

bool has_simple_rows(const Problem& problem, Tensors tensors) {
  const auto is_simple = [](const Rows* rows) { return !rows->inner_rows && rows->stride <= UINT32_MAX; };
  return problem.rows <= INT32_MAX && std::all_of(tensors.begin(), tensors.end(), is_simple);
}

Kernel find_kernel(const ForwardArgs& args, Needs needs) {
  if (args.output.dtype == DType::kFloat8) return fp8_forward_kernel(args, needs);
  const Kernel lean = args.residual_out.data ? add_forward_kernel(args, needs) : plain_forward_kernel(args, needs);
  return lean ? lean : general_forward_kernel(args, needs);
}

Kernel find_kernel(const BackwardArgs& args, Needs needs) {
  const Kernel lean = lean_backward_kernel(args, needs);
  return lean ? lean : general_backward_kernel(args, needs);
}

// The forward or the backward kernel, planned for one call.
class RowKernel {
 public:
  template <typename Args>
  RowKernel(const Args& args, const Demand& demand, bool simple_rows, const Device& device, const Tuning& tuning)
      : device_(device), tuning_(tuning), rows_(args.rows), plan_(plan_row(args.width, demand, device.info(), tuning)) {
    if (plan_for(args, demand, simple_rows)) return;
    plan_.geometry.cluster = false;  // a part of a card may have no room for one; separate launches give the same bits
    plan_for(args, demand, simple_rows);
  }

  int blocks() const { return plan_.geometry.blocks_x; }

  // The workspace in which slices meet, for a kernel that reduces each row `reductions` times.
  int64_t partial_floats(int reductions) const {
    return relaunches() ? reductions * rows_ * plan_.geometry.blocks_y * kPartialFloats : 0;
  }

  // `has_dependent` says whether the call launches another kernel after these.
  template <typename Launch>
  void launch(Launch& launch, int reductions, float* partials, bool has_dependent, uintptr_t stream) const {
    Layout& layout = launch.layout = plan_.layout;
    layout.cluster = plan_.geometry.cluster;
    layout.partials = partial_floats(reductions) ? partials : nullptr;
    do {
      layout.last_launch = !layout.partials || layout.finished_reductions == reductions;
      layout.has_dependent = has_dependent || !layout.last_launch;
      device_.launch(function_, plan_.geometry, &launch, stream, tuning_);
      ++layout.finished_reductions;
    } while (!layout.last_launch);
  }

 private:
  bool relaunches() const { return plan_.geometry.blocks_y > 1 && !plan_.geometry.cluster; }

  // Returns false if the device cannot place the cluster.
  template <typename Args>
  bool plan_for(const Args& args, const Demand& demand, bool simple_rows) {
    const DeviceInfo& info = device_.info();
    const bool one_shot = !demand.backward && takes_one_shot(plan_, args, info, tuning_);
    function_ = find_kernel(args, {demand.pack, one_shot, relaunches(), simple_rows});
    if (one_shot) {
      plan_one_shot(plan_, rows_, info, tuning_);
      return !plan_.geometry.cluster || device_.resident(function_, plan_.geometry) > 0;
    }
    // The grid sets the order of the parameter gradients' sums. Backward takes the grid of the instance for simple
    // rows, so that strides change no bit of those either.
    const Kernel model =
        demand.backward && !simple_rows ? find_kernel(args, {demand.pack, false, relaunches(), true}) : function_;
    device_.load(function_);
    plan_block(plan_, rows_, device_.load(model), demand, info, tuning_);
    const int resident = device_.resident(model, plan_.geometry);
    if (resident > 0) plan_grid(plan_, args, demand.backward, resident, tuning_);
    return resident > 0;
  }

  const Device& device_;
  Tuning tuning_;
  int64_t rows_;
  Plan plan_;
  Kernel function_ = nullptr;
};

void finalize(const BackwardLaunch& done, int partial_rows, const Device& device, uintptr_t stream,
              const Tuning& tuning) {
  const ColumnSum all[] = {{done.weight_partials, done.args.grad_weight}, {done.bias_partials, done.args.grad_bias}};
  static_assert(std::size(all) == kMaxColumnSums, "the launch has room for every parameter");
  FinalizeLaunch launch{{}, partial_rows, done.args.width};
  int count = 0;
  for (const ColumnSum& sum : all)
    if (sum.result.data) launch.sums[count++] = sum;
  if (count == 0) return;
  const int block_rows = std::clamp((partial_rows + kFinalizeLoads - 1) / kFinalizeLoads, 1, kFinalizeRows);
  const Geometry geometry{(launch.width + kWarp - 1) / kWarp, count, kWarp, block_rows, 0, false};
  device.launch(finalize_kernel(), geometry, &launch, stream, tuning);
}

}  // namespace

int64_t run(const ForwardArgs& args, Workspace workspace, int ordinal, uintptr_t stream) {
  const Tensors tensors = {&args.input, &args.residual, &args.output, &args.residual_out};
  const int pack = choose_pack(args, tensors);
  // Room is kept for a residual even without one, so that the fused and the unfused add share slices and so bits.
  const int streamed = bytes_per_column({&args.input, &args.residual});
  const int reserved = std::max(
      {streamed, bytes_per_column({&args.input, &args.input}), bytes_per_column({&args.input, &args.residual_out})});
  const Demand demand{pack, forward_elements(pack), stages_bias(args), streamed, reserved, false};

  const Device device(ordinal);
  const RowKernel planned(args, demand, has_simple_rows(args, tensors), device, current_tuning());
  const int reductions = args.row_scales ? 2 : 1;
  if (const int64_t needed = planned.partial_floats(reductions); needed > workspace.floats) return needed;
  ForwardLaunch launch{args, {}};
  planned.launch(launch, reductions, workspace.data, false, stream);
  return 0;
}

int64_t run(const BackwardArgs& given, Workspace workspace, int ordinal, uintptr_t stream) {
  const Tuning tuning = current_tuning();
  const Device device(ordinal);
  BackwardLaunch launch{given, {}, nullptr, nullptr};
  BackwardArgs& args = launch.args;
  if (args.rows == 0) {
    finalize(launch, 0, device, stream, tuning);
    return 0;
  }
  // Without dropout the two gradients are equal. If only the residual's is wanted, it takes the place of the input's,
  // which the lean instances always store.
  if (!args.grad_input.data && !args.dropout.seed) std::swap(args.grad_input, args.grad_residual);

  const Tensors tensors = {&args.grad_output, &args.grad_residual_out, &args.saved, &args.grad_input,
                           &args.grad_residual};
  const int pack = choose_pack(args, tensors);
  const int streamed = bytes_per_column({&args.grad_output, &args.saved, &args.grad_residual_out});
  const Demand demand{pack, kBackwardElements, args.bias.data ? 2 : 1, streamed, streamed, true};
  const RowKernel planned(args, demand, has_simple_rows(args, tensors), device, tuning);

  const int reductions = args.grad_input.data || args.grad_residual.data;
  int64_t needed = planned.partial_floats(reductions);
  const auto reserve = [&](const Parameter& result) {
    const int64_t start = needed;
    if (result.data) needed += int64_t{planned.blocks()} * args.width;
    return result.data && needed <= workspace.floats ? workspace.data + start : nullptr;
  };
  launch.weight_partials = reserve(args.grad_weight);
  launch.bias_partials = reserve(args.grad_bias);
  if (needed > workspace.floats) return needed;
  planned.launch(launch, reductions, workspace.data, launch.weight_partials || launch.bias_partials, stream);
  finalize(launch, planned.blocks(), device, stream, tuning);
  return 0;
}

}  // namespace fused_norm::cuda
