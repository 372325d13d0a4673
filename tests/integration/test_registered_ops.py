"""The ops behind torch.compile, and tensors that have no data."""

import pytest
import torch
from stack_cases import EPS, FUNCTIONS, WIDTH, operands, with_gradients
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import fused_norm

ops = torch.ops.fused_norm


def op_options(input, subtract_mean=True, residual_dtype=None, dropout_p=0.0):
    return 1, subtract_mean, EPS, False, False, None, dropout_p, input.dtype, residual_dtype


def plain_forward(x, r, w, b):
    return ops.forward, (x, None, w, None, None, *op_options(x, False))


def forward_with_dropout(x, r, w, b):
    seed = torch.tensor([7], device=x.device)
    return ops.forward, (x, r, w, b, seed, *op_options(x, residual_dtype=torch.float32, dropout_p=0.25))


def backward(x, r, w, b):
    x, r, w, b = (tensor.detach() for tensor in (x, r, w, b))
    statistics = ops.forward(x, None, w, b, None, *op_options(x))[2]
    return ops.backward, (r, None, x, False, w, b, statistics, None, x.dtype, None, w.dtype, b.dtype, *op_options(x))


def add_in_place(*given):
    return ops.add_, (*(tensor.detach() for tensor in given), *op_options(given[0], residual_dtype=torch.float32))


@pytest.mark.parametrize("case", [plain_forward, forward_with_dropout, backward, add_in_place])
def test_opcheck(cuda, case):
    op, arguments = case(*operands(cuda.device))
    before = cuda.calls
    assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
    assert cuda.calls > before


@pytest.mark.parametrize("scale", [None, 0.5])
def test_opcheck_fp8(cuda, scale):
    x, r, w, b = operands(cuda.device, requires_grad=False)
    scale = scale and torch.tensor([scale], device=cuda.device)
    arguments = (x, r, w, b, scale, *op_options(x, residual_dtype=torch.float32))
    assert set(torch.library.opcheck(ops.forward_fp8.default, arguments).values()) == {"SUCCESS"}
    assert cuda.calls > 0


def layouts(tensors):
    return [(tensor.shape, tensor.dtype, tensor.stride()) for tensor in tensors]


def every_result(device):
    x, r, w, b = given = operands(device, dtype=torch.bfloat16)
    results = []
    for call in FUNCTIONS.values():
        results += with_gradients(call(x.transpose(0, 1), r.transpose(0, 1), w, b), given)
    with torch.no_grad():
        results += fused_norm.add_rms_norm(x, r, WIDTH, w, dropout_p=0.1)
        results += fused_norm.layer_norm_fp8(x, WIDTH, w, b, residual=r)
        results += fused_norm.add_rms_norm_(x, r, WIDTH, w)
        return [*results, fused_norm.layer_norm(x, WIDTH, w, b, out=r)]


def test_meta_and_fake_tensors_get_the_layouts_of_real_ones(cuda):
    expected = layouts(every_result(cuda.device))
    before = cuda.calls
    assert layouts(every_result("meta")) == expected
    with FakeTensorMode():
        assert layouts(every_result(cuda.device)) == expected
    assert cuda.calls == before


def test_fake_tensors_are_checked():
    with FakeTensorMode(), pytest.raises(ValueError, match="input must end in normalized_shape"):
        fused_norm.layer_norm(torch.empty(8, 32), 64, torch.empty(64))


def test_overlap_is_checked_under_a_dispatch_mode():
    x = torch.ones(2, WIDTH)
    with FlopCounterMode(display=False), pytest.raises(ValueError, match="must not overlap residual"):
        fused_norm.add_rms_norm_(x, x, WIDTH)


class Tagged(torch.Tensor):
    pass


def test_a_tensor_subclass_reaches_the_kernels_and_is_kept(cuda):
    x, r, w, b = operands(cuda.device)
    (output,) = FUNCTIONS["layer_norm"](x.as_subclass(Tagged), r, w, b)
    output.sum().backward()
    assert type(output) is Tagged
    assert cuda.calls == 2
    assert torch.equal(output, FUNCTIONS["layer_norm"](x, r, w, b)[0])
