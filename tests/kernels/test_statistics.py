"""Rows on which careless statistics go wrong."""

import pytest
import torch
from cases import BF16, BY_ROW, F16, F32, NORMS, assert_same_bits, assert_same_results, function, make_case, short
from simulator import simulate

import fused_norm
from fused_norm import _accuracy


@pytest.mark.parametrize(
    ("shape", "mean"), [((3, 771), 50), ((3, 1536), 50), ((5, 4), 2000), ((2, 4096), 1e4), ((2, 40000), -1e4)], ids=str
)
def test_a_large_mean_leaves_unit_variance(backend, shape, mean):
    case = make_case(backend, "layer", shape, F32, mean=mean).but(weight=None, bias=None)
    variance = case.check()["output"].double().var(-1, unbiased=False)
    torch.testing.assert_close(variance, torch.ones_like(variance), rtol=1e-3, atol=0)


@pytest.mark.parametrize("width", [64, 4096, 4099, 200_000])
@pytest.mark.parametrize("norm", NORMS)
def test_outliers(backend, norm, width):
    case = make_case(backend, norm, (4, width), F32, mean=0)
    case.input[0, 0], case.input[1, -1] = 1e8, -1e4
    case.input[2, : width // 64] += 1e5  # one warp's mean is far from the row's
    case.input[3] *= 1e-12
    case.check()


@pytest.mark.parametrize("width", [3, 768, 771, 20000])
def test_a_constant_row_gives_the_bias(backend, width):
    case = make_case(backend, "layer", (5, width), F32)
    constants = torch.tensor([0, 0.1, -1234.567, 3e7, 9.87e19], device=backend.device)
    output = fused_norm.layer_norm(constants[:, None].repeat(1, width), width, case.weight, case.bias)
    assert_same_bits(output, case.bias.expand_as(output))


@pytest.mark.parametrize("width", [24, 1000, 4104, 40000])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=short)
def test_16_bit_rows_that_are_nearly_constant(backend, dtype, width):
    """The CUDA kernel takes the sum of such a row to be exact."""
    case = make_case(backend, "layer", (5, width), dtype, eps=1e-12)
    value = torch.tensor(1999.0).to(dtype)
    case.input.fill_(value)
    case.input[1, -1] = case.input[2, ::3] = case.input[3, : width // 2] = value * (1 + torch.finfo(dtype).eps)
    case.input[4, 1] = 1e-3  # which makes it inexact
    case = case.but(grad_output=case.grad_output * 2**-10)  # or the input's gradient would overflow fp16
    assert_same_bits(case.check()["output"][0], case.bias)


@pytest.mark.parametrize("width", [8, 4096, 40000])
@pytest.mark.parametrize("norm", NORMS)
def test_rows_just_inside_the_range(backend, norm, width):
    case = make_case(backend, norm, (2, width), F32)
    case.but(input=case.input / case.input.norm(dim=-1, keepdim=True) * 1e19).check()


@pytest.mark.parametrize("norm", NORMS)
def test_overflow_gives_nan_or_the_answer_and_never_zeros(backend, norm):
    x = (1e19 * torch.randn(4, 4096)).to(backend.device, BF16)
    rms = function(norm)(x, 4096).float().square().mean(-1)
    assert (rms.isnan() | ((rms - 1).abs() < 0.01)).all()


@pytest.mark.parametrize("width", [8, 100, 2048, 20000])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("norm", NORMS)
def test_nan_and_inf_stay_in_their_row(backend, norm, poison, width):
    case = make_case(backend, norm, (5, width))
    clean, others = case.run(), [0, 1, 3, 4]
    case.input[2, width // 2] = poison
    results = case.run()
    assert results["output"][2].isnan().all() and results["grad_input"][2].isnan().all()
    assert_same_results(*({name: run[name][others] for name in run if name in BY_ROW} for run in (results, clean)))


def test_a_long_sum_of_rows(backend):
    """A 16-bit accumulator would stop at 256."""
    case = make_case(backend, "layer", (16384, 8), parameters=F32)
    assert case.but(grad_output=torch.ones_like(case.input)).check()["grad_bias"].eq(16384).all()


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize(
    ("profile", "sm_count", "rows", "width"),
    [("sm_90", 1, 700, 4104), pytest.param("sm_75", None, 768, 131072, marks=pytest.mark.exhaustive)],
)
def test_equal_rows_in_few_resident_blocks(profile, sm_count, rows, width, persistent):
    """Their rounding errors do not cancel, so no thread may add up very many."""
    x, dy = torch.randn(1, width), torch.rand(1, width) + 0.5
    parameters = [torch.ones(width, requires_grad=True), torch.zeros(width, requires_grad=True)]
    y = fused_norm.layer_norm(x.expand(rows, width), width, *parameters, persistent=persistent)
    with simulate(profile, sm_count):
        gradients = torch.autograd.grad(y, parameters, dy.expand(rows, width))
    one_row = _accuracy.truths(x, *parameters, 1e-5, subtract_mean=True, grad_output=dy)
    for name, gradient in zip(("grad_weight", "grad_bias"), gradients, strict=True):
        truth = _accuracy.Truth(one_row[name].value * rows, one_row[name].slack * rows * (1 + rows / 128 / 32))
        assert truth.share_of_allowance(gradient) <= 1, name
