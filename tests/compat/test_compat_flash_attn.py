"""flash-attn's Triton norms, and mamba's older copy of them."""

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
    assert_same_function,
    assert_trains,
    norm64,
    parameter,
    randomized,
    rows,
)

from fused_norm.compat import flash_attn, mamba_ssm, mamba_ssm_v1

SHAPE = (2, 3, WIDTH)
each_library = pytest.mark.parametrize("library", [flash_attn, mamba_ssm], ids=["flash_attn", "mamba_ssm"])


def leaves(backend, activations, parameters):
    made = [rows(backend, FP32, SHAPE, grad=True) for _ in range(activations)]
    return made + [parameter(backend, FP32, grad=True) for _ in range(parameters)]


@each_library
@pytest.mark.parametrize("call", ["layer_norm_fn", "is_rms_norm", "rms_norm_fn"])
def test_a_plain_call_returns_one_tensor_in_the_dtype_of_x(backend, library, call):
    x, weight, bias = rows(backend, grad=True), parameter(backend, FP32, grad=True), parameter(backend, FP32, grad=True)
    function = library.rms_norm_fn if call == "rms_norm_fn" else library.layer_norm_fn
    with torch.autocast(backend.device, FP16):
        y = function(x, weight, bias, eps=EPS, **({call: True} if call == "is_rms_norm" else {}))
    assert y.dtype == BF16
    assert_launches(backend, 1)
    assert_trains(y, x, weight, bias, EPS, call == "layer_norm_fn")


@each_library
@pytest.mark.parametrize(
    "residual_dtype, in_fp32, sum_dtype",
    [(None, False, BF16), (None, True, FP32), (BF16, True, BF16), (FP32, False, FP32)],
    ids=str,
)
def test_the_sum_has_the_dtype_of_the_residual(backend, library, residual_dtype, in_fp32, sum_dtype):
    x, weight, residual = rows(backend), parameter(backend), residual_dtype and rows(backend, residual_dtype)
    y, total = library.rms_norm_fn(x, weight, None, residual, eps=EPS, prenorm=True, residual_in_fp32=in_fp32)
    assert (y.dtype, total.dtype) == (BF16, sum_dtype)
    assert_launches(backend, 1)
    assert torch.equal(total, (x if residual is None else x + residual).to(sum_dtype))
    assert_accurate(total, weight, None, EPS, False, output=y)
    assert torch.equal(library.rms_norm_fn(x, weight, None, residual, eps=EPS, residual_in_fp32=in_fp32), y)


@each_library
@pytest.mark.parametrize("is_rms_norm", [False, True])
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_two_inputs_two_norms_and_their_masks(backend, library, is_rms_norm, p):
    x, x1, residual, weight, bias, weight1, bias1 = operands = leaves(backend, 3, 4)
    function = library.rms_norm_fn if is_rms_norm else library.layer_norm_fn
    arguments = (x, weight, bias, residual, x1, weight1, bias1, EPS, p, None, True)
    *results, mask, mask1 = function(*arguments, return_dropout_mask=True)
    if p:
        assert mask.dtype == mask1.dtype == torch.bool and not torch.equal(mask, mask1)
        assert 0.65 < mask.float().mean() < 0.85 and 0.65 < mask1.float().mean() < 0.85
        total = (x.double() * mask + x1.double() * mask1) / (1 - p) + residual
    else:
        assert mask is None and mask1 is None
        total = x.double() + x1 + residual
    expected = [norm64(total, weight, bias, not is_rms_norm), norm64(total, weight1, bias1, not is_rms_norm), total]
    assert_same_function(results, expected, *operands)


@each_library
@pytest.mark.parametrize("returns_mask", [False, True])
@pytest.mark.parametrize("scale_shape", [SHAPE[:2], (6,)], ids=str)
def test_rowscale_and_dropout(backend, library, returns_mask, scale_shape):
    x, residual, weight = operands = leaves(backend, 2, 1)
    rowscale = parameter(backend, FP32, scale_shape)
    options = {"dropout_p": 0.25, "rowscale": rowscale, "prenorm": True, "return_dropout_mask": returns_mask}
    y, total, *masks = library.layer_norm_fn(x, weight, None, residual, eps=EPS, **options)
    kept = total != residual
    assert 0.65 < kept.float().mean() < 0.85
    if returns_mask:
        assert torch.equal(masks[0], kept) and masks[1] is None
    expected = x.double() * rowscale.view(2, 3, 1) * kept / 0.75 + residual
    assert_same_function([y, total], [norm64(expected, weight, None, True), expected], *operands)


def test_rowscale_needs_no_residual_and_gets_no_gradient(backend):
    x, weight = leaves(backend, 1, 1)
    rowscale = parameter(backend, FP32, SHAPE[:2], grad=True)
    y, total = flash_attn.rms_norm_fn(x, weight, None, eps=EPS, rowscale=rowscale, prenorm=True)
    assert_launches(backend, 1)
    assert torch.autograd.grad(y.sum(), [x, rowscale], allow_unused=True, retain_graph=True)[1] is None
    expected = x.double() * rowscale[..., None]
    assert_same_function([y, total], [norm64(expected, weight, None, False), expected], x, weight)


def test_zero_centring_and_out_dtype_apply_to_both_norms(backend):
    x, weights = rows(backend), [parameter(backend), parameter(backend)]
    options = {"weight1": weights[1], "eps": EPS, "zero_centered_weight": True, "out_dtype": FP32}
    for y, weight in zip(flash_attn.rms_norm_fn(x, weights[0], None, **options), weights, strict=True):
        assert y.dtype == FP32
        assert_accurate(x, weight, None, EPS, False, zero_centered=True, output=y)


def test_out_and_residual_out_are_written_and_carry_gradients(backend):
    x, residual, weight = operands = leaves(backend, 2, 1)
    out, residual_out = torch.empty_like(x, dtype=FP32), torch.empty_like(x)
    results = flash_attn.rms_norm_fn(
        x, weight, None, residual, eps=EPS, prenorm=True, out=out, residual_out=residual_out
    )
    assert results[0] is out and results[1] is residual_out
    total = x.double() + residual
    assert_same_function(results, [norm64(total, weight, None, False), total], *operands)


@pytest.mark.parametrize(
    "wrong, message",
    [
        ({"rowscale": torch.ones(4)}, "a value for each row"),
        ({"rowscale": torch.ones(3), "x1": torch.ones(3, 8)}, "cannot be given together"),
        ({"x1": torch.ones(1, 8)}, "x1 must have shape"),
        ({"residual": torch.ones(1, 8)}, "residual must have shape"),
        ({"residual_out": torch.ones(2, 3, 8)}, "residual_out must have shape"),
        ({"weight1": torch.ones(7)}, "must have shape"),
        ({"dropout_p": 1.0, "return_dropout_mask": True}, "dropout_p must be"),
    ],
)
def test_a_bad_call_writes_nothing(wrong, message):
    out = torch.zeros(3, 8)
    with pytest.raises(ValueError, match=message):
        flash_attn.layer_norm_fn(torch.randn(3, 8), torch.ones(8), None, out=out, **wrong)
    assert not out.any()


@each_library
def test_the_module_drops_out_only_in_training(backend, library):
    module = library.RMSNorm(WIDTH, EPS, 0.5, dtype=BF16)
    assert list(module.state_dict()) == ["weight"] and module.weight.dtype == BF16 and (module.weight == 1).all()
    assert (module.bias, module.eps, module.drop.p) == (None, EPS, 0.5) and library.RMSNorm(8).drop is None
    weight, x = randomized(module, backend).weight, rows(backend)
    y, total = module(x, None, True, True)
    assert total.dtype == FP32 and torch.equal(total, 2.0 * x * (total != 0)) and not total.all()
    assert_accurate(total, weight, None, EPS, False, output=y)
    assert_accurate(2 * x, weight, None, EPS, False, output=module.eval()(x, x))


def test_a_zero_centered_module_starts_as_the_plain_norm(backend):
    module, x = flash_attn.RMSNorm(WIDTH, EPS, zero_centered_weight=True, device=backend.device), rows(backend)
    assert not module.weight.any()
    assert_accurate(x, None, None, EPS, False, output=module(x))


def test_mamba_1_takes_its_arguments_in_other_positions(backend):
    x, residual, weight, bias = operands = leaves(backend, 2, 2)
    results = [
        *mamba_ssm_v1.layer_norm_fn(x, weight, bias, residual, EPS, True),
        *mamba_ssm_v1.rms_norm_fn(x, weight, bias, residual, True, False, EPS),
    ]
    total = x.double() + residual
    expected = [norm64(total, weight, bias, True), total, norm64(total, weight, bias, False), total]
    assert_same_function(results, expected, *operands)
    assert mamba_ssm_v1.rms_norm_fn(x.bfloat16(), weight, None, None, True, True)[1].dtype == FP32
