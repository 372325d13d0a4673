"""Converted modules that a release pickled give the same results and gradients in every later one, on the kernels.

`python <this file> NAME` adds saved/converted/NAME.pt. A file there is never written again.
"""

import copy
import functools
import pickle
import sys
import types
from pathlib import Path

import pytest
import saved_norms as norms
import torch
from saved_norms import WIDTH
from torch import nn

import fused_norm

pytestmark = pytest.mark.filterwarnings("error:A converted")

FOLDER = Path(__file__).parent / "saved" / "converted"
FP32, BF16 = torch.float32, torch.bfloat16
# The dtypes of the parameters and of the inputs, and whether autocast is on.
USUAL = [(FP32, FP32, False), (BF16, BF16, False), (FP32, BF16, True)]


def rows():
    return torch.randn(3, 2, WIDTH).transpose(0, 1) + 0.5


def image():
    return torch.randn(1, 3, 2, WIDTH).permute(0, 3, 1, 2) + 0.5


# How to build each, its calls' arguments, and their dtypes.
KINDS = {
    "plain": (norms.Plain, [[rows]], USUAL),
    "LayerNorm": (lambda: nn.LayerNorm(WIDTH, 0.1), [[rows]], USUAL),
    "LayerNorm without a bias": (lambda: nn.LayerNorm((3, WIDTH), bias=False), [[rows]], USUAL),
    "T5's rounding": (norms.T5, [[rows]], [*USUAL, (BF16, FP32, False)]),
    "zero-centered": (norms.ZeroCentered, [[rows]], USUAL),
    "no weight": (norms.NoWeight, [[rows]], USUAL),
    "fp32 only": (norms.RoundsEveryStep, [[rows]], USUAL[:1]),
    "autocast": (norms.FollowsAutocast, [[rows]], [*USUAL, (FP32, FP32, True)]),
    "optional gate, first, in groups": (norms.GatedFirstInGroups, [[rows, rows], [rows]], USUAL),
    "gate last": (norms.GatedLast, [[rows, lambda: rows().contiguous()]], USUAL),
    "per head": (lambda: norms.PerHead((3, WIDTH)), [[lambda: rows().contiguous()]], USUAL),
    "few ranks": (norms.FewRanks, [[rows]], USUAL),
    "channels first, permuting": (lambda: norms.Permuting(WIDTH), [[image], [lambda: image().contiguous()]], USUAL),
    "channels first, reducing": (lambda: norms.Reducing((WIDTH, 1, 1)), [[image]], USUAL),
    "kernels under compile": (norms.Plain, [[rows]], USUAL[:1]),
}


def results(module, inputs, parameter_dtype, input_dtype, autocast):
    """The output, and then the gradients of the inputs and the parameters."""
    module = copy.deepcopy(module).to(parameter_dtype)
    inputs = [input.detach().to(input_dtype).requires_grad_() for input in inputs]
    with torch.autocast("cpu", BF16, enabled=autocast):
        output = module(*inputs)
    grad_output = torch.arange(output.numel()).cos().view(output.shape).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, [*inputs, *module.parameters()], grad_output)]


@functools.cache
def load(path):
    return torch.load(path, weights_only=False)


each_file = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pt")), ids=lambda path: path.stem)


@each_file
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("native", ["cpu"], indirect=True)
def test_results_gradients_and_strides(native, path, kind):
    module, calls = load(path)[kind]
    for inputs, dtypes, expected in calls:
        before = native.calls
        actual = results(module, inputs, *dtypes)
        assert native.calls == before + 2
        torch.testing.assert_close(actual, expected)
        assert actual[0].stride()[1:] == expected[0].stride()[1:]
        if expected[0].dtype == BF16:  # the tolerance would hide another rounding
            assert (actual[0] == expected[0]).float().mean() > 0.97


@each_file
@pytest.mark.parametrize("kind", ["plain", "kernels under compile"])
def test_the_choice_for_compilers_is_kept(path, kind):
    program = torch.export.export(load(path)[kind][0], (rows(),), strict=False)
    assert ("fused_norm" in program.graph_module.code) == (kind == "kernels under compile")


def test_the_file_of_format_2_has_every_key_of_its_recipes():
    class AsPlainModules(pickle.Unpickler):
        def find_class(self, module, name):
            return (lambda _: nn.Module()) if name == "blank" else super().find_class(module, name)

    reader = types.SimpleNamespace(Unpickler=AsPlainModules, __name__="reader")
    saved = torch.load(FOLDER / "0.1.0+fusions.pt", pickle_module=reader, weights_only=False)
    recipes = [module._fused_norm_recipe for module, _ in saved.values()]
    assert {key for recipe in recipes for key, value in recipe.items() if value} == {
        *("subtract_mean", "zero_centered", "weight", "bias", "absent", "eps", "eps_attribute", "shape"),
        *("keeps_layout", "forms", "reasons", "settings", "functions", "kernels_under_compile", "ranks", "group_size"),
        *("activation", "gate_first", "gate_is_optional", "gate_sets_layout"),
        *("channels_first", "parameter_shape", "needs_channels_last", "contiguous_output"),
    }


def save_this_release(name):
    torch.manual_seed(0)
    saved = {}
    for kind, (build, arguments, mixes) in KINDS.items():
        module = build()
        for parameter in module.parameters():
            parameter.data.normal_(1, 0.3)
        assert fused_norm.convert(module, kernels_under_compile=kind == "kernels under compile").converted
        calls = [[make() for make in makers] for makers in arguments]
        saved[kind] = module, [(inputs, mix, results(module, inputs, *mix)) for inputs in calls for mix in mixes]
    with (FOLDER / f"{name}.pt").open("xb") as file:
        torch.save(saved, file)


if __name__ == "__main__":
    save_this_release(sys.argv[1])
