"""The compiled modules whose callers carry the statistics: apex's two, and lightop."""

from types import SimpleNamespace

import pytest
import torch
from compat_cases import BF16, EPS, FP16, FP32, WIDTH, assert_accurate, assert_near, assert_statistics, parameter, rows

from fused_norm.compat import dropout_layer_norm, fast_layer_norm, fused_layer_norm_cuda, lightop

SHAPE = (4, 9)


@pytest.mark.parametrize("prefix", ["", "rms_"])
@pytest.mark.parametrize("suffix", ["", "_affine", "_affine_mixed_dtypes"])
def test_fused_layer_norm_cuda(backend, prefix, suffix):
    subtract_mean, x = not prefix, rows(backend, FP32, (2, 3, *SHAPE))
    parameters = [parameter(backend, BF16, SHAPE) for _ in range(1 + subtract_mean if suffix else 0)]
    forward = getattr(fused_layer_norm_cuda, f"{prefix}forward{suffix}")
    backward = getattr(fused_layer_norm_cuda, f"{prefix}backward{suffix[:7]}")

    y, *statistics = forward(x, SHAPE, *parameters, EPS)
    assert y.dtype == (BF16 if "mixed" in suffix else FP32) and len(statistics) == 1 + subtract_mean
    assert_statistics(x, EPS, *[None, *statistics][-2:], subtract_mean, dims=2)

    dy = torch.randn_like(y)
    gradients = backward(dy, *statistics, x, SHAPE, *parameters, EPS)
    assert isinstance(gradients, list if suffix else torch.Tensor)
    gradients = gradients if suffix else [gradients]
    assert [gradient.dtype for gradient in gradients] == [FP32, *[BF16] * len(parameters)]
    named = dict(zip(("grad_input", "grad_weight", "grad_bias"), gradients, strict=False))
    assert_accurate(x, *[*parameters, None, None][:2], EPS, subtract_mean, dy=dy, dims=2, output=y, **named)

    without_mean = [None, statistics[1]] if subtract_mean else statistics
    rebuilt = backward(dy, *without_mean, y, SHAPE, *parameters, EPS, True)
    rebuilt = rebuilt if suffix else [rebuilt]
    assert rebuilt[0].dtype == y.dtype
    for result, expected in zip(rebuilt, gradients, strict=True):
        assert_near(result, expected, 0.02 if result.dtype == BF16 else 1e-5)


@pytest.mark.parametrize("name, count", [("forward", 0), ("forward_affine", 2)])
def test_results_can_leave_a_custom_op_as_in_apex(backend, name, count):
    x, parameters = rows(backend), [parameter(backend) for _ in range(count)]

    @torch.library.custom_op(f"compat_test::{name}", mutates_args=())
    def wrapped(input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return tuple(getattr(fused_layer_norm_cuda, name)(input, [WIDTH], *parameters, EPS))

    y, mean, invvar = wrapped(x)
    assert_statistics(x, EPS, mean, invvar, True)
    assert_accurate(x, *[*parameters, None, None][:2], EPS, True, output=y)


def test_float64_has_float64_statistics_and_a_backward():
    x, dy = torch.randn(2, 3, 8, dtype=torch.float64)
    y, mean, invvar = fused_layer_norm_cuda.forward(x, [8], EPS)
    assert mean.dtype == invvar.dtype == torch.float64
    dx = fused_layer_norm_cuda.backward(dy, mean, invvar, x, [8], EPS)
    assert_accurate(x, None, None, EPS, True, dy=dy, output=y, grad_input=dx)


@pytest.mark.parametrize("shape", [(WIDTH,), (0, WIDTH), (2, 0, WIDTH)], ids=str)
def test_statistics_are_flat_for_one_row_and_for_none(backend, shape):
    x, gamma = rows(backend, shape=shape), parameter(backend)
    z, mu, rsigma = fast_layer_norm.ln_fwd(x, gamma, gamma, EPS)
    assert mu.shape == rsigma.shape == (x.numel() // WIDTH,)
    dx, dgamma, *_ = fast_layer_norm.ln_bwd(z, x, mu, rsigma, gamma, None, False)
    assert_accurate(x, gamma, gamma, EPS, True, dy=z, grad_input=dx, grad_weight=dgamma)


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP32, FP16), (FP16, FP32)], ids=str)
def test_fast_layer_norm(backend, dtypes):
    x = rows(backend, dtypes[0], (5, 771), grad=True)
    gamma, beta = (parameter(backend, dtypes[1], (771,), grad=True) for _ in range(2))
    z, mu, rsigma = fast_layer_norm.ln_fwd(x, gamma, beta, EPS)
    assert z.dtype == gamma.dtype and not z.requires_grad
    assert_statistics(x, EPS, mu, rsigma, True)

    dz = torch.randn_like(z)
    dx, dgamma, dbeta, *parts = fast_layer_norm.ln_bwd(dz, x, mu, rsigma, gamma, None, False)
    assert (dx.dtype, dgamma.dtype, dbeta.dtype) == (x.dtype, gamma.dtype, gamma.dtype)
    assert_accurate(x, gamma, beta, EPS, True, dy=dz, output=z, grad_input=dx, grad_weight=dgamma, grad_bias=dbeta)
    for part, total in zip(parts, (dgamma, dbeta), strict=True):
        assert part.dtype == FP32 and part.dim() == 2 and torch.equal(part.sum(0).to(total.dtype), total)


def test_fast_layer_norm_from_the_output_stays_finite_at_a_zero_weight(backend):
    x, dz, gamma, beta = rows(backend, FP32), rows(backend, FP32), parameter(backend, FP32), parameter(backend, FP32)

    def both_ways():
        z, mu, rsigma = fast_layer_norm.ln_fwd(x, gamma, beta, EPS)
        ordinary = fast_layer_norm.ln_bwd(dz, x, mu, rsigma, gamma, None, False)
        return zip(fast_layer_norm.ln_bwd(dz, z, None, rsigma, gamma, beta, True), ordinary, strict=True)

    for result, expected in both_ways():
        assert_near(result, expected, 1e-5)
    gamma[7] = 0
    assert all(result.isfinite().all() for result, _ in both_ways())


def test_bad_statistics_and_eps_are_named():
    x, gamma = torch.randn(3, 8), torch.ones(8)
    z, mu, rsigma = fast_layer_norm.ln_fwd(x, gamma, gamma, EPS)
    with pytest.raises(TypeError, match="mean must be a Tensor"):
        fast_layer_norm.ln_bwd(z, x, None, rsigma, gamma, None, False)
    with pytest.raises(ValueError, match=r"rstd must have shape \(3,\)"):
        fast_layer_norm.ln_bwd(z, x, mu, rsigma[:2], gamma, None, False)
    with pytest.raises(TypeError, match=r"rstd must have dtype torch\.float32"):
        fast_layer_norm.ln_bwd(z, x, mu, rsigma.half(), gamma, None, False)
    with pytest.raises(ValueError, match="eps must be at least 0"):
        fast_layer_norm.ln_fwd(x, gamma, gamma, -1.0)


@pytest.mark.parametrize("given", [False, True])
def test_lightop_honours_strides_and_mixed_dtypes(backend, given):
    x, weight = rows(backend, BF16, (3, 2, 40)).transpose(0, 1)[..., :24], parameter(backend, FP32, (24,), grad=True)
    output = x.new_empty(x.shape) if given else None
    y, rstd = lightop.rmsnorm_forward(x, weight, output, EPS, training=True)
    assert (y is output) == given and y.dtype == BF16 and not y.requires_grad
    assert backend.calls == (backend.name != "reference")
    assert_statistics(x, EPS, None, rstd, False)
    dy = x.new_ones(()).expand(x.shape)
    dx, dgamma = lightop.rmsnorm_backward(dy, x, rstd, weight)
    assert (dx.dtype, dgamma.dtype) == (BF16, FP32)
    assert_accurate(x, weight, None, EPS, False, dy=dy, output=y, grad_input=dx, grad_weight=dgamma)
    assert lightop.rmsnorm_forward(x, weight, output, training=False)[1] is None


def test_lightop_does_not_round_eps(backend):
    x, weight = rows(backend, FP16) * 1e-4, parameter(backend, FP16)
    assert_accurate(x, weight, None, 1e-8, False, output=lightop.rmsnorm_forward(x, weight, eps=1e-8)[0])
    assert_accurate(x, weight, None, 1e-5, False, output=lightop.rmsnorm_forward(x, weight)[0])


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_a_backward_refuses_to_go_without_an_operand_that_it_needs(memory_efficient):
    x, parameters, statistics = torch.randn(3, 8), torch.ones(8), torch.ones(3)
    given = {"dy": x, "saved": x, "rstd": statistics, "gamma": parameters, "mean": statistics, "beta": parameters}
    raw, rest = fused_layer_norm_cuda, (EPS, memory_efficient)
    centered = "beta" if memory_efficient else "mean"
    needs = {
        lambda o: fast_layer_norm.ln_bwd(o.dy, o.saved, o.mean, o.rstd, o.gamma, o.beta, rest[1]): ["gamma", centered],
        lambda o: raw.backward_affine(o.dy, o.mean, o.rstd, o.saved, 8, o.gamma, o.beta, *rest): ["gamma", centered],
        lambda o: raw.backward(o.dy, o.mean, o.rstd, o.saved, 8, *rest): [] if memory_efficient else ["mean"],
        lambda o: raw.rms_backward_affine(o.dy, o.rstd, o.saved, 8, o.gamma, *rest): ["gamma"],
        lambda o: raw.rms_backward(o.dy, o.rstd, o.saved, 8, *rest): [],
        lambda o: lightop.rmsnorm_backward(o.dy, o.saved, o.rstd, o.gamma): ["gamma"],
        lambda o: dropout_layer_norm.dropout_add_ln_bwd(
            o.dy, None, o.saved, None, None, o.mean, o.rstd, o.gamma, None, None, None, None, 0.0, 1.0, 0, False
        ): ["gamma", "mean"],
        lambda o: dropout_layer_norm.dropout_add_ln_parallel_residual_bwd(
            o.dy, None, None, o.saved, None, None, o.mean, o.rstd, o.gamma, None, 0.0, False, False
        ): ["gamma", "mean"],
    }
    for call, names in needs.items():
        needed = {name: given[name] for name in ("dy", "saved", "rstd", *names)}
        least = {**dict.fromkeys(given), **needed}
        torch.testing.assert_close(call(SimpleNamespace(**least))[0], call(SimpleNamespace(**given))[0])
        for name in needed:
            with pytest.raises(TypeError, match="must be a Tensor"):
                call(SimpleNamespace(**{**given, name: None}))
