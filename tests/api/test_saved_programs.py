"""A program that a release exported runs in every later one. `python <this file>` adds the current release to saved/.

A file in saved/ is never written again.
"""

from pathlib import Path

import pytest
import torch
from torch.torch_version import TorchVersion

import fused_norm
from fused_norm.compat import fast_layer_norm

FOLDER = Path(__file__).parent / "saved"
WIDTH = 16
ops = torch.ops.fused_norm


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(0.5, 2, WIDTH))
        self.bias = torch.nn.Parameter(torch.linspace(-1, 1, WIDTH))

    def forward(self, x, residual):
        w, b = self.weight, self.bias
        trainable = [
            fused_norm.layer_norm(x, WIDTH, w, b, 0.1, persistent=True),
            fused_norm.rms_norm(x, (2, WIDTH), round_before_weight=True, out_dtype=torch.bfloat16),
            *fused_norm.add_rms_norm(x.half(), residual, WIDTH, w, bias=b, zero_centered=True, persistent=False),
            *fused_norm.add_layer_norm(x, residual, WIDTH, w, residual_dtype=torch.float16, dropout_p=0.25),
        ]
        x, residual, w, b = (tensor.detach() for tensor in (x, residual, w, b))
        by_row = fused_norm.layer_norm_fp8(x, WIDTH, w, b, residual=residual)
        by_tensor = fused_norm.rms_norm_fp8(x, WIDTH, w, scale=w[:1])[0]
        _, mean, rstd = fast_layer_norm.ln_fwd(x, w, b, 0.1)
        gradients = fast_layer_norm.ln_bwd(residual, x, mean, rstd, w)[:3]
        written = x.clone(), residual.clone()  # a function traced under a dispatch mode holds this op
        ops.add_(*written, w, b, 1, True, 0.1, False, False, None, 0.0, torch.float32, torch.float32)
        return trainable, [tensor.float() for tensor in (*by_row, by_tensor, *gradients, *written)]


class EveryFusedOp(EveryOp):
    def forward(self, x, residual):
        w, b = self.weight, self.bias
        trainable = [
            fused_norm.gated_rms_norm(x, residual, WIDTH, w, activation="sigmoid", gate_first=True, group_size=4),
            fused_norm.layer_norm(x, WIDTH, residual[:, :1], b, addend=residual),
            *fused_norm.add_rms_norm(x, residual, WIDTH, w, multiplier=b),
        ]
        x, residual, w, b = (tensor.detach() for tensor in (x, residual, w, b))
        wide = x.repeat(1, 1, 8)
        blocks = fused_norm.quantized_rms_norm(wide, 8 * WIDTH, format="fp8_1x128", residual=wide, keep_output=True)
        options = (1, False, 0.1, False, False, None, 0.0, torch.float32, torch.float32)
        written = x.clone(), residual.clone()
        ops.add_v2_(*written, w, None, b, *options, 4)
        tensors, dtypes = (x, None, residual, False, w, None, torch.ones(1, 10), None), (x.dtype, None, w.dtype, None)
        gradients = ops.backward_v2(*tensors, *dtypes, None, x, None, None, x.dtype, *options, None, "silu", False)
        return trainable, [tensor.float() for tensor in (*blocks, *written, *gradients)]


# By the suffix of a file's version: the module, the ops that its program holds, and its calls to the kernels.
PROGRAMS = {
    "": (EveryOp, ("forward", "add_", "forward_fp8", "backward"), 13),
    "+fusions": (EveryFusedOp, ("forward_v2", "add_v2_", "forward_blocks", "backward_v2"), 9),
}


def operands():
    x = torch.arange(5 * 2 * WIDTH, dtype=torch.float32).view(5, 2, WIDTH)
    return x.sin(), (0.7 * x).cos()


def results(module):
    """The outputs, and the gradients of those that have any."""
    leaves = [tensor.requires_grad_() for tensor in operands()]
    torch.manual_seed(0)
    trainable, others = module(*leaves)
    loss = sum(output.float().sin().sum() for output in trainable)
    return trainable, others, torch.autograd.grad(loss, [*leaves, *module.parameters()])


def schemas():
    return [str(getattr(ops, name).default._schema) for _, names, _ in PROGRAMS.values() for name in names]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.schemas")), ids=lambda path: path.stem)
def test_the_schemas_are_as_released(path):
    assert set(path.read_text().splitlines()) <= set(schemas())


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pt2")), ids=lambda path: path.stem)
def test_exported_programs(native, path):
    if torch.__version__ < TorchVersion(path.stem.rpartition("torch")[2]):
        pytest.skip("torch cannot load what a later torch exported")
    if native.device != "cpu":
        pytest.skip("the program was exported for CPU tensors")
    model, names, calls = PROGRAMS["+fusions" if "+fusions" in path.stem else ""]
    program = torch.export.load(path)
    code = "".join(module.code for module in program.graph_module.modules())
    assert all(f"fused_norm.{name}.default" in code for name in names)
    found = results(program.module())
    assert native.calls == calls
    torch.testing.assert_close(found, results(model()))


def save_this_release(suffix):
    program = torch.export.export(PROGRAMS[suffix][0](), operands())
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the paths of the machine that exports
    name, torch_version = fused_norm.__version__ + suffix, ".".join(torch.__version__.split(".")[:2])
    with (FOLDER / f"{name}-torch{torch_version}.pt2").open("xb") as file:
        torch.export.save(program, file)
    with (FOLDER / f"{name}.schemas").open("x") as file:
        print(*schemas(), sep="\n", file=file)


if __name__ == "__main__":
    for suffix in PROGRAMS:
        save_this_release(suffix)
