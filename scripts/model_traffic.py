"""Counts the bytes and launches outside matmuls and attention, for two bf16 layers of real size.

    python scripts/model_traffic.py [MODEL ...] [--variants VARIANT ...]

Nothing is computed or timed, and no GPU is needed. An eager op reads each operand once and writes each result once. A
compiled model is scheduled by Inductor as fake CUDA tensors of an H100, with its internals as they are in torch 2.13.
Caches are ignored, so a difference under 3% is a tie. It needs transformers or diffusers, as the model does.
"""

import argparse
import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

import fused_norm

MULTIPROCESSORS = 132
# The options of `convert`, if it is called, and whether the model is then compiled.
VARIANTS: dict[str, tuple[dict[str, bool] | None, bool]] = {
    "original": (None, False),
    "convert": ({}, False),
    "blocks": ({"blocks": True}, False),
    "compiled": (None, True),
    "compiled-blocks": ({"blocks": True}, True),
    "compiled-kernels": ({"kernels_under_compile": True}, True),
}


class Count(NamedTuple):
    bytes: int
    launches: int
    saved: int = 0  # for backward, apart from inputs and parameters. It is counted only for a compiled model.


class TwoLayers(nn.Module):
    """`step(layer, stream, *rest)` returns the next stream, which is a tensor or a pair of them."""

    def __init__(
        self, make: Callable[[int], nn.Module], step: Callable[..., Any], last: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.layers, self.step, self.last = nn.ModuleList(map(make, range(2))), step, last or nn.Identity()

    def forward(self, stream: Any, *rest: Any) -> Any:
        for layer in self.layers:
            stream = self.step(layer, stream, *rest)
        return self.last(stream)


def untouched(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def angles(*shape: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    return untouched(*shape, dtype=dtype), untouched(*shape, dtype=dtype)


def language_model(name: str, model_type: str, width: int, inner: int, heads: int, head: int) -> tuple:
    from transformers import AutoConfig

    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads, "head_dim": head}
    config = AutoConfig.for_model(model_type, num_key_value_heads=8, attn_implementation="sdpa", **sizes)
    library = importlib.import_module(f"transformers.models.{name.lower()}.modeling_{name.lower()}")
    make = functools.partial(getattr(library, name + "DecoderLayer"), config)
    last = getattr(library, name + "RMSNorm")(width)
    model = TwoLayers(make, lambda layer, x, rotary: layer(x, position_embeddings=rotary), last)
    return model, untouched(1, 4096, width), angles(1, 4096, head, dtype=torch.bfloat16)


def joint_step(layer: nn.Module, streams: tuple[Tensor, Tensor], *rest: Any) -> Any:
    return layer(streams[1], streams[0], *rest)  # it takes the image first, and returns the text first


def flux(class_name: str) -> tuple:
    from diffusers.models.transformers import transformer_flux

    model = TwoLayers(lambda _: getattr(transformer_flux, class_name)(3072, 24, 128), joint_step)
    return model, (untouched(1, 512, 3072), untouched(1, 4096, 3072)), untouched(1, 3072), angles(4608, 128)


def sd3() -> tuple:
    from diffusers.models.attention import JointTransformerBlock

    model = TwoLayers(lambda _: JointTransformerBlock(2432, 38, 64, qk_norm="rms_norm"), joint_step)
    return model, (untouched(1, 333, 2432), untouched(1, 4096, 2432)), untouched(1, 2432)


def wan() -> tuple:
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    model = TwoLayers(lambda _: WanTransformerBlock(1536, 8960, 12, cross_attn_norm=True), lambda layer, *a: layer(*a))
    return model, untouched(1, 32760, 1536), untouched(1, 512, 1536), untouched(1, 6, 1536), angles(1, 32760, 1, 128)


# Each returns a model and its arguments.
MODELS: dict[str, Callable[[], tuple]] = {
    "Llama": lambda: language_model("Llama", "llama", 4096, 14336, 32, 128),
    "Qwen3": lambda: language_model("Qwen3", "qwen3", 4096, 12288, 32, 128),
    "Gemma3": lambda: language_model("Gemma3", "gemma3_text", 3840, 15360, 16, 256),
    "Flux": lambda: flux("FluxTransformerBlock"),
    "Flux-single": lambda: flux("FluxSingleTransformerBlock"),
    "SD3": sd3,
    "Wan": wan,
}


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def distinct_bytes(tensor: Tensor) -> int:
    return tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def op_count(op: Any, arguments: Any, results: Any) -> Count:
    """Our backward also writes and reads partial sums for its small results, and adds them in a second launch."""
    moved = sum(map(distinct_bytes, tensors_in((arguments, results))))
    if not ("fused_norm" in str(op) and "backward" in str(op)):
        return Count(moved, 1)
    elements = max(tensor.numel() for tensor in tensors_in(arguments))
    widths = [tensor.shape[-1] for tensor in tensors_in(results) if 0 < tensor.numel() < elements]
    partial_sums = sum(8 * width * min(MULTIPROCESSORS, elements // width // 4) for width in widths)
    return Count(moved + partial_sums, 1 + bool(widths))


def total(counts: list[Count]) -> Count:
    return Count(*map(sum, zip(*counts, strict=True)))


class OpCounter(TorchDispatchMode):
    LEFT_OUT = ("attention", "empty", "_unsafe_view", "prim.", "promote_types")

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[Count] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        results = op(*args, **kwargs or {})
        if not (op.is_view or op.overloadpacket in flop_registry or any(word in str(op) for word in self.LEFT_OUT)):
            self.counts.append(op_count(op, args, results))
        return results


def eager_count(model: nn.Module, inputs: list[Any], is_converted: bool) -> Count:
    # On CUDA, torch's RMSNorm is one kernel, as ours is. A converted norm would notice the patch, and does not need it.
    rms_norm = nn.functional.rms_norm if is_converted else fused_norm.rms_norm
    with (
        mock.patch.object(nn.functional, "rms_norm", rms_norm),
        FakeTensorMode(allow_non_fake_inputs=True),
        OpCounter() as counter,
    ):
        outputs = tensors_in(model(*inputs))
        if model.training:
            leaves = [tensor for tensor in (*tensors_in(inputs), *model.parameters()) if tensor.requires_grad]
            torch.autograd.grad(outputs, leaves, [torch.empty_like(output) for output in outputs], allow_unused=True)
    return total(counter.counts)


def kernel_count(node: Any) -> Count:
    from torch._inductor import scheduler

    if isinstance(node, scheduler.NopKernelSchedulerNode):
        return Count(0, 0)
    if isinstance(node, scheduler.ExternKernelSchedulerNode):
        if "fused_norm" not in str(getattr(node.node, "op_overload", "")) or type(node.node).__name__ == "MultiOutput":
            return Count(0, 0)
        call = node.node.fx_node
        arguments = tree_map_only(torch.fx.Node, lambda argument: argument.meta["val"], list(call.args))
        return op_count(call.target, arguments, call.meta["val"])
    if isinstance(node, scheduler.FusedMixOrderReductions):  # a one-pass backward, with partial sums like ours
        rows, width = map(int, scheduler.MixOrderReduction.get_numel_rnumel(node.node1))
        splits = [part.node._split_size for part in node.node2.get_nodes() if part.is_reduction()]
        rows_in_a_sum = min(max(1 << max(rows // (8 * MULTIPROCESSORS), 1).bit_length() - 1, 16), 128)
        partial_sums = len(splits) * 8 * width * rows // rows_in_a_sum
        return Count(node.get_read_write_buffers_sizes() + partial_sums, 1 + sum(not split for split in splits))
    return Count(node.get_read_write_buffers_sizes(), 1)


def scheduled(graph: torch.fx.GraphModule, is_inference: bool, is_backward: bool) -> list[Count]:
    """Moves the graph to a made-up GPU, so that Inductor's rules for GPUs apply, and stops short of generating code."""
    from torch._inductor import compile_fx, scheduler
    from torch._inductor.debug import DebugContext
    from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime.hints import DeviceProperties
    from torch._inductor.virtualized import V

    gpu, h100 = torch.device("cuda", 0), DeviceProperties("cuda", 0, MULTIPROCESSORS, 90, 9, 65536, 2048, 1024, 32)
    inputs = {node.name: node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")}
    saved = [value for name, value in inputs.items() if is_backward and not name.startswith(("primals", "tangents"))]
    with FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv()) as fake:
        examples = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=gpu) for t in inputs.values()]
    for node in graph.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda value: gpu if isinstance(value, torch.device) else value
        )
    view_to_reshape(graph)
    with (
        torch._guards.tracing(None),
        torch.utils._python_dispatch._disable_current_modes(),
        V.set_fake_mode(fake),
        V.set_debug_handler(DebugContext()),
        torch.no_grad(),
        # The method makes the device current, which a torch without CUDA cannot do.
        mock.patch.object(Tensor, "copy_", lambda *arguments: torch.ops.aten.copy_.default(*arguments)),
    ):
        compile_fx.fake_tensor_prop(graph, examples)
        compile_fx.record_original_output_strides(graph)
        post_grad_passes(graph, is_inference)
        lowered = GraphLowering(
            graph, example_inputs=examples, shape_env=fake.shape_env, is_inference=is_inference, is_backward=is_backward
        )
        with (
            V.set_graph_handler(lowered),
            V.set_extern_kernel_nodes([]),
            mock.patch.object(DeviceProperties, "create", lambda _: h100),
            mock.patch.object(scheduler, "has_triton", lambda: True),
        ):
            lowered.run(*examples)
            lowered.init_wrapper_code()
            kernels = [kernel_count(node) for node in scheduler.Scheduler(lowered.operations).nodes]
    return [*kernels, Count(0, 0, sum(map(distinct_bytes, saved)))]


def compiled_count(model: nn.Module, inputs: list[Any]) -> Count:
    from functorch.compile import make_boxed_func
    from torch._inductor import compile_fx

    counts: list[Count] = []

    def schedule(graph: Any, _: Any, is_backward: bool = False, is_inference: bool = False, **__: Any) -> Any:
        counts.extend(scheduled(graph, is_inference, is_backward))
        return make_boxed_func(graph)

    def backend(graph: Any, examples: list[Tensor]) -> Any:
        outputs = [None] * len(graph.graph.output_node().args[0])
        compile_fx.compile_fx(graph, examples, inner_compile=schedule)
        return lambda *_: outputs  # nothing may run on tensors of this size

    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
    ):
        torch.compile(model, backend=backend, dynamic=False, fullgraph=True)(*inputs)
    return total(counts)


def count(name: str, variant: str, training: bool) -> Count:
    options, is_compiled = VARIANTS[variant]
    with torch.device("meta"):
        model, *inputs = MODELS[name]()
    model = model.bfloat16().to_empty(device="cpu").train(training)
    for stream in tensors_in(inputs[0]):
        stream.requires_grad_(training)
    if options is not None and not (report := fused_norm.convert(model, **options)).converted:
        raise RuntimeError(str(report))
    with torch.set_grad_enabled(training):
        return compiled_count(model, inputs) if is_compiled else eager_count(model, inputs, options is not None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS)[:4])
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()}")
    print(f"{'Inference / training':30}{'MB':>16}{'Launches':>12}{'MB saved':>10}")
    for name in arguments.models or MODELS:
        for variant in arguments.variants:
            inference, training = (count(name, variant, training) for training in (False, True))
            moved = f"{inference.bytes / 1e6:.0f} / {training.bytes / 1e6:.0f}"
            launches = f"{inference.launches} / {training.launches}"
            saved = f"{training.saved / 1e6:.0f}" if training.saved else ""
            print(f"{name:13}{variant:17}{moved:>16}{launches:>12}{saved:>10}", flush=True)


if __name__ == "__main__":
    main()
