"""The ops behind torch.compile, and tensors that have no data."""

import pytest
import torch
from stack_cases import FUNCTIONS, WIDTH, operands, with_gradients
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fused_norm


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fused_norm":
            self.found.append((op, args))
        return op(*args, **(kwargs or {}))


def opcheck_each_op(call):
    """Returns the ops' names."""
    with Calls() as calls:
        call()
    for op, (tensors, *description) in calls.found:
        needs_gradient = op is torch.ops.fused_norm.norm.default
        tensors = [tensor.detach().requires_grad_(needs_gradient and tensor.requires_grad) for tensor in tensors]
        assert set(torch.library.opcheck(op, (tensors, *description)).values()) == {"SUCCESS"}
    return [op.name() for op, _ in calls.found]


@pytest.mark.parametrize("dropout_p", [0, 0.25])
def test_opcheck(cuda, dropout_p):
    x, r, w, b = given = operands(cuda.device)

    def step():
        with_gradients(
            fused_norm.add_layer_norm(x, r if dropout_p else None, WIDTH, w, b, dropout_p=dropout_p), given[::2]
        )

    assert opcheck_each_op(step) == ["fused_norm::norm", "fused_norm::norm_backward"] and cuda.calls > 2


@pytest.mark.parametrize("scale", [None, 0.5])
def test_opcheck_fp8(cuda, scale):
    x, r, w, b = operands(cuda.device, requires_grad=False)
    scale = scale and torch.tensor([scale], device=cuda.device)
    names = opcheck_each_op(lambda: fused_norm.layer_norm_fp8(x, WIDTH, w, b, residual=r, scale=scale))
    assert names == ["fused_norm::norm"] and cuda.calls > 1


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
