import pytest
import torch
from compat_cases import BF16, EPS, FP16, FP32, WIDTH, assert_accurate, assert_launches, norm64, parameter, rows

from fused_norm.compat import flashinfer

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize("function", [flashinfer.rmsnorm, flashinfer.gemma_rmsnorm])
@pytest.mark.parametrize("has_out", [False, True])
def test_rmsnorm_of_strided_heads(backend, function, has_out):
    x, weight = rows(backend, shape=(3, 6, WIDTH))[:, 1:3], parameter(backend, grad=True)
    out = x.new_empty(x.shape) if has_out else None
    with torch.autocast(backend.device, FP16):
        y = function(x, weight, EPS, out, True)
    assert (y is out) == has_out and y.dtype == BF16 and not y.requires_grad
    assert_launches(backend, 1)
    assert_accurate(x, weight, None, EPS, False, zero_centered=function is flashinfer.gemma_rmsnorm, output=y)


@pytest.mark.parametrize("function", [flashinfer.fused_add_rmsnorm, flashinfer.gemma_fused_add_rmsnorm])
def test_fused_add_overwrites_both(backend, function):
    x, residual, weight = rows(backend), rows(backend), parameter(backend, grad=True)
    total, zero_centered = x + residual, function is flashinfer.gemma_fused_add_rmsnorm
    assert function(x, residual, weight, EPS) is None and torch.equal(residual, total)
    assert_launches(backend, 1)
    assert_accurate(total, weight, None, EPS, False, zero_centered=zero_centered, output=x)


def test_layernorm_takes_fp32_parameters(backend):
    x, weight, bias = rows(backend), parameter(backend, FP32, grad=True), parameter(backend, FP32)
    y = flashinfer.layernorm(x, gemma=weight, beta=bias, eps=EPS)
    assert y.dtype == BF16 and not y.requires_grad
    assert_accurate(x, weight, bias, EPS, True, output=y)


@pytest.mark.parametrize("name", ["rmsnorm_quant", "fused_add_rmsnorm_quant", "layernorm_quant"])
@pytest.mark.parametrize("dtype, as_tensor", [(E4M3, True), (E4M3, False), (E5M2, True)], ids=str)
def test_quantized_forms_divide_by_the_scale_and_saturate(backend, name, dtype, as_tensor):
    x, residual = rows(backend), rows(backend)
    weight, bias = parameter(backend, grad=True), parameter(backend)
    x_before, out, largest = x.clone(), torch.empty_like(x, dtype=dtype), torch.finfo(dtype).max
    total = x + residual if "add" in name else x
    operands = (residual, weight) if "add" in name else (weight, bias) if "layer" in name else (weight,)
    scale = 1.5 / largest
    given = torch.tensor([scale], device=backend.device) if as_tensor else scale
    assert getattr(flashinfer, name)(out, x, *operands, given, EPS) is None
    assert_launches(backend, 1)
    assert torch.equal(x, x_before) and ("add" not in name or torch.equal(residual, total))

    exact = norm64(total, weight, bias if "layer" in name else None, "layer" in name) / scale
    assert (exact > 1.1 * largest).any() and (exact.abs() < largest).any()
    low, high = (
        (exact + slack * largest).clamp(-largest, largest).float().to(dtype).float() for slack in (-2e-6, 2e-6)
    )
    assert ((low <= out.float()) & (out.float() <= high)).all()


@pytest.mark.parametrize(
    "out, scale, error, message",
    [
        (torch.zeros(3, 8), 1.0, TypeError, "out must be a float8_e4m3fn or float8_e5m2"),
        (torch.zeros(2, 3, 8).to(E4M3), 1.0, ValueError, "out must have shape"),
        (torch.zeros(3, 8).to(E5M2), torch.ones(8), ValueError, "scale must have one element"),
    ],
)
def test_a_bad_quantized_call_writes_nothing(out, scale, error, message):
    residual = torch.zeros(3, 8)
    with pytest.raises(error, match=message):
        flashinfer.fused_add_rmsnorm_quant(out, torch.ones(3, 8), residual, torch.ones(8), scale)
    assert not residual.any() and not out.float().any()
