// The kernels test dtypes and options at every pack, so one copy of each serves all calls. Most calls are plain: one
// dtype, a weight, whole packs and no rare option. They get copies of the same code in which those tests fold away.
#pragma once
#include "cpu/kernels/pack.h"

namespace fused_norm::cpu {
namespace {

// `visit` calls `same(tensor)` for each tensor that has a plain call's dtype, and `off(field)` for each that is zero.
// A tensor or an option that it leaves out keeps its run-time tests.
template <typename Same, typename Off>
void visit(ForwardArgs& args, Same same, Off off) {
  same(args.input), same(args.residual), same(args.output), same(args.residual_out), same(args.weight), same(args.bias);
  off(args.dropout.seed), off(args.given_scale), off(args.row_scales);
}

template <typename Same, typename Off>
void visit(BackwardArgs& args, Same same, Off off) {
  same(args.grad_output), same(args.grad_residual_out), same(args.saved), same(args.grad_input),
      same(args.grad_residual), same(args.weight);
  off(args.dropout.seed), off(args.from_output);
}

template <typename Args>
bool is_plain(Args args) {
  bool plain = args.weight.data && args.width % kPack == 0;
  visit(
      args, [&](auto& tensor) { plain &= !tensor.data || tensor.dtype == args.weight.dtype; },
      [&](auto& field) { plain &= !field; });
  return plain;
}

// `pin` copies the arguments, so that no store can alias them, and shows the compiler what is known of their values.
struct General {
  using At = Whole;

  template <typename Args>
  static Args pin(const Args& args) {
    return args;
  }
};

template <DType kDType>
struct Plain {
  using At = std::conditional_t<kDType == DType::kBFloat16, Paired, Whole>;

  template <typename Args>
  static Args pin(const Args& given) {
    Args args = given;
    visit(args, [](auto& tensor) { tensor.dtype = kDType; }, [](auto& field) { field = {}; });
    args.width &= -kPack;
    if (!args.weight.data) __builtin_unreachable();
    return args;
  }
};

// Calls `run` with the kind of this call.
template <typename Args, typename Run>
void with_kind(const Args& args, Run run) {
  if (!is_plain(args)) return run(General{});
  if (args.weight.dtype == DType::kBFloat16) return run(Plain<DType::kBFloat16>{});
  if (args.weight.dtype == DType::kFloat16) return run(Plain<DType::kFloat16>{});
  run(Plain<DType::kFloat32>{});
}

}  // namespace
}  // namespace fused_norm::cpu
