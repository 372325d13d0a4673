"""The rule that judges everything else must itself be able to fail."""

import pytest
import torch
import torch.nn.functional as F

from fused_norm._accuracy import truths

ACTIVATIONS = {"silu": F.silu, "sigmoid": torch.sigmoid}


@pytest.mark.parametrize("subtract_mean", [True, False])
def test_its_formulas_agree_with_autograd(subtract_mean):
    x, dy, extra = torch.randn(3, 4, 32, dtype=torch.float64)
    weight, bias = torch.randn(2, 32, dtype=torch.float64)
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
    y = (F.layer_norm if subtract_mean else F.rms_norm)(leaves[0], (32,), eps=0.1) * (1 + leaves[1]) + leaves[2]
    expected = (y, *torch.autograd.grad((y, leaves[0] * 1), leaves, (dy, extra)))
    found = truths(
        x, weight, bias, 0.1, subtract_mean=subtract_mean, zero_centered=True, grad_output=dy, grad_residual_out=extra
    )
    torch.testing.assert_close(tuple(truth.value for truth in found.values()), expected)


def test_it_passes_one_rounding_and_nothing_worse():
    x, weight = torch.randn(16, 256).bfloat16(), (1 + 0.3 * torch.randn(256)).bfloat16()
    truth = truths(x, weight, None, 1e-5, subtract_mean=True)["output"]
    xhat = F.layer_norm(x.float(), (256,))
    once = (xhat * weight).bfloat16()
    assert 0.9 < truth.share_of_allowance(once) <= 1
    assert truth.share_of_allowance(xhat.bfloat16() * weight) > 1.5
    assert truth.share_of_allowance(xhat * weight * (1 + 1e-5)) > 1
    once[0, 0] = torch.nan
    assert truth.share_of_allowance(once) > 1


@pytest.mark.parametrize("subtract_mean", [True, False])
@pytest.mark.parametrize("form", ["silu first", "silu last", "sigmoid first", "sigmoid last", "addend", "multiplier"])
def test_the_fusions_formulas_agree_with_autograd(subtract_mean, form):
    """In groups of 8, with a weight by sample, a bias by token and a scalar multiplier by position."""
    activation, _, order = form.partition(" ")
    second = "gate" if order else "addend" if form == "addend" else "residual"
    shapes = {"input": (2, 3, 32), second: (2, 3, 32), "weight": (2, 1, 32), "bias": (2, 3, 32)}
    shapes |= {"multiplier": (1, 3, 1)} if form == "multiplier" else {}
    leaves = {name: torch.randn(shape, dtype=torch.float64, requires_grad=True) for name, shape in shapes.items()}
    x, dy = leaves["input"], torch.randn(2, 3, 32, dtype=torch.float64)
    gate = ACTIVATIONS[activation](leaves["gate"]) if order else 1
    total = x * leaves["multiplier"] + leaves["residual"] if form == "multiplier" else x
    source = (total * gate if order == "first" else total).view(2, 3, 4, 8)
    xhat = (F.layer_norm if subtract_mean else F.rms_norm)(source, (8,), eps=0.1).flatten(2)
    y = (xhat * leaves["weight"] + leaves["bias"]) * (gate if order == "last" else 1) + leaves.get("addend", 0)
    expected = {f"grad_{name}": torch.autograd.grad(y, leaf, dy, retain_graph=True)[0] for name, leaf in leaves.items()}

    given = {name: leaves[name] for name in ("gate", "addend", "multiplier") if name in leaves}
    given |= {"activation": activation, "gate_first": order == "first", "branch": x, "group_size": 8}
    found = truths(total, leaves["weight"], leaves["bias"], 0.1, subtract_mean=subtract_mean, grad_output=dy, **given)
    torch.testing.assert_close({name: truth.value for name, truth in found.items()}, {"output": y, **expected})


def gated_results(x, gate, weight, dy, gate_first, activate):
    """In fp32, and then rounded to the input's dtype."""
    leaves = [tensor.float().requires_grad_() for tensor in (x, gate, weight)]
    a = activate(leaves[1])
    y = F.rms_norm(leaves[0] * a if gate_first else leaves[0], x.shape[-1:], leaves[2], 1e-5) * (1 if gate_first else a)
    results = (y, *torch.autograd.grad(y, leaves, dy.float()))
    names = ("output", "grad_input", "grad_gate", "grad_weight")
    return {name: result.to(x.dtype) for name, result in zip(names, results, strict=True)}


@pytest.mark.parametrize("gate_first", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_gate_may_not_be_rounded_or_roughly_computed(gate_first, activation, dtype):
    x, gate, dy = torch.randn(3, 16, 256).to(dtype)
    weight, right = (1 + 0.3 * torch.randn(256)).to(dtype), ACTIVATIONS[activation]
    options = {"gate": gate, "gate_first": gate_first, "activation": activation}
    found = truths(x, weight, None, 1e-5, subtract_mean=False, grad_output=dy, **options)

    def shares(activate):
        results = gated_results(x, gate, weight, dy, gate_first, activate)
        return [found[name].share_of_allowance(result) for name, result in results.items()]

    def rough(g):
        return right(g) * (1 + 3e-5 * torch.randn_like(g))

    assert max(shares(right)) <= 1
    assert min(shares(rough if dtype == torch.float32 else lambda g: right(g).to(dtype).float())) > 1.5


@pytest.mark.parametrize("error", [-1, 1])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_it_allows_the_worst_errors_of_a_gpus_sigmoid(activation, error):
    """PTX allows ex2.approx 2 ulp and rcp.approx 1 ulp, and both flush subnormals. The simulator has neither error."""

    def approximate(exact, ulps):
        result = (
            (exact.float().view(torch.int32) + ulps * exact.float().isfinite()).clamp(min=0).int().view(torch.float32)
        )
        return torch.where(result < 2.0**-126, 0, result)

    gate = torch.cat([torch.linspace(-110, 110, 4000), torch.tensor([-1e4, 1e4])]).view(-1, 1)
    exponential = approximate(torch.exp2((gate * -1.4426950408889634).double()), 2 * error)
    sigma = approximate(1 / (1 + exponential).double(), -error)
    a = gate * sigma if activation == "silu" else sigma
    slope = (a - a * sigma) + (sigma if activation == "silu" else 0)
    ones = torch.ones_like(gate)
    found = truths(ones, None, None, 0, subtract_mean=False, grad_output=ones, gate=gate, activation=activation)
    assert found["output"].share_of_allowance(a) < 0.75
    assert found["grad_gate"].share_of_allowance(slope) < 0.75


def test_an_addend_allows_a_second_rounding_only_where_the_dtypes_are_one():
    x, addend = torch.randn(2, 64, 256).bfloat16()
    xhat, weight = F.rms_norm(x.float(), (256,), eps=1e-5), (1 + 0.3 * torch.randn(256)).bfloat16()
    truth = truths(x, weight, None, 1e-5, subtract_mean=False, addend=addend)["output"]
    assert 0.9 < truth.share_of_allowance((xhat * weight).bfloat16() + addend) <= 1
    assert truth.share_of_allowance(xhat.bfloat16() * weight + addend) > 1.3
    truth = truths(x, weight, None, 1e-5, subtract_mean=False, addend=addend.float())["output"]
    assert truth.share_of_allowance(xhat * weight + addend) <= 1
    assert truth.share_of_allowance((xhat * weight).bfloat16() + addend.float()) > 100


def test_a_multiplier_may_not_meet_a_rounded_gradient():
    total, branch, dy = torch.randn(3, 2, 16, 256).bfloat16()
    multiplier, leaf = torch.randn(2, 1, 256).bfloat16(), total.float().requires_grad_()
    (exact,) = torch.autograd.grad(F.layer_norm(leaf, (256,)), leaf, dy.float())
    found = truths(total, None, None, 1e-5, subtract_mean=True, grad_output=dy, multiplier=multiplier, branch=branch)

    def shares(gradient):
        results = {"grad_input": gradient * multiplier, "grad_multiplier": (gradient * branch).sum(1, keepdim=True)}
        return [found[name].share_of_allowance(result.bfloat16()) for name, result in results.items()]

    assert max(shares(exact)) <= 1
    assert min(shares(exact.bfloat16().float())) > 1.5
