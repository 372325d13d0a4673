"""Operands for the tests of `fused_norm.compat`, and their judgement by the float64 accuracy rule."""

import inspect
import math

import torch

from fused_norm._accuracy import truths

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
WIDTH = 72
EPS = 1e-3  # large enough for a wrong one to show


def rows(backend, dtype=BF16, shape=(5, WIDTH), grad=False):
    """With a mean far from zero, which tells the two norms apart."""
    return (torch.randn(shape) + 2).to(backend.device, dtype).requires_grad_(grad)


def parameter(backend, dtype=BF16, shape=(WIDTH,), grad=False):
    return (torch.rand(shape) + 0.5).to(backend.device, dtype).requires_grad_(grad)


def randomized(module, backend, dtype=None):
    module.to(backend.device, dtype)
    for tensor in module.parameters():
        torch.nn.init.uniform_(tensor, 0.5, 1.5)
    return module


def assert_accurate(x, weight, bias, eps, subtract_mean, *, dy=None, dsum=None, dims=1, zero_centered=False, **results):
    """`results` are named as in `truths`. Rows are the last `dims` dimensions."""
    width = math.prod(x.shape[-dims:])

    def flat(tensor, *leading):
        return None if tensor is None else tensor.reshape(*leading, width)

    expected = truths(
        flat(x, -1),
        flat(weight),
        flat(bias),
        eps,
        subtract_mean=subtract_mean,
        zero_centered=zero_centered,
        grad_output=flat(dy, -1),
        grad_residual_out=flat(dsum, -1),
    )
    assert results
    for name, result in results.items():
        assert result.shape == (x.shape if name in ("output", "grad_input") else x.shape[-dims:]), name
        assert expected[name].share_of_allowance(result.reshape(expected[name].value.shape)) <= 1, name


def assert_trains(y, x, weight, bias, eps, subtract_mean, **options):
    """Runs backward from `y`, and judges it and every gradient."""
    leaves = {"grad_input": x, "grad_weight": weight, "grad_bias": bias}
    leaves = {name: leaf for name, leaf in leaves.items() if leaf is not None}
    dy = torch.randn_like(y)
    gradients = dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))
    assert_accurate(x, weight, bias, eps, subtract_mean, dy=dy, output=y, **gradients, **options)


def assert_near(result, expected, relative):
    """For what the rule does not cover: the error is held to a share of the largest value."""
    assert result.shape == expected.shape
    assert (result.double() - expected.double()).abs().max() <= relative * expected.abs().max()


def assert_statistics(x, eps, mean, rstd, subtract_mean, dims=1):
    x = x.detach().double().reshape(-1, math.prod(x.shape[-dims:]))
    variance = x.var(-1, correction=0) if subtract_mean else x.square().mean(-1)
    for result, expected in ((mean, x.mean(-1)), (rstd, (variance + eps).rsqrt())):
        if result is not None:
            assert result.dtype == FP32 and result.is_contiguous()
            assert_near(result, expected, 2e-6)


def saves_output_for_input(y, x):
    saved = {tensor.data_ptr() for tensor in y.grad_fn.saved_tensors}
    return y.data_ptr() in saved and x.data_ptr() not in saved


def norm64(x, weight, bias, subtract_mean, eps=EPS, group_size=None):
    """The norm in float64 torch ops, through which gradients flow to the operands."""
    groups = x.double().unflatten(-1, (-1, group_size or x.shape[-1]))
    if subtract_mean:
        groups = groups - groups.mean(-1, keepdim=True)
    y = (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2)
    return y * (1 if weight is None else weight.double()) + (0 if bias is None else bias.double())


def assert_same_function(results, expected, *operands):
    """Holds the results, and their gradients for each operand that requires one, to those of a float64 formula."""
    leaves = [operand for operand in operands if operand is not None and operand.requires_grad]
    incoming = [torch.randn_like(result) for result in results]
    gradients = torch.autograd.grad(results, leaves, incoming)
    true_gradients = torch.autograd.grad(expected, leaves, [gradient.double() for gradient in incoming])
    for result, truth in zip([*results, *gradients], [*expected, *true_gradients], strict=True):
        assert_near(result, truth, max(torch.finfo(result.dtype).eps, 2e-6))


def assert_launches(backend, count):
    assert backend.calls == count * (backend.name != "reference")


def parameters_of(function):
    """Its signature as text, without annotations."""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))[1:-1]
