"""The gated norms of mamba and fla, and fla's l2norm."""

import pytest
import torch
from compat_cases import (
    BF16,
    EPS,
    FP16,
    FP32,
    WIDTH,
    assert_launches,
    assert_near,
    assert_same_function,
    norm64,
    parameter,
    randomized,
    rows,
)
from torch.nn.functional import silu

from fused_norm.compat import fla, mamba_ssm

SHAPE = (2, 3, WIDTH)


def operands(backend, dtype=BF16):
    """The gate is a slice of a wider projection, as it is in the models."""
    gate = torch.randn(2, 3, 2 * WIDTH).to(backend.device, dtype)[..., WIDTH:].requires_grad_()
    weight, bias = parameter(backend, FP32, grad=True), parameter(backend, FP32, grad=True)
    return rows(backend, dtype, SHAPE, grad=True), gate, weight, bias


def mamba64(x, z, weight, bias, subtract_mean, group_size, norm_before_gate):
    if norm_before_gate:
        return norm64(x, weight, bias, subtract_mean, EPS, group_size) * silu(z.double())
    return norm64(x * silu(z.double()), weight, bias, subtract_mean, EPS, group_size)


@pytest.mark.parametrize("call", ["layernorm_fn", "is_rms_norm", "rmsnorm_fn"])
@pytest.mark.parametrize("group_size, norm_before_gate", [(None, True), (24, True), (24, False)])
def test_mamba_functions(backend, call, group_size, norm_before_gate):
    x, z, weight, bias = operands(backend)
    function = mamba_ssm.rmsnorm_fn if call == "rmsnorm_fn" else mamba_ssm.layernorm_fn
    with torch.autocast(backend.device, FP16):
        y = function(x, weight, bias, z, EPS, group_size, norm_before_gate, *[True] * (call == "is_rms_norm"))
    assert y.dtype == BF16
    assert_launches(backend, 1)
    expected = mamba64(x, z, weight, bias, call == "layernorm_fn", group_size, norm_before_gate)
    assert_same_function([y], [expected], x, z, weight, bias)


@pytest.mark.parametrize(
    "kind, keys, norm_before_gate",
    [
        (mamba_ssm.LayerNormGated, ["weight", "bias"], True),
        (mamba_ssm.RMSNormGated, ["weight"], True),
        (fla.RMSNormGated, ["weight"], False),
    ],
)
def test_mamba_modules_with_and_without_a_gate(backend, kind, keys, norm_before_gate):
    module = kind(WIDTH, EPS, 24, dtype=FP16)
    assert list(module.state_dict()) == keys and module.weight.dtype == FP16 and (module.weight == 1).all()
    assert (module.eps, module.group_size, module.norm_before_gate) == (EPS, 24, norm_before_gate)
    assert module.bias is None or not module.bias.any()
    weight, bias = randomized(module, backend, FP32).weight, module.bias
    x, z, *_ = operands(backend, FP32)
    gated = mamba64(x, z, weight, bias, "bias" in keys, 24, norm_before_gate)
    plain = norm64(x, weight, bias, "bias" in keys, EPS, 24)
    assert_same_function([module(x, z), module(x)], [gated, plain], x, z, weight, bias)


@pytest.mark.parametrize("function", [fla.layer_norm_gated, fla.rms_norm_gated])
@pytest.mark.parametrize("activation", ["swish", "silu", "sigmoid"])
def test_fla_functions(backend, function, activation):
    x, g, weight, bias = operands(backend)
    with torch.autocast(backend.device, FP16):
        y = function(x, g, weight, bias, activation, eps=EPS)
    assert y.dtype == BF16
    assert_launches(backend, 1)
    gate = (torch.sigmoid if activation == "sigmoid" else silu)(g.double())
    assert_same_function([y], [norm64(x, weight, bias, function is fla.layer_norm_gated) * gate], x, g, weight, bias)


@pytest.mark.parametrize(
    "residual_dtype, in_fp32, sum_dtype",
    [(None, False, BF16), (None, True, FP32), (BF16, True, BF16), (FP32, False, FP32)],
    ids=str,
)
def test_fla_normalizes_the_rounded_sum(backend, residual_dtype, in_fp32, sum_dtype):
    x, g, *_ = operands(backend)
    residual = residual_dtype and rows(backend, residual_dtype, SHAPE)
    y, total = fla.rms_norm_gated(x, g, None, None, "swish", residual, True, in_fp32, EPS)
    assert (y.dtype, total.dtype) == (BF16, sum_dtype)
    assert torch.equal(total, (x if residual is None else x + residual).to(sum_dtype))
    assert_near(y, norm64(total, None, None, False) * silu(g.double()), 2**-8)
    assert torch.equal(fla.rms_norm_gated(x, g, None, None, "swish", residual, False, in_fp32, EPS), y)


@pytest.mark.parametrize(
    "shape", [(2, 3 * WIDTH), (1, 6, WIDTH), (2, 1, 3 * WIDTH), (6, 3, 24), (2, 3, 3, 24)], ids=str
)
def test_fla_takes_a_gate_with_its_heads_or_tokens_merged_or_split(backend, shape):
    x, _, weight, _ = operands(backend)
    g = rows(backend, shape=shape, grad=True)
    expected = norm64(x, weight, None, False) * silu(g.double().view(SHAPE))
    assert_same_function([fla.rms_norm_gated(x, g, weight, None, eps=EPS)], [expected], x, g, weight)


@pytest.mark.parametrize(
    "kind, arguments, keys, activation",
    [
        (fla.FusedLayerNormGated, (True, True, "sigmoid", EPS), ["weight", "bias"], "sigmoid"),
        (fla.FusedLayerNormGated, (False, True, "silu", EPS), [], "silu"),
        (fla.FusedLayerNormSwishGate, (True, False, EPS), ["weight"], "swish"),
        (fla.FusedRMSNormGated, (True, EPS, "sigmoid"), ["weight"], "sigmoid"),
        (fla.FusedRMSNormSwishGate, (False, EPS), [], "swish"),
    ],
)
def test_fla_modules(backend, kind, arguments, keys, activation):
    module = randomized(kind(WIDTH, *arguments), backend)
    assert list(module.state_dict()) == keys
    assert (module.hidden_size, module.elementwise_affine, module.activation) == (WIDTH, bool(keys), activation)
    x, g, *_ = operands(backend, FP32)
    residual = rows(backend, FP32, SHAPE, grad=True)
    total, gate = x.double() + residual, (torch.sigmoid if activation == "sigmoid" else silu)(g.double())
    expected = norm64(total, module.weight, module.bias, "LayerNorm" in kind.__name__) * gate
    assert_same_function(module(x, g, residual, True), [expected, total], x, g, residual, *module.parameters())


def test_bad_arguments():
    x = torch.ones(3, 8)
    with pytest.raises(ValueError, match="'swish', 'silu' or 'sigmoid', got 'gelu'"):
        fla.FusedRMSNormGated(8, activation="gelu")
    with pytest.raises(ValueError, match="residual must have shape"):
        fla.rms_norm_gated(x, x, None, None, residual=x[:1])
    with pytest.raises(ValueError, match="gate must have shape"):
        fla.rms_norm_gated(x, x.t(), None, None)
    with pytest.raises(ValueError, match="group_size"):
        mamba_ssm.rmsnorm_fn(x, x[0], None, x, group_size=3)


@pytest.mark.parametrize("output_dtype", [None, FP32])
def test_l2norm_adds_eps_to_the_sum_of_squares(backend, output_dtype):
    x = (rows(backend) * 0.01).requires_grad_()  # so small that eps counts
    expected = x.double() / (x.double().square().sum(-1, keepdim=True) + EPS).sqrt()
    y = fla.l2norm(x, EPS, output_dtype)
    assert y.dtype == (output_dtype or BF16) and torch.equal(fla.L2Norm(EPS, output_dtype)(x), y)
    assert_same_function([y], [expected], x)
    assert not fla.l2_norm(torch.zeros_like(x)).any()
