"""Second derivatives, forward mode and torch.func, against the same transform of plain float64 ops."""

import pytest
import torch
from stack_cases import FUNCTIONS, IN_TORCH_OPS, WIDTH, assert_near, assert_same_bits, noise_like, operands
from torch import func
from torch.autograd import forward_ad

import fused_norm


def loss_of(call):
    return lambda *given: sum((output.sin() * (index + 1)).sum() for index, output in enumerate(call(*given)))


def assert_transforms_alike(transform, name, given):
    """`transform(call, operands)` returns a sequence of tensors."""
    doubles = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in given]
    assert_near(transform(FUNCTIONS[name], given), transform(IN_TORCH_OPS[name], doubles), 2e-5)


def gradient_of_a_penalty(call, given):
    first = torch.autograd.grad(loss_of(call)(*given), given, create_graph=True, allow_unused=True)
    penalty = sum(gradient.square().sum() for gradient in first if gradient is not None)
    return [gradient for gradient in torch.autograd.grad(penalty, given, allow_unused=True) if gradient is not None]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("rows_before", [0, 2])
def test_a_gradient_of_zeros_that_has_no_memory(backend, name, rows_before):
    """`sgn` gives such a gradient, so any second derivative of an L1 loss meets it. `cat` passes on a view of it."""

    def gradients(call, given):
        *others, last = call(*given)
        loss = torch.cat([last.detach()[:rows_before], last]).sgn().sum() + sum(output.sin().sum() for output in others)
        return [found for found in torch.autograd.grad(loss, given, allow_unused=True) if found is not None]

    assert_transforms_alike(gradients, name, operands(backend.device, (3,), 8))
    assert backend.calls == (0 if backend.name == "reference" else 2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives(backend, name):
    assert_transforms_alike(gradient_of_a_penalty, name, operands(backend.device, (3,), 8))
    assert backend.name == "reference" or backend.calls > 0


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradgradcheck(name):
    assert torch.autograd.gradgradcheck(FUNCTIONS[name], operands("cpu", (2,), 4, torch.float64), fast_mode=True)


def test_second_derivatives_with_dropout(cuda):
    x, r, w, b = given = operands(cuda.device, (3,), 8)
    outputs = fused_norm.add_layer_norm(x, r, 8, w, b, dropout_p=0.5)
    mask = (outputs[1] != r) * 2
    expected = gradient_of_a_penalty(lambda x, *rest: IN_TORCH_OPS["add_layer_norm"](x * mask, *rest), given)
    assert_near(gradient_of_a_penalty(lambda *_: outputs, given), expected, 2e-5)


def test_second_derivative_without_the_input_is_an_error(cuda):
    x = operands(cuda.device)[0]
    output = fused_norm.FastLayerNorm(WIDTH, memory_efficient=True, device=cuda.device)(x)
    with pytest.raises(RuntimeError, match="memory_efficient=False"):
        torch.autograd.grad(output.sin().sum(), x, create_graph=True)


def grad(call, given):
    return func.grad(loss_of(call), argnums=(0, 2))(*given)


def vmap_over_rows(call, given):
    return func.vmap(call, in_dims=(1, 1, None, None))(*given)


def vmap_over_the_width_s_place(call, given):
    x, r, w, b = given
    return func.vmap(call, in_dims=(2, None, None, None))(x.transpose(1, 2), r[:, 0], w, b)


def per_sample_gradients(call, given):
    return func.vmap(func.grad(loss_of(call), argnums=(0, 2)), in_dims=(0, 0, None, None))(*given)


def jacrev(call, given):
    return func.jacrev(lambda *inner: call(*inner)[0], argnums=(0, 2))(*given)


def jacrev_twice(call, given):
    return [func.jacrev(func.jacrev(loss_of(call)))(*given)]


def backward_through_vmap(call, given):
    leaves = [tensor.detach().requires_grad_() for tensor in given]
    return torch.autograd.grad(loss_of(func.vmap(call, in_dims=(0, 0, None, None)))(*leaves), leaves[::2])


def vectorized_jacobian(call, given):
    def of_output(index):
        return torch.autograd.functional.jacobian(lambda x: call(x, *given[1:])[index], given[0], vectorize=True)

    return [of_output(0), of_output(-1)]


def ensemble(call, given):
    x, r, w, b = given
    weights, biases = torch.stack([w, b, w * b]), torch.stack([b, w, -b], dim=1)
    shared_input = func.vmap(call, in_dims=(None, None, 0, 1))(x, r, weights, biases)
    return *shared_input, *func.vmap(call, in_dims=(1, 1, 0, None))(x, r, weights, b)


def functionalize(call, given):
    return func.functionalize(call)(*given)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "transform",
    [
        grad,
        vmap_over_rows,
        vmap_over_the_width_s_place,
        per_sample_gradients,
        jacrev,
        jacrev_twice,
        backward_through_vmap,
        vectorized_jacobian,
        ensemble,
    ],
)
def test_transforms_that_run_forward_on_the_kernels(cuda, name, transform):
    assert_transforms_alike(transform, name, operands(cuda.device, (2, 3), 8, requires_grad=False))
    assert cuda.calls > 0


def jvp(call, given):
    return func.jvp(call, tuple(given), tuple(noise_like(tensor, seed) for seed, tensor in enumerate(given)))[1]


def dual_tensors(call, given):
    with forward_ad.dual_level():
        outputs = call(forward_ad.make_dual(given[0], noise_like(given[0], 1)), *given[1:])
        return [forward_ad.unpack_dual(output).tangent for output in outputs]


def hessian(call, given):
    return [func.hessian(loss_of(call))(*given)]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("transform", [jvp, dual_tensors, hessian, functionalize])
def test_transforms_that_use_torch_ops(name, transform):
    assert_transforms_alike(transform, name, operands("cpu", (2, 3), 8, requires_grad=False))


def test_functional_call_gives_per_sample_gradients_of_modules(cuda, block):
    parameters = dict(block.to(cuda.device).named_parameters())
    x = operands(cuda.device, requires_grad=False)[0]
    gradient = func.grad(lambda values, sample: func.functional_call(block, values, (sample,)).sin().sum())
    found = func.vmap(gradient, in_dims=(None, 0))(parameters, x)
    assert cuda.calls == block.NORMS
    expected = torch.autograd.grad(block(x[1]).sin().sum(), list(parameters.values()))
    assert_near([found[name][1] for name in parameters], expected)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_under_vmap_follows_randomness(randomness):
    x, r, _, _ = operands("cpu", requires_grad=False)
    totals = func.vmap(lambda x, r: fused_norm.add_rms_norm(x, r, WIDTH, dropout_p=0.5)[1], randomness=randomness)(x, r)
    masks = totals != r
    assert torch.equal(masks[0], masks[1]) == (randomness == "same")
    assert_same_bits(totals, x * masks * 2 + r)


def test_in_place_form_under_vmap(cuda):
    x, r, w, _ = operands(cuda.device, requires_grad=False)
    expected = fused_norm.add_rms_norm(x, r, WIDTH, w)
    func.vmap(lambda x, r: fused_norm.add_rms_norm_(x, r, WIDTH, w))(x, r)
    assert_same_bits((x, r), expected)
