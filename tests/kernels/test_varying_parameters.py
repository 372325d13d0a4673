"""Weights and biases for each head, sample, frame or token, and groups."""

from unittest import mock

import pytest
import torch
from backends import HAS_GPU
from cases import BF16, BY_ROW, F32, NORMS, assert_same_results, make_case
from fp8 import check_fp8
from fusions import PATTERNS, fused_case

from fused_norm._core import eager

SHAPE = (3, 4, 5, 48)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("persistent", [True, False])
def test_each_pattern(backend, pattern, persistent):
    options = {"weight": pattern, "bias": pattern, "persistent": persistent}
    fused_case(backend, "layer", options, SHAPE, zero_centered=True).check()
    fused_case(backend, "rms", options, SHAPE, F32, bias=False, residual=True).check()


@pytest.mark.parametrize(
    ("weight", "bias"),
    [("head", True), (True, "sample"), ("token", "frame"), ("position", "token"), ("head", "sample"), (False, "frame")],
)
def test_the_weight_and_the_bias_vary_differently(backend, weight, bias):
    fused_case(backend, "layer", {"weight": weight, "bias": bias}, SHAPE).check()
    fused_case(backend, "rms", {"weight": weight, "bias": bias, "gate": True}, SHAPE, F32).check()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_equal_sets_give_the_bits_of_a_plain_call(native, pattern):
    plain = make_case(native, "layer", SHAPE)
    shape = fused_case(native, "layer", {"weight": pattern}, SHAPE).weight.shape
    repeated = plain.but(weight=plain.weight.expand(shape).contiguous(), bias=plain.bias.expand(shape))
    assert_same_results(repeated.check(), plain.run(), BY_ROW)


@pytest.mark.parametrize("sets", [700, pytest.param(70000, marks=() if HAS_GPU else pytest.mark.exhaustive)])
@pytest.mark.parametrize("pattern", ["sample", "head"])
def test_many_sets(native, pattern, sets):
    """70000 is more than a grid's second dimension can hold. The bias is one row, summed over all sets."""
    shape = (sets, 2, 1, 8) if pattern == "sample" else (2, 1, sets, 8)
    fused_case(native, "layer", {"weight": pattern}, shape, parameters=F32).check()


@pytest.mark.parametrize("shape", [(2, 1500, 1, 16), (1, 1500, 2, 16)], ids=["samples", "heads"])
def test_equal_terms_do_not_add_up_their_errors(native, shape):
    sets = (shape[0], 1, shape[2], 16)
    case = make_case(native, "layer", shape, F32, residual=F32, weight=sets, bias=sets, multiplier=sets)
    by_row = case.tensors(("input", "residual", "grad_output", "grad_residual_out"))
    case.but(**{name: tensor[:, :1].expand(shape).contiguous() for name, tensor in by_row.items()}).check()


@pytest.mark.parametrize("residual", [None, BF16], ids=["plain", "add"])
@pytest.mark.parametrize(("width", "group_size"), [(512, 128), (2048, 1024), (99, 33)])
def test_groups_equal_heads(native, residual, width, group_size):
    for norm in NORMS:
        case = make_case(native, norm, (5, width), residual=residual)
        grouped = case.but(group_size=group_size).check()
        names = ("input", "residual", "weight", "bias", "grad_output", "grad_residual_out")
        heads = {name: tensor.view(-1, width // group_size, group_size) for name, tensor in case.tensors(names).items()}
        results = case.but(**heads).run()
        assert_same_results({name: results[name].view_as(grouped[name]) for name in grouped}, grouped, BY_ROW)


@pytest.mark.parametrize("pattern", ["sample", "token"])
def test_groups_with_parameters_that_vary(backend, pattern):
    form = {"residual": True, "multiplier": pattern, "weight": pattern, "bias": pattern}
    fused_case(backend, "layer", form, (2, 3, 1, 96), group_size=32).check()
    fused_case(backend, "rms", form, (2, 3, 1, 96), group_size=32, scalar=True).check()


@pytest.mark.parametrize("pattern", ["head", "sample", "token"])
def test_fp8_output(backend, pattern):
    case = fused_case(backend, "layer", {"weight": pattern, "bias": pattern}, (2, 3, 2, 128), zero_centered=True)
    check_fp8(case)
    check_fp8(case.but(residual=torch.randn_like(case.input)), torch.full((1,), 0.02, device=backend.device))


@pytest.mark.parametrize("pattern", ["head", "sample"])
def test_backward_from_the_output(backend, pattern):
    case = fused_case(backend, "layer", {"weight": pattern, "bias": pattern}, SHAPE, F32)
    case.weight.clamp_(min=0.7)
    with mock.patch.object(eager, "run", wraps=eager.run) as run:
        rebuilt = case.but(memory_efficient=True).run()
    assert "output" in run.call_args.args[2] and "source" not in run.call_args.args[2]
    torch.testing.assert_close(rebuilt, case.run(), rtol=1e-4, atol=1e-4)


def test_one_unsafe_set_keeps_the_input(backend):
    case = fused_case(backend, "layer", {"weight": "head", "bias": "head"}, SHAPE, F32, memory_efficient=True)
    case.weight.clamp_(min=0.7)[0, 0, -1, -1] = 0
    with pytest.warns(RuntimeWarning, match="memory_efficient"):
        case.check()
