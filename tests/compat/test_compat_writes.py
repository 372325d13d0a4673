"""A stand-in that writes to its arguments writes all of them or, if it raises, none."""

import contextlib

import pytest
import torch

from fused_norm.compat import flash_attn, flashinfer, ipex, lightop, vllm

SHAPE = (4, 16)
FP32, E4M3, E5M2 = torch.float32, torch.float8_e4m3fn, torch.float8_e5m2


def flash(x, w, out, residual_out):
    return flash_attn.rms_norm_fn(x, w, None, x, out=out, residual_out=residual_out)


def quantize(x, w, out, residual):
    flashinfer.fused_add_rmsnorm_quant(out, x, residual, w, 1.0)


# Each takes an input, a weight, and then the tensors that it writes, which have these dtypes.
WRITERS = {
    "flash_attn": (flash, FP32, FP32),
    "fused_add_rmsnorm_quant": (quantize, E4M3, FP32),
    "fused_add_rmsnorm_quant_e5m2": (quantize, E5M2, FP32),
    "rmsnorm_quant": (lambda x, w, out: flashinfer.rmsnorm_quant(out, x, w, 1.0), E4M3),
    "layernorm_quant": (lambda x, w, out: flashinfer.layernorm_quant(out, x, w, w, 1.0), E4M3),
    "rmsnorm": (lambda x, w, out: flashinfer.rmsnorm(x, w, out=out), FP32),
    "gemma_rmsnorm": (lambda x, w, out: flashinfer.gemma_rmsnorm(x, w, out=out), FP32),
    "fused_add_rmsnorm": (lambda x, w, *both: flashinfer.fused_add_rmsnorm(*both, w), FP32, FP32),
    "gemma_fused_add_rmsnorm": (lambda x, w, *both: flashinfer.gemma_fused_add_rmsnorm(*both, w), FP32, FP32),
    "vllm.rms_norm": (lambda x, w, out: vllm.rms_norm(out, x, w, 1e-5), FP32),
    "vllm.fused_add_rms_norm": (lambda x, w, *both: vllm.fused_add_rms_norm(*both, w, 1e-5), FP32, FP32),
    "ipex.add_layer_norm": (lambda x, w, residual: ipex.add_layer_norm(residual, x, w, w, 1e-5, True), FP32),
    "ipex.add_rms_norm": (lambda x, w, residual: ipex.add_rms_norm(residual, x, w, None, 1e-5, True), FP32),
    "lightop": (lambda x, w, out: lightop.rmsnorm_forward(x, w, out), FP32),
}
TARGETS = [(name, index) for name, (_, *dtypes) in WRITERS.items() for index in range(len(dtypes))]


def freed(target):
    target.untyped_storage().resize_(0)
    return target


UNWRITABLE = {
    "expanded": lambda target: target[0].expand(SHAPE),
    "too_short": lambda target: target[1:],
    "broadcast_to": lambda target: target.repeat(2, 1, 1),
    "integer": lambda target: target.to(torch.int32),
    "elsewhere": lambda target: target.to("meta"),
    "freed": freed,
}
# The kernels may write to these, which torch's own ops refuse.
REFUSED_BY_AUTOGRAD = {
    "leaf": lambda target: target.requires_grad_(),
    "view_of_a_leaf": lambda target: target.requires_grad_()[:],
    "one_of_several_views": lambda target: target.repeat(2, 1, 1).unbind()[0],
    "inference_tensor": torch.inference_mode()(torch.clone),
}


def operands(name, device):
    call, *dtypes = WRITERS[name]
    x, weight = torch.randn(SHAPE, device=device), torch.rand(16, device=device)
    return call, x, weight, [torch.full(SHAPE, 3.0, device=device).to(dtype) for dtype in dtypes]


def written(targets):
    return [bool((target.float() != 3).any()) for target in targets if target.data_ptr() != 0]


@pytest.mark.parametrize("name, index", TARGETS)
def test_an_unwritable_tensor_is_refused(backend, name, index):
    for spoil in UNWRITABLE.values():
        call, x, weight, targets = operands(name, backend.device)
        targets[index] = spoil(targets[index])
        with pytest.raises((TypeError, ValueError)):
            call(x, weight, *targets)
        assert not any(written(targets))


@pytest.mark.parametrize("name, index", TARGETS)
@pytest.mark.parametrize("kind", REFUSED_BY_AUTOGRAD)
def test_autograd_lets_all_be_written_or_none(name, index, kind):
    call, x, weight, targets = operands(name, "cpu")
    targets[index] = REFUSED_BY_AUTOGRAD[kind](targets[index])
    has_returned = False
    with contextlib.suppress(RuntimeError):
        call(x, weight.requires_grad_(), *targets)
        has_returned = True
    assert written(targets) == [has_returned] * len(targets)


@pytest.mark.parametrize("name", WRITERS)
def test_a_bad_weight_is_refused(backend, name):
    call, x, weight, targets = operands(name, backend.device)
    with pytest.raises(ValueError, match="shape"):
        call(x, weight[1:], *targets)
    assert not any(written(targets))
    call(x, weight, *targets)
    assert all(written(targets))


@pytest.mark.parametrize("name", [name for name, (_, *dtypes) in WRITERS.items() if len(dtypes) == 2])
def test_two_targets_may_interleave_but_not_overlap(name):
    call, x, weight, (first, _) = operands(name, "cpu")
    buffer = torch.full((4, 32), 3.0)
    out = buffer.view(first.dtype)[:, :16]
    with pytest.raises(ValueError, match="must not overlap"):
        call(x, weight, out, buffer[:, 2:18])
    assert written([buffer]) == [False]
    call(x, weight, out, buffer[:, 16:])
    assert written([buffer[:, :16], buffer[:, 16:]]) == [True, True]


@pytest.mark.parametrize("name", ["flash_attn", "fused_add_rmsnorm_quant"])
def test_compiled_copies_write_all_or_none(name, request):
    request.addfinalizer(torch._dynamo.reset)
    call, x, weight, targets = operands(name, "cpu")
    with pytest.raises(ValueError, match="out is written"):
        torch.compile(call, backend="aot_eager")(x, weight, UNWRITABLE["expanded"](targets[0]), targets[1])
    assert not any(written(targets))
    torch._dynamo.reset()
    eager = [target.clone() for target in targets]
    call(x, weight, *eager)
    torch.compile(call, backend="aot_eager", fullgraph=True)(x, weight, *targets)
    assert all(torch.equal(got.float(), want.float()) for got, want in zip(targets, eager, strict=True))
