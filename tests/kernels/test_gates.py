import pytest
import torch
import torch.nn.functional as F
from cases import BF16, BY_ROW, DTYPES, EPS, F16, F32, NORMS, assert_same_results, make_case, short

both_orders = pytest.mark.parametrize("gate_first", [False, True], ids=["last", "first"])


@both_orders
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_extreme_gates_give_accurate_and_finite_results(backend, gate_first, activation, dtype):
    """The rows have gates of both signs, positive ones, and negative ones around the end of fp32's range."""
    magnitudes = torch.cat([torch.zeros(1), torch.logspace(-6, 4, 127)])
    signs = torch.randn(128).sign()
    gate = torch.stack([magnitudes * signs, magnitudes * -signs, magnitudes, torch.linspace(-110, -10, 128)])
    for norm in NORMS:
        case = make_case(backend, norm, (4, 128), dtype, gate_first=gate_first, activation=activation)
        case.weight.mul_(0.25), case.grad_output.mul_(0.25)  # so that the true results fit fp16
        results = case.but(gate=gate.to(case.input)).check()
        assert all(result.isfinite().all() for result in results.values())


@both_orders
def test_a_nan_gate_gives_nan(backend, gate_first):
    case = make_case(backend, "rms", (2, 64), gate=BF16, gate_first=gate_first, activation="sigmoid")
    case.gate[0, 5] = torch.nan
    expected = torch.zeros(2, 64, dtype=torch.bool)
    expected[0, slice(None) if gate_first else 5] = True
    assert torch.equal(case.forward()["output"].isnan().cpu(), expected)


@both_orders
@pytest.mark.parametrize(("width", "group_size"), [(512, 64), (8192, 1024), (231, 77), (96, 96), (8, 1)])
def test_groups_with_a_gate_cut_from_a_projection(backend, gate_first, width, group_size):
    for norm in NORMS:
        case = make_case(backend, norm, (2, 2, width), gate=BF16, gate_first=gate_first, group_size=group_size)
        projection = torch.full((2, 2, 2 * width + 24), torch.nan).to(case.gate)
        strided = case.but(gate=projection[..., 8 : 8 + width].copy_(case.gate)).check()
        if backend.name != "reference":
            assert_same_results(strided, case.run(), BY_ROW)
    assert backend.calls == (0 if backend.name == "reference" else 8)


def standardized(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def mamba2(x, gate, weight):
    return weight * standardized(x.float() * F.silu(gate.float())).to(x.dtype)


def qwen3_next(x, gate, weight):
    return (weight * standardized(x.float()).to(x.dtype) * F.silu(gate.float())).to(x.dtype)


@both_orders
@pytest.mark.parametrize(("dtype", "parameters"), [(BF16, BF16), (F16, F16), (BF16, F32)], ids=short)
@pytest.mark.parametrize("persistent", [True, False])
def test_round_before_weight_gives_the_bits_of_transformers(backend, gate_first, dtype, parameters, persistent):
    """Only a value within fp32's error of a tie may round the other way."""
    case = make_case(backend, "rms", (32, 128), dtype, parameters=parameters, gate=dtype, persistent=persistent)
    expected = (mamba2 if gate_first else qwen3_next)(case.input, case.gate, case.weight)
    case = case.but(gate_first=gate_first, out_dtype=expected.dtype)

    def share_that_differs(**options):
        return (case.but(**options).forward()["output"] != expected).float().mean()

    assert share_that_differs(round_before_weight=True) < 0.003
    assert share_that_differs() > 0.1


@both_orders
def test_round_before_weight_leaves_backward_alone(native, gate_first):
    case = make_case(native, "layer", (5, 128), gate=BF16, gate_first=gate_first)
    gradients = {name: result for name, result in case.run().items() if name != "output"}
    assert_same_results(case.but(round_before_weight=True).run(), gradients)
