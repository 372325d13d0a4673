import importlib.util

import pytest
import torch

from fused_norm import compat
from fused_norm.compat import (
    apex,
    dropout_layer_norm,
    fast_layer_norm,
    fla,
    flash_attn,
    flashinfer,
    ipex,
    lightop,
    mamba_ssm,
    megatron,
    tgi,
    vllm,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch._dynamo.reset()


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def test_modules_and_autograd_functions_compile_to_one_graph():
    modules = torch.nn.Sequential(
        *(apex.FusedLayerNorm(8), apex.FusedRMSNorm(8), apex.MixedFusedLayerNorm(8), apex.MixedFusedRMSNorm(8)),
        *(apex.FastLayerNorm(8), megatron.RMSNorm(8), megatron.LightopRMSNorm(8)),
        *(megatron.MixedFusedLayerNorm(8, mem_efficient_ln=False), megatron.MixedFusedRMSNorm(8, 1e-5, *[False] * 4)),
    )
    served = tgi.FastLayerNorm(8), tgi.FastRMSNorm(torch.rand(8), 1e-5)
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((3, 8), 8, 8))

    def model(x):
        y, total = served[1](*served[0](modules(x), x))
        y = apex.FusedLayerNormAffineFunction.apply(y + total, weight, bias, (8,), 1e-5, False)
        y = apex.FusedRMSNormAffineMixedDtypesFunction.apply(y, weight, (8,), 1e-5, False)
        return apex.FusedRMSNormFunction.apply(apex.FastLayerNormFN.apply(y, weight, bias, 1e-5), (8,), 1e-5)

    def results(function):
        y = function(x)
        return y, *torch.autograd.grad(y, [x, weight, bias, *modules.parameters()], x.detach())

    torch.testing.assert_close(results(compiled(model)), results(model), rtol=1e-5, atol=1e-6)


def test_raw_calls_compile_with_their_writes():
    def calls(x, residual, weight):
        z, mu, rsigma = fast_layer_norm.ln_fwd(x, weight, weight, 1e-5)
        dx = fast_layer_norm.ln_bwd(z, x, mu, rsigma, weight, None, False)[0]
        plain = (None, None, None, None, None, 0.0, 1e-5, 1.0, 0, None, False, True)
        z = dropout_layer_norm.dropout_add_ln_fwd(z, dx, weight, *plain)[0]
        z = ipex.add_layer_norm(residual, z, weight, None, 1e-5, True)
        vllm.fused_add_rms_norm(z, residual, weight, 1e-5)
        vllm.rms_norm(x, z, weight, 1e-5)
        return lightop.rmsnorm_forward(x, weight, z)

    eager = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    traced = tuple(tensor.clone() for tensor in eager)
    torch.testing.assert_close((compiled(calls)(*traced), traced), (calls(*eager), eager), rtol=0, atol=0)


def test_the_stand_ins_for_triton_kernels_compile_to_one_graph():
    added, grouped, gated = flash_attn.RMSNorm(8), mamba_ssm.RMSNormGated(8, group_size=4), fla.FusedRMSNormGated(8)
    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8)

    def model(x):
        y, total = added(x, x, prenorm=True)
        y = mamba_ssm.layer_norm_fn(y, weight, None, total, rowscale=weight[:3])
        served = y.detach().clone()
        flashinfer.fused_add_rmsnorm(served, flashinfer.gemma_rmsnorm(served, weight), weight)
        return fla.l2norm(gated(grouped(y, total), x)) + served

    def results(function):
        y = function(x)
        return y, *torch.autograd.grad(y, [x, added.weight, grouped.weight, gated.weight], x.detach())

    torch.testing.assert_close(results(compiled(model)), results(model), rtol=1e-4, atol=1e-5)


def test_flas_grouped_and_linear_forms_compile_to_one_graph():
    grouped, projected, gated = fla.GroupNorm(2, 8), fla.RMSNormLinear(8), fla.FusedRMSNormGatedLinear(8)
    x, weight = torch.randn(3, 2, 8), torch.randn(8, 16)

    def model(x):
        return gated(projected(grouped(x, x), weight[:, :8], None), x.flatten(1), weight)

    torch.testing.assert_close(compiled(model)(x), model(x))


@pytest.mark.skipif(importlib.util.find_spec("fla") is not None, reason="fla is really installed")
def test_find_spec_does_not_break_the_graph_while_it_is_wrapped(request):
    request.addfinalizer(compat.uninstall)
    compat.install("fla")
    function = compiled(lambda x: x + (importlib.util.find_spec("fla") is None))
    assert function(torch.zeros(())) == 1
