import functools
import warnings
from unittest import mock

import pytest
import torch
from backends import running_on
from cases import BF16, F32, assert_same_bits, assert_same_results, make_case
from torch.utils.checkpoint import checkpoint

import fused_norm
from fused_norm._core import memory_efficient

pytestmark = pytest.mark.filterwarnings("ignore:fused_norm. memory_efficient keeps")


def saves_output(call):
    output = call()
    return output.grad_fn.saved_tensors[0].data_ptr() == output.data_ptr()


def test_the_output_is_saved_in_place_of_the_input(backend):
    module = fused_norm.FastLayerNorm(64, memory_efficient=True, device=backend.device)
    x = torch.randn(3, 64, device=backend.device)
    assert saves_output(lambda: module(x)) and saves_output(lambda: module(x, x)[0])
    assert not saves_output(lambda: fused_norm.layer_norm(x, 64, module.weight))
    assert not saves_output(lambda: fused_norm.layer_norm(x, 64, module.weight + 0, memory_efficient=True))


def test_torch_can_still_swap_the_parameters():
    module, x = fused_norm.FastRMSNorm(8, memory_efficient=True), torch.randn(2, 8)
    module.weight.data[0] = 0
    with mock.patch.object(torch.__future__, "_swap_module_params_on_conversion", True):
        module(x)
        module.load_state_dict({"weight": torch.ones(8)})
        assert saves_output(lambda: module(x))
        assert module.to(BF16).weight.dtype == BF16


def test_the_default_device_plays_no_part():
    module, x = fused_norm.FastRMSNorm(64, memory_efficient=True), torch.randn(3, 64)
    with torch.device("meta"):
        assert saves_output(lambda: module(x))


@pytest.mark.parametrize("width", [64, 771, 20000])
@pytest.mark.parametrize("options", [{}, {"zero_centered": True}, {"residual": F32}], ids=str)
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_rebuilt_gradients_in_fp32(backend, norm, options, width):
    case = make_case(backend, norm, (5, width), F32, **options)
    case = case.but(weight=case.weight.abs() + 1)
    torch.testing.assert_close(case.but(memory_efficient=True).run(), case.check(), rtol=1e-5, atol=1e-5)


def test_a_zero_weight_keeps_the_input_and_warns_once(backend):
    case = make_case(backend, "rms", (8, 5120))
    case.weight[7] = 0
    assert_same_results(case.but(memory_efficient=True).run(), case.check())
    weight = case.weight.requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(102):
            fused_norm.rms_norm(case.input[:1], 5120, weight, memory_efficient=True)
    assert [str(warning.message)[:45] for warning in caught] == ["fused_norm: memory_efficient keeps the input "]


def test_a_small_weight_beside_its_bias_keeps_the_input(backend):
    case = make_case(backend, "layer", (512, 1024))
    case = case.but(weight=torch.full_like(case.weight, 1e-3), bias=torch.ones_like(case.bias))
    assert_same_results(case.but(memory_efficient=True).run(), case.check())


@pytest.mark.parametrize(
    ("weight", "bias", "zero_centered", "drops"),
    [
        (1, 7.99, False, True),
        (-1, -8.01, False, False),
        (0, 1, True, True),
        (-1, 0, True, False),
        (1e-40, 0, False, False),
    ],
)
def test_the_rule(weight, bias, zero_centered, drops):
    module = fused_norm.FastLayerNorm(8, memory_efficient=True, zero_centered=zero_centered)
    module.weight.data[3], module.bias.data[3] = weight, bias
    assert saves_output(lambda: module(torch.randn(2, 8))) == drops


def test_when_the_rule_is_checked_on_a_gpu(cuda):
    module, x = fused_norm.FastRMSNorm(8, memory_efficient=True).to(cuda.device), torch.randn(2, 8).to(cuda.device)
    with mock.patch.object(memory_efficient, "_is_safe", wraps=memory_efficient._is_safe) as check:
        for _ in range(100):
            module(x)
        assert check.call_count == 1
        module.weight.data[0] = 0
        assert not saves_output(lambda: module(x))
        module.load_state_dict({"weight": torch.ones(8)})
        assert saves_output(lambda: module(x)) and check.call_count == 3

        with mock.patch.object(memory_efficient, "_is_capturing", return_value=True):
            assert all(saves_output(lambda: module(x)) for _ in range(101))
            assert not saves_output(lambda: fused_norm.FastRMSNorm(8, memory_efficient=True).to(cuda.device)(x))
        assert check.call_count == 3


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_without_the_cuda_kernels_every_call_checks_every_column(name, dtype, step):
    width = 77
    x, weight, bias = torch.randn(2, width).to(dtype), *torch.ones(2, width * step, dtype=dtype)[:, ::step]
    call = functools.partial(fused_norm.layer_norm, x.requires_grad_(), width, weight, bias, memory_efficient=True)
    with running_on(name):
        for column in (0, 31, 32, width - 1):
            for tensor, value in ((weight, 0.12), (bias, -8.5), (weight, torch.nan)):
                assert saves_output(call)
                tensor.data[column] = value  # which leaves the version as it was
                assert not saves_output(call)
                tensor.data[column] = 1


def test_on_a_gpu_backward_reports_an_edit_and_the_next_call_acts_on_it(cuda):
    module, exact = (fused_norm.FastLayerNorm(64, memory_efficient=flag, device=cuda.device) for flag in (True, False))
    x, dy = torch.randn(2, 4, 64, device=cuda.device)

    def gradient(norm):
        return torch.autograd.grad(norm(x.requires_grad_()), x, dy)[0].cpu()  # which waits for the device

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gradient(module), gradient(module)
        module.weight.data[5] = exact.weight.data[5] = 0
        assert not torch.allclose(gradient(module), gradient(exact), atol=1e-3) and not caught
        for _ in range(2):
            assert_same_bits(gradient(module), gradient(exact))
    assert ["inaccurate gradients" in str(warning.message) for warning in caught] == [True, False]
    assert "keeps the input" in str(caught[1].message)


@pytest.mark.filterwarnings("ignore:fused_norm. a backward with memory_efficient")
@pytest.mark.parametrize("scale", [0, 1e-30, 1e-6])
def test_backward_stays_finite_if_a_scale_vanishes_between_checks(cuda, scale):
    module = fused_norm.FastLayerNorm(64, memory_efficient=True, device=cuda.device)
    module.bias.data.fill_(0.3)
    x = torch.randn(4, 64).to(cuda.device, torch.half).requires_grad_()
    module(x)
    module.weight.data[5] = scale
    assert saves_output(lambda: module(x))
    module(x).backward(x.detach())
    assert all(grad.abs().max() < 100 for grad in (x.grad, module.weight.grad, module.bias.grad))
    module(x)  # which reads the flag, so that no later test finds it set


@pytest.mark.parametrize("verdicts", [(True, False), (False, True)], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("out_dtype", [F32, BF16], ids=str)
def test_the_verdict_may_flip_before_a_recompute(backend, verdicts, reentrant, out_dtype):
    module = fused_norm.FastLayerNorm(64, device=backend.device, out_dtype=out_dtype)
    module.weight.data.fill_(2), module.bias.data.fill_(1)
    x = (3 + 5 * torch.randn(4, 64, device=backend.device)).requires_grad_()
    dy = torch.randn_like(x, dtype=out_dtype)
    (expected,) = torch.autograd.grad(module(x), x, dy)
    module.memory_efficient = True
    with mock.patch.object(memory_efficient, "_is_safe", return_value=verdicts[0]) as check:
        output = checkpoint(module, x, use_reentrant=reentrant)
        check.return_value = verdicts[1]
        memory_efficient.forget(module.weight)
        output.backward(dy)
    torch.testing.assert_close(x.grad, expected, rtol=0, atol=1e-5 if out_dtype == F32 else 0.01)
