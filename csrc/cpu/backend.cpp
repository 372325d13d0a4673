// Chooses the instruction set, and shares a call out among threads.
#include "cpu/backend.h"

#include <algorithm>
#include <atomic>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace fused_norm::cpu {
namespace {

// A float32 sum of n terms can be n roundings off, and the accuracy rule allows 32 + rows / 128.
constexpr int64_t kSlabRows = 32, kMaxSlabs = 256;
constexpr int64_t kMinSlabs = 8;  // a slab is one thread's work
// Up to here the rows are still in cache for a second reading, which costs less than asking for a workspace.
constexpr int64_t kMaxRereadElements = 1 << 16;

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> found{&baseline_kernels};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2_kernels);  // F16C is older than either, and not every compiler can ask for it
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) found.push_back(&avx512_kernels);
#endif
  return found;
}

std::atomic<const Kernels*> in_use{supported().back()};

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

Slabs cut_into_slabs(const Problem& problem) {
  Slabs slabs{};
  slabs.rows = problem.rows <= kSlabRows ? kSlabRows : std::min(kSlabRows, divide_up(problem.rows, kMinSlabs));
  slabs.rows = std::max(slabs.rows, divide_up(problem.rows, kMaxSlabs));
  slabs.count = divide_up(problem.rows, slabs.rows);
  slabs.pitch = divide_up(problem.width, kColumnStep) * kColumnStep;
  return slabs;
}

}  // namespace

int64_t run(const ForwardArgs& args, Workspace, int threads) {
  const Kernels& kernels = *in_use;
  share_out(args.rows, args.width, threads, [&](Range rows) { kernels.forward(args, rows); });
  return 0;
}

int64_t run(const BackwardArgs& args, Workspace workspace, int threads) {
  const Kernels& kernels = *in_use;
  const int sums = (args.grad_weight.data != nullptr) + (args.grad_bias.data != nullptr);
  Slabs slabs = cut_into_slabs(args);
  const bool keeps_sums = sums && slabs.count > 1 && args.rows * args.width > kMaxRereadElements;
  if (keeps_sums) {
    const int64_t floats = slabs.count * slabs.pitch;
    if (workspace.floats < sums * floats) return sums * floats;
    if (args.grad_weight.data) slabs.weight_sums = workspace.data;
    if (args.grad_bias.data) slabs.bias_sums = workspace.data + (sums - 1) * floats;
    share_out(slabs.count, slabs.rows * args.width, threads, [&](Range share) {
      for (int64_t slab = share.begin; slab < share.end; ++slab) {
        const auto own = [&](float* all) { return all ? all + slab * slabs.pitch : nullptr; };
        const Range rows{slab * slabs.rows, std::min((slab + 1) * slabs.rows, args.rows)};
        kernels.backward(args, rows, own(slabs.weight_sums), own(slabs.bias_sums));
      }
    });
  } else if (args.grad_input.data || args.grad_residual.data) {
    share_out(args.rows, args.width, threads, [&](Range rows) { kernels.backward(args, rows, nullptr, nullptr); });
  }
  if (sums) {
    share_out(slabs.pitch / kColumnStep, (keeps_sums ? slabs.count : args.rows) * kColumnStep, threads,
              [&](Range steps) {
                kernels.sum_columns(
                    args, slabs, {steps.begin * kColumnStep, std::min<int64_t>(steps.end * kColumnStep, args.width)});
              });
  }
  return 0;
}

bool can_rebuild_all(const Problem& problem, DType output) { return in_use.load()->can_rebuild_all(problem, output); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported()) names.push_back(kernels->name);
  return names;
}

std::string instruction_set() { return in_use.load()->name; }

void set_instruction_set(const std::string& name) {
  for (const Kernels* kernels : supported()) {
    if (name != kernels->name) continue;
    in_use = kernels;
    return;
  }
  throw Refusal("this machine has no instruction set named '" + name + "'");
}

}  // namespace fused_norm::cpu
