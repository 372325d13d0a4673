"""Bad input raises an error that names the cause, before anything is written."""

from unittest import mock

import pytest
import torch
from cases import NORMS, function

import fused_norm
from fused_norm._core import devices


def bad_arguments(device):
    def ones(*shape, **options):
        return torch.ones(shape, device=options.pop("device", device), **options)

    return [
        ({"input": [1.0] * 8}, TypeError, "input must be a Tensor, got list"),
        ({"input": ones(2, 8, dtype=torch.int64)}, TypeError, "input must have dtype .* got torch.int64"),
        ({"input": ones(2, 8, dtype=torch.int32)}, TypeError, "input must have dtype .* got torch.int32"),
        ({"input": ones(2, 8, dtype=torch.complex64)}, TypeError, "input must have dtype .* got torch.complex64"),
        ({"input": ones(2, 8).to(torch.float8_e4m3fn)}, TypeError, "input must have dtype .* got torch.float8"),
        ({"input": ones(2, 8).to_sparse()}, TypeError, "input must be a dense tensor"),
        ({"input": ones(4, 4)}, ValueError, r"input must end in normalized_shape \(8,\), got shape \(4, 4\)"),
        ({"input": ones()}, ValueError, r"input must end in normalized_shape \(8,\), got shape \(\)"),
        ({"normalized_shape": (1, 2, 8)}, ValueError, "input must end in normalized_shape"),
        ({"normalized_shape": ()}, ValueError, "normalized_shape must have one or more sizes"),
        ({"normalized_shape": -8}, ValueError, "normalized_shape must .* at least 1"),
        ({"normalized_shape": 8.0}, TypeError, "normalized_shape must be an int or a sequence of ints, got 8.0"),
        ({"normalized_shape": "8"}, TypeError, "normalized_shape must be an int"),
        ({"normalized_shape": ones(8)}, TypeError, "normalized_shape must be an int .* got a Tensor"),
        ({"normalized_shape": None}, TypeError, "normalized_shape must be an int"),
        ({"weight": ones(16)}, ValueError, r"weight must have shape \(8,\) to match normalized_shape, got \(16,\)"),
        ({"weight": ones(3, 8)}, ValueError, r"weight must have shape \(8,\)"),
        ({"weight": 1e-5}, TypeError, "weight must be a Tensor, got float"),
        ({"weight": ones(8, dtype=torch.int64)}, TypeError, "weight must have dtype"),
        ({"weight": ones(8, device="meta")}, ValueError, "weight must be on the input's device, .* got meta"),
        ({"bias": ones(7)}, ValueError, r"bias must have shape \(8,\)"),
        ({"bias": ones(8, dtype=torch.bool)}, TypeError, "bias must have dtype"),
        ({"eps": -1e-5}, ValueError, "eps must be at least 0, got -1e-05"),
        ({"eps": float("nan")}, ValueError, "eps must be at least 0, got nan"),
        ({"eps": "1e-5"}, TypeError, "eps must be a number, got str"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype"),
        ({"persistent": "yes"}, TypeError, "persistent must be True, False or None"),
        ({"residual": ones(1, 8)}, ValueError, r"residual must have shape \(2, 8\) to match input, got \(1, 8\)"),
        ({"residual": ones(2, 8, dtype=torch.int32)}, TypeError, "residual must have dtype"),
        ({"residual": ones(2, 8, device="meta")}, ValueError, "residual must be on the input's device"),
        ({"residual": 8}, TypeError, "residual must be a Tensor, got int"),
        ({"residual_dtype": "float32"}, TypeError, "residual_dtype"),
    ]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("form", ["{}_norm", "add_{}_norm", "add_{}_norm_", "{}_norm_fp8"])
@pytest.mark.parametrize("norm", NORMS)
def test_bad_arguments(backend, norm, form, requires_grad):
    x, residual = torch.full((2, 2, 8), 3.0, device=backend.device)
    weight = torch.ones(8, device=backend.device, requires_grad=requires_grad and form.endswith("norm"))
    good = {"input": x, "normalized_shape": 8, "weight": weight} | ({} if form == "{}_norm" else {"residual": residual})
    for change, error, message in bad_arguments(backend.device):
        (name,) = change
        if (name.startswith("residual") and form == "{}_norm") or (name == "out_dtype" and "fp8" in form):
            continue
        with pytest.raises(error, match=message):
            function(norm, form)(**(good | change))
    assert backend.calls == 0 and x.eq(3).all() and residual.eq(3).all()


def freed(shape, device, offset=0, step=1):
    """A view of a storage that has been freed, as FSDP frees its buffers."""
    flat = torch.ones(256, device=device)
    view = flat[offset::step][: torch.Size(shape).numel()].view(shape)
    flat.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(("offset", "step"), [(0, 1), (64, 1), (3, 1), (4, 2)])
@pytest.mark.parametrize("name", ["input", "residual", "weight", "bias"])
def test_a_view_of_a_freed_storage(backend, name, offset, step):
    shapes = {"input": (4, 16), "residual": (4, 16), "weight": (16,), "bias": (16,)}
    tensors = {name: torch.ones(shape, device=backend.device) for name, shape in shapes.items()}
    tensors[name] = freed(shapes[name], backend.device, offset, step)
    for call in (fused_norm.add_rms_norm, fused_norm.add_layer_norm_, fused_norm.rms_norm_fp8):
        with pytest.raises(ValueError, match=f"{name} has no storage"):
            call(normalized_shape=16, **tensors)


def test_a_storage_that_is_freed_before_backward(backend):
    flat = torch.ones(67, device=backend.device)
    x = torch.randn(4, 64, device=backend.device, requires_grad=True)
    output = fused_norm.rms_norm(x, 64, flat[3:])
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight has no storage"):
        output.backward(x.detach())
    with pytest.raises(ValueError, match="output has no storage"):
        fused_norm.rms_norm(x.detach()[:2], 64, out=freed((2, 64), backend.device, 3))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_compressed_sparse_input(backend):
    with pytest.raises(TypeError, match="input must be a dense tensor"):
        fused_norm.rms_norm(torch.ones(2, 8, device=backend.device).to_sparse_csr(), 8)


@pytest.mark.parametrize("error", [RuntimeError, ValueError, KeyError])
def test_an_error_that_follows_a_launch_is_raised_and_repeats_nothing(native, error):
    """A signal's handler runs as the binding returns. DataLoader's raises a RuntimeError when a worker dies."""
    launch = devices.Kernels.launch

    def interrupted(*arguments):
        launch(*arguments)
        raise error("a worker died")

    x, residual = torch.full((2, 8), 3.0, device=native.device), torch.zeros(2, 8, device=native.device)
    with mock.patch.object(devices.Kernels, "launch", interrupted), pytest.raises(error, match="a worker died"):
        fused_norm.add_rms_norm_(x, residual, 8)
    assert native.calls == 1 and residual.eq(3).all()


def test_bad_places_to_write(backend):
    memory = torch.arange(64.0, device=backend.device)
    x, other, before = memory[:16].view(2, 8), memory[32:48].view(2, 8), memory.clone()
    shifted, expanded = memory[8:24].view(2, 8), memory[48:56].expand(2, 8)
    add_, norm = fused_norm.add_rms_norm_, fused_norm.rms_norm
    for call, error, message in [
        (lambda: add_(x, x, 8), ValueError, "input is written, so it must not overlap residual"),
        (lambda: add_(x, shifted, 8), ValueError, "input is written, so it must not overlap residual"),
        (lambda: add_(expanded, x, 8), ValueError, "input is written, so its elements must not overlap"),
        (lambda: add_(x, expanded, 8), ValueError, "residual is written, so its elements must not overlap"),
        (lambda: add_(x, other, 8, other[1]), ValueError, "residual is written, so it must not overlap weight"),
        (lambda: add_(x, None, 8), TypeError, "residual must be a Tensor, got NoneType"),
        (lambda: add_(x, other, 8, out_dtype=torch.half), TypeError, "input must have dtype torch.float16"),
        (lambda: add_(x, other, 8, residual_dtype=torch.half), TypeError, "residual must have dtype torch.float16"),
        (lambda: norm(x, 8, out=shifted), ValueError, "out is written, so it must not overlap input"),
        (lambda: norm(x, 8, out=memory[:16].view(8, 2).t()), ValueError, "must not overlap input"),
        (lambda: norm(x, 8, out=memory.as_strided((2, 8), (4, 1), 32)), ValueError, "its elements must not overlap"),
        (lambda: norm(x, 8, x[0], out=x), ValueError, "must not overlap weight"),
        (lambda: norm(x, 8, out=other.view(16)), ValueError, r"out must have shape \(2, 8\)"),
        (lambda: norm(x, 8, out=other.half()), TypeError, "out must have dtype torch.float32 .* got torch.float16"),
        (lambda: norm(x, 8, out=other.to("meta")), ValueError, "out must be on the input's device"),
        (lambda: norm(x, 8, out=[]), TypeError, "out must be a Tensor"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert backend.calls == 0 and torch.equal(memory, before)


@pytest.mark.parametrize("name", ["input", "residual", "weight", "bias"])
def test_writing_in_place_records_no_gradient(name):
    tensors = {"input": torch.ones(2, 8), "residual": torch.ones(2, 8), "weight": torch.ones(8), "bias": torch.ones(8)}
    tensors[name].requires_grad_()
    with pytest.raises(ValueError, match=f"{name} requires grad"):
        fused_norm.add_layer_norm_(normalized_shape=8, **tensors)
    out = tensors.pop("residual")
    with pytest.raises(RuntimeError, match="out= is for inference"):
        fused_norm.layer_norm(normalized_shape=8, out=out, **tensors)
    assert tensors["input"].eq(1).all() and out.eq(1).all()
