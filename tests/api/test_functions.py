"""What the functions return, apart from its accuracy."""

import contextlib
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from cases import BF16, F16, F32, NORMS, assert_same_bits, function, make_case
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import fused_norm


class Index:
    """A size that is no int, as numpy's are."""

    def __init__(self, size):
        self.size = size

    def __index__(self):
        return self.size


@pytest.mark.parametrize("shape", [8, (8,), [8], torch.Size([4, 8]), Index(8), (Index(4), 8), (3, 4, 8)])
def test_the_arguments_of_torch(backend, shape):
    sizes = tuple(map(int, shape if isinstance(shape, (tuple, list)) else [shape]))
    x, weight, bias = (
        torch.randn(size, device=backend.device, requires_grad=True) for size in ((3, 4, 8), sizes, sizes)
    )
    for ours, theirs, parameters in (
        (fused_norm.layer_norm, F.layer_norm, (weight, bias)),
        (fused_norm.rms_norm, F.rms_norm, (weight,)),
    ):
        output, expected = ours(x, shape, *parameters, 0.1), theirs(x, sizes, *parameters, 0.1)
        torch.testing.assert_close(output, expected)
        leaves = (x, *parameters)
        torch.testing.assert_close(torch.autograd.grad(output, leaves, x), torch.autograd.grad(expected, leaves, x))


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_the_default_eps_of_rms_norm_is_that_of_float32(backend, dtype):
    x = (3e-4 * torch.randn(2, 64)).to(backend.device, dtype)
    assert_same_bits(fused_norm.rms_norm(x, 64), fused_norm.rms_norm(x, 64, eps=2.0**-23))
    assert not torch.equal(fused_norm.rms_norm(x, 64), fused_norm.rms_norm(x, 64, eps=1e-6))


@pytest.mark.parametrize("norm", NORMS)
def test_float64(norm):
    x, residual, weight, bias = (
        torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((3, 8), (3, 8), 8, 8)
    )
    add_norm = function(norm, "add_{}_norm")
    assert torch.autograd.gradcheck(
        lambda x, r, w, b: add_norm(x, r, 8, w, bias=b, zero_centered=True), (x, residual, weight, bias)
    )
    tiny = 1e-7 * x
    torch.testing.assert_close(fused_norm.rms_norm(tiny, 8), F.rms_norm(tiny, (8,), eps=2.0**-52), rtol=1e-13, atol=0)


def test_a_row_wider_than_the_kernels_take():
    x = torch.randn(1, 2**23 + 1)
    torch.testing.assert_close(
        fused_norm.rms_norm(x, x.shape[-1]), (x.double() / x.double().square().mean().sqrt()).float()
    )


def test_meta_tensors():
    x = torch.empty(2, 3, 8, dtype=BF16, device="meta", requires_grad=True)
    output, residual_out = fused_norm.add_layer_norm(x, x.float(), 8, x.new_empty(8))
    output.sum().backward()
    assert (output.dtype, residual_out.dtype, x.grad.shape, output.is_meta) == (BF16, F32, x.shape, True)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_outputs_are_contiguous_and_never_views(backend, requires_grad):
    x = torch.randn(8, 3, 2, device=backend.device).permute(2, 1, 0).requires_grad_(requires_grad)
    for result in (fused_norm.layer_norm(x, 8), *fused_norm.add_rms_norm(x, x, (3, 8))):
        assert result._base is None and result.is_contiguous() and result.requires_grad == requires_grad


def test_without_a_residual_the_input_passes_through(backend):
    x = torch.randn(3, 64).to(backend.device, BF16).requires_grad_()
    for residual_dtype in (None, BF16):
        assert fused_norm.add_rms_norm(x, None, 64, residual_dtype=residual_dtype)[1] is x
    output, residual_out = fused_norm.add_rms_norm(x, None, 64, residual_dtype=F32)
    assert_same_bits(residual_out, x.float())
    assert_same_bits(output, fused_norm.rms_norm(x, 64))
    assert_same_bits(torch.autograd.grad(residual_out.sum(), x)[0], torch.ones_like(x))


@pytest.mark.parametrize("wanted", ["input", "residual", "weight", "bias"])
def test_one_gradient_alone(backend, wanted):
    case = make_case(backend, "layer", (3, 64), residual=BF16)
    expected, leaf = case.check(), getattr(case, wanted).requires_grad_()
    results = fused_norm.add_layer_norm(case.input, case.residual, 64, case.weight, case.bias)
    torch.autograd.backward(results, (case.grad_output, case.grad_residual_out))
    assert_same_bits(leaf.grad, expected[f"grad_{wanted}"])


def test_input_and_residual_accumulate_apart(backend):
    x, residual = (torch.randn(3, 64, device=backend.device, requires_grad=True) for _ in range(2))
    fused_norm.add_rms_norm(x, residual, 64)[1].sum().backward()
    x.sum().backward()
    assert x.grad.eq(2).all() and residual.grad.eq(1).all()


@pytest.mark.parametrize("norm", NORMS)
def test_written_tensors_are_returned_with_a_new_version(backend, norm):
    x, residual, out = (torch.randn(3, 64, device=backend.device) for _ in range(3))
    returned = function(norm, "add_{}_norm_")(x, residual, 64)
    assert returned[0] is x and returned[1] is residual and function(norm)(x, 64, out=out) is out
    assert min(x._version, residual._version, out._version) > 0


def test_overwriting_a_saved_tensor_is_noticed(backend):
    x = torch.randn(3, 64, device=backend.device)
    product = x * torch.ones_like(x, requires_grad=True)
    fused_norm.rms_norm(x, 64, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_in_place_under_inference_mode_and_autocast(backend):
    weight = torch.nn.Parameter(torch.randn(64, device=backend.device))
    with torch.inference_mode():
        x, residual = torch.randn(2, 3, 64, device=backend.device)
        expected = fused_norm.add_rms_norm(x, residual, 64, weight)
        with torch.autocast(backend.device, dtype=BF16):
            fused_norm.add_rms_norm_(x, residual, 64, weight)
            for dtype in (F32, BF16):
                out = fused_norm.rms_norm(residual, 64, weight, out=torch.empty_like(x, dtype=dtype))
                torch.testing.assert_close(out, x.to(dtype))
    assert_same_bits(x, expected[0])
    assert_same_bits(residual, expected[1])


def test_in_place_calls_run_no_torch_op(native):
    case = make_case(native, "rms", (4, 4096), residual=F32)
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        fused_norm.add_rms_norm_(case.input, case.residual, 4096, case.weight)
        fused_norm.rms_norm(case.input, 4096, case.weight, out=case.input)
    assert native.calls == 2
    assert [event.name for event in recorded.events() if event.name.startswith("aten::")] == []


@pytest.mark.parametrize("eps", [torch.tensor(0.25), "numpy", Fraction(1, 4)], ids=["tensor", "numpy", "fraction"])
@pytest.mark.parametrize("shape", [[64], "numpy", range(64, 65)], ids=["list", "numpy", "range"])
def test_backward_takes_what_forward_took(backend, shape, eps):
    if isinstance(eps, str):
        eps = pytest.importorskip("numpy").float32(0.25)
    if isinstance(shape, str):
        shape = pytest.importorskip("numpy").int64(64)
    x = torch.randn(3, 64, device=backend.device, requires_grad=True)
    for create_graph in (False, True):
        outputs = fused_norm.layer_norm(x, shape, eps=eps), fused_norm.layer_norm(x, 64, eps=0.25)
        assert_same_bits(*outputs)
        assert_same_bits(*(torch.autograd.grad(y, x, x.detach(), create_graph=create_graph)[0] for y in outputs))


@pytest.mark.parametrize(("way", "dropout_p"), [("eager", 0), ("eager", 0.5), ("op", 0.5), ("torch.func", 0)])
def test_an_unused_output_passes_nothing_back(backend, way, dropout_p):
    x, residual = (torch.ones(2, 64, device=backend.device, requires_grad=True) for _ in range(2))
    weight = torch.ones(64, device=backend.device, requires_grad=True)
    residual.data[0, 0] = torch.inf

    def total(*leaves):
        return fused_norm.add_rms_norm(*leaves[:2], 64, leaves[2], dropout_p=dropout_p)[1].sum()

    torch.manual_seed(1)
    factors = fused_norm.add_rms_norm(x.detach(), None, 64, dropout_p=dropout_p)[1]
    torch.manual_seed(1)
    with FlopCounterMode(display=False) if way == "op" else contextlib.nullcontext():
        leaves = (x, residual, weight)
        found = (
            torch.func.grad(total, (0, 1, 2))(*leaves)
            if way == "torch.func"
            else torch.autograd.grad(total(*leaves), leaves)
        )
    for gradient, expected in zip(found, (factors, torch.ones_like(x), torch.zeros_like(weight)), strict=True):
        assert_same_bits(gradient, expected)


@pytest.mark.parametrize(("p", "factor"), [(0.5, 2), (0.1, 65536 / 58982), (0.9999, 65536 / 7), (1e-6, 1)])
def test_the_dropout_factor_follows_the_rounded_p(backend, p, factor):
    ones = torch.ones(16, 4096, device=backend.device)
    assert fused_norm.add_rms_norm(ones, None, 4096, dropout_p=p)[1].max() == torch.tensor(factor)


@pytest.mark.parametrize("view", ["unsqueezed", "restrided"])
def test_a_negated_view_whose_last_stride_is_one(backend, view):
    negated = torch.randn(64, dtype=torch.complex64, device=backend.device).conj().imag
    x = negated.unsqueeze(-1) if view == "unsqueezed" else negated.as_strided((4, 7), (7, 1))
    assert x.is_neg() and x.stride(-1) == 1
    assert_same_bits(fused_norm.rms_norm(x, x.shape[-1]), fused_norm.rms_norm(x.resolve_neg(), x.shape[-1]))
