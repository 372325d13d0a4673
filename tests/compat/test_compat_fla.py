"""fla's ungated norms, and every library's forms that end in a linear layer."""

import pytest
import torch
from compat_cases import (
    BF16,
    EPS,
    FP16,
    FP32,
    WIDTH,
    assert_accurate,
    assert_launches,
    assert_near,
    assert_same_function,
    norm64,
    parameter,
    randomized,
    rows,
)
from torch.nn.functional import linear, silu

from fused_norm.compat import fla, flash_attn

SHAPE = (2, 3, WIDTH)


def leaves(backend, activations, *parameter_shapes):
    made = [rows(backend, FP32, SHAPE, grad=True) for _ in range(activations)]
    return made + [parameter(backend, FP32, shape, grad=True) for shape in parameter_shapes]


@pytest.mark.parametrize(
    "function, last, subtract_mean, group_size",
    [
        (fla.layer_norm, (), True, None),
        (fla.layer_norm, (True,), False, None),
        (fla.rms_norm, (), False, None),
        (fla.group_norm, (False, 3), True, 24),
        (fla.group_norm, (True, 3), False, 24),
    ],
)
def test_functions(backend, function, last, subtract_mean, group_size):
    x, residual, weight, bias = operands = leaves(backend, 2, WIDTH, WIDTH)
    with torch.autocast(backend.device, FP16):
        results = function(x, weight, bias, residual, EPS, True, False, *last)
    assert results[0].dtype == FP32
    assert_launches(backend, 1)
    total = x.double() + residual
    assert_same_function(results, [norm64(total, weight, bias, subtract_mean, EPS, group_size), total], *operands)


@pytest.mark.parametrize(
    "residual_dtype, in_fp32, sum_dtype",
    [(None, False, BF16), (None, True, FP32), (BF16, True, BF16), (FP32, False, FP32)],
    ids=str,
)
def test_the_sum_has_the_dtype_of_the_residual(backend, residual_dtype, in_fp32, sum_dtype):
    x, residual = rows(backend), residual_dtype and rows(backend, residual_dtype)
    y, total = fla.rms_norm(x, None, None, residual, EPS, True, in_fp32)
    assert (y.dtype, total.dtype) == (BF16, sum_dtype)
    assert torch.equal(total, (x if residual is None else x + residual).to(sum_dtype))
    assert_accurate(total, None, None, EPS, False, output=y)
    assert_accurate(total, None, None, EPS, False, output=fla.rms_norm(x, None, None, residual, EPS, False, in_fp32))


@pytest.mark.parametrize("suffix", ["", "Linear"])
@pytest.mark.parametrize(
    "name, arguments, keys, subtract_mean, group_size",
    [
        ("LayerNorm", (WIDTH, True, True, EPS), ["weight", "bias"], True, None),
        ("LayerNorm", (WIDTH, False, True, EPS), [], True, None),
        ("RMSNorm", (WIDTH, True, False, EPS), ["weight"], False, None),
        ("GroupNorm", (3, WIDTH, True, True, EPS), ["weight", "bias"], True, 24),
        ("GroupNorm", (3, WIDTH, True, False, EPS, True), ["weight"], False, 24),
    ],
)
def test_modules(backend, suffix, name, arguments, keys, subtract_mean, group_size):
    module = getattr(fla, name + suffix)(*arguments)
    assert list(module.state_dict()) == keys
    assert all((tensor == (key == "weight")).all() for key, tensor in module.state_dict().items())
    assert (module.hidden_size, module.elementwise_affine, module.eps) == (WIDTH, bool(keys), EPS)
    randomized(module, backend)
    x, residual, *layer = operands = leaves(backend, 2, *([(4, WIDTH), 4] if suffix else []))
    total = x.double() + residual
    expected = norm64(total, module.weight, module.bias, subtract_mean, EPS, group_size)
    if suffix:
        expected = linear(expected, *[tensor.double() for tensor in layer])
    assert_same_function(module(x, *layer, residual, True), [expected, total], *operands, *module.parameters())


@pytest.mark.parametrize("elementwise_affine", [True, False])
def test_a_zero_centered_module_starts_as_the_plain_norm(backend, elementwise_affine):
    module = fla.RMSNorm(WIDTH, elementwise_affine, eps=EPS, device=backend.device, zero_centered_weight=True)
    x = rows(backend)
    assert not any(weight.any() for weight in module.parameters())
    assert_accurate(x, None, None, EPS, False, output=module(x))


@pytest.mark.parametrize(
    "function, options, subtract_mean, is_gated",
    [
        (flash_attn.layer_norm_linear_fn, {}, True, False),
        (flash_attn.layer_norm_linear_fn, {"is_rms_norm": True}, False, False),
        (fla.layer_norm_linear, {}, True, False),
        (fla.rms_norm_linear, {}, False, False),
        (fla.layer_norm_gated_linear, {}, True, True),
        (fla.rms_norm_gated_linear, {}, False, True),
        (fla.layer_norm_swish_gate_linear, {}, True, True),
        (fla.rms_norm_swish_gate_linear, {}, False, True),
    ],
)
def test_linear_functions_compute_in_the_dtype_of_x_or_of_autocast(backend, function, options, subtract_mean, is_gated):
    x, g, residual, *parameters = leaves(backend, 3, WIDTH, WIDTH, (4, WIDTH), 4)
    gate = [g] * is_gated
    total = x.double() + residual
    y = norm64(total, *parameters[:2], subtract_mean) * (silu(g.double()) if is_gated else 1)
    expected = linear(y, *[tensor.double() for tensor in parameters[2:]])

    def call(x, **more):
        return function(x, *gate, *parameters, residual=residual, eps=EPS, **options, **more)

    with torch.autocast(backend.device, FP16):
        under_autocast = call(x)
    for result, dtype in ((under_autocast, FP16), (call(x.bfloat16()), BF16)):
        assert result.dtype == dtype
        assert_near(result, expected, 2 * torch.finfo(dtype).eps)
    assert_same_function(call(x, prenorm=True), [expected, total], x, *gate, residual, *parameters)


@pytest.mark.parametrize("merges_heads", [False, True])
@pytest.mark.parametrize(
    "kind, options, keys",
    [
        (fla.FusedLayerNormGatedLinear, {"bias": True, "activation": "sigmoid"}, ["weight", "bias"]),
        (fla.FusedLayerNormSwishGateLinear, {"bias": True}, ["weight", "bias"]),
        (fla.FusedRMSNormGatedLinear, {"activation": "sigmoid"}, ["weight"]),
        (fla.FusedRMSNormSwishGateLinear, {"elementwise_affine": False}, []),
    ],
)
def test_gated_linear_modules(backend, merges_heads, kind, options, keys):
    module = randomized(kind(WIDTH, eps=EPS, **options), backend)
    assert list(module.state_dict()) == keys
    x, g, weight = operands = leaves(backend, 2, (4, 3 * WIDTH if merges_heads else WIDTH))
    gate = (torch.sigmoid if "activation" in options else silu)(g.double())
    y = norm64(x, module.weight, module.bias, "LayerNorm" in kind.__name__) * gate
    expected = linear(y.flatten(-2) if merges_heads else y, weight.double())
    assert_same_function([module(x, g, weight)], [expected], *operands, *module.parameters())


def test_bad_arguments():
    x = torch.ones(3, 8)
    for num_groups in (0, 3):
        with pytest.raises(ValueError, match=f"divide the width, 8, got {num_groups}"):
            fla.GroupNorm(num_groups, 8)
        with pytest.raises(ValueError, match=f"divide the width, 8, got {num_groups}"):
            fla.group_norm(x, None, None, num_groups=num_groups)
    with pytest.raises(ValueError, match=r"linear_weight must have shape \(4, 8\)"):
        fla.rms_norm_linear(x, None, None, torch.ones(4, 24), None)
    with pytest.raises(ValueError, match=r"linear_bias must have shape \(4,\)"):
        fla.rms_norm_linear(x, None, None, torch.ones(4, 8), torch.ones(1))
    with pytest.raises(TypeError, match="linear_weight must be a Tensor"):
        fla.FusedRMSNormGatedLinear(8)(x, x)
