"""Counts the bytes that a compiled model moves outside its matmuls and attention, before and after `convert`.

    python scripts/compiled_traffic.py [--default-only] [MODEL ...]

It schedules CPU tensors by Inductor's Triton rules and generates no code, so it is a count and not a GPU measurement.
It uses Inductor's internals as they are in torch 2.13. Wan needs diffusers, and the other models need transformers.
Exits non-zero if, by default, a converted model moves or saves more than the original.
"""

import argparse
import copy
import functools
import importlib
import sys
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch import Tensor, nn
from torch._inductor import compile_fx, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

import fused_norm

TOKENS, WIDTH, HEADS, HEAD_WIDTH = 256, 512, 8, 64
Case = tuple[nn.Module, list[Any]]  # a model, and its arguments after the hidden states


def bytes_of(node: Any) -> int:
    """What a fused kernel reads and writes, or the operands and results of one of our ops."""
    if isinstance(node, scheduler.NopKernelSchedulerNode):
        return 0
    if not isinstance(node, scheduler.ExternKernelSchedulerNode):
        return node.get_read_write_buffers_sizes()
    if "fused_norm" not in str(getattr(node.node, "op_overload", "")) or type(node.node).__name__ == "MultiOutput":
        return 0
    call = node.node.fx_node
    values = tree_leaves([each.meta["val"] for each in (call, *call.all_input_nodes)])
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def scheduled_bytes(graph: torch.fx.GraphModule, is_inference: bool, is_backward: bool) -> int:
    examples = [node.meta["val"] for node in graph.graph.nodes if node.op == "placeholder"]
    view_to_reshape(graph)
    compile_fx.record_original_output_strides(graph)
    with torch.no_grad():
        fake = compile_fx.fake_tensor_prop(graph, examples)
    with V.set_fake_mode(fake), V.set_debug_handler(DebugContext()):
        post_grad_passes(graph, is_inference)
        lowered = GraphLowering(
            graph, example_inputs=examples, shape_env=fake.shape_env, is_inference=is_inference, is_backward=is_backward
        )
        with V.set_graph_handler(lowered), V.set_extern_kernel_nodes([]):
            lowered.run(*examples)
            lowered.init_wrapper_code()
            return sum(map(bytes_of, scheduler.Scheduler(lowered.operations).nodes))


def count(model: nn.Module, arguments: list[Any], training: bool) -> tuple[int, int]:
    """Returns the bytes moved in a step, and the bytes other than parameters that are saved for backward."""
    moved: list[int] = []
    saved: dict[int, int] = {}

    def compile_graph(graph: Any, _: Any, is_backward: bool = False, is_inference: bool = False, **__: Any) -> Any:
        runnable = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        moved.append(scheduled_bytes(graph, is_inference, is_backward))
        return make_boxed_func(runnable)

    torch._dynamo.reset()
    backend = functools.partial(compile_fx.compile_fx, inner_compile=compile_graph)
    compiled = torch.compile(model, backend=backend, dynamic=False, fullgraph=True)
    hidden_states = torch.randn(1, TOKENS, WIDTH, dtype=torch.bfloat16, requires_grad=training)
    with (
        torch._inductor.config.patch(
            cpu_backend="triton", fx_graph_cache=False, layout_optimization=False, force_pointwise_cat=True
        ),
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch.set_grad_enabled(training),
    ):
        output = compiled(hidden_states, *arguments)
        if training:
            storages = [tensor.untyped_storage() for tensor in output.grad_fn.saved_tensors]
            saved = {storage.data_ptr(): storage.nbytes() for storage in storages}
            output.backward(torch.randn_like(output))
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(moved), sum(size for address, size in saved.items() if address not in parameters)


class TwoLayers(nn.Module):
    def __init__(self, name: str, model_type: str) -> None:
        from transformers import AutoConfig

        super().__init__()
        source = importlib.import_module(f"transformers.models.{name.lower()}.modeling_{name.lower()}")
        heads = {"num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": HEAD_WIDTH}
        config = AutoConfig.for_model(
            model_type, hidden_size=WIDTH, intermediate_size=3 * WIDTH, num_hidden_layers=2, **heads
        )
        config._attn_implementation = "sdpa"
        self.layers = nn.ModuleList(getattr(source, name + "DecoderLayer")(config, index) for index in range(2))
        self.norm = getattr(source, name + "RMSNorm")(WIDTH)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, position_embeddings=(cos, sin))
        return self.norm(x)


def language_model(name: str, model_type: str) -> Case:
    return TwoLayers(name, model_type), [torch.randn(1, TOKENS, HEAD_WIDTH).bfloat16() for _ in range(2)]


def wan_block() -> Case:
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    text, time = torch.randn(1, 32, WIDTH).bfloat16(), torch.randn(1, 6, WIDTH).bfloat16()
    rotation = tuple(torch.randn(1, TOKENS, 1, HEAD_WIDTH) for _ in range(2))
    return WanTransformerBlock(WIDTH, 3 * WIDTH, HEADS, cross_attn_norm=True), [text, time, rotation]


MODELS = {
    "Llama": functools.partial(language_model, "Llama", "llama"),
    "Qwen3": functools.partial(language_model, "Qwen3", "qwen3"),
    "Gemma3": functools.partial(language_model, "Gemma3", "gemma3_text"),
    "Wan": wan_block,
}


def figures(model: nn.Module, arguments: list[Any]) -> tuple[int, int, int]:
    return count(model, arguments, training=False)[0], *count(model, arguments, training=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--default-only", action="store_true", help="leave out kernels_under_compile=True")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()}")
    failed = False
    print(f"{'':32}{'inference':>12}{'training':>12}{'saved':>12}")
    for name in options.models or MODELS:
        model, arguments = MODELS[name]()
        before = figures(model.bfloat16(), arguments)
        print(f"{name + ', bytes':32}" + "".join(f"{figure:12}" for figure in before))
        for kernels in [False] if options.default_only else [False, True]:
            converted = copy.deepcopy(model)
            report = fused_norm.convert(converted, kernels_under_compile=kernels)
            ratios = [ours / theirs for ours, theirs in zip(figures(converted, arguments), before, strict=True)]
            label = "  kernels_under_compile" if kernels else f"  {len(report.converted)} norms converted"
            print(f"{label:32}" + "".join(f"{ratio:12.2f}" for ratio in ratios), flush=True)
            failed |= not report.converted or (not kernels and max(ratios) > 1)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
