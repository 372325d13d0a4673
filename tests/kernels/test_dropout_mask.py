import pytest
import torch
from cases import BF16, F16, F32, NORMS, assert_same_bits, assert_same_results, make_case, short
from simulator import simulate

import fused_norm
from fused_norm._core import dropout


def draw_mask(device, shape, p, dtype=F16, **options):
    ones = torch.ones(shape, dtype=dtype, device=device)
    return fused_norm.add_rms_norm(ones, None, shape[-1], dropout_p=p, **options)[1] != 0


def test_the_generator_is_philox4x32_10():
    """Two of the known-answer vectors published with the algorithm."""
    zeros = dropout._philox([torch.tensor(0)] * 4, torch.tensor(0))
    assert [int(word) for word in zeros] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = dropout._philox([torch.tensor(0xFFFFFFFF)] * 4, torch.tensor(-1))
    assert [int(word) for word in ones] == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_statistics_and_independence(native, p):
    first, second = (draw_mask(native.device, (64, 4096), p).double() for _ in range(2))
    spread = (p * (1 - p)) ** 0.5
    z, next_call = (first - (1 - p)) / spread, (second - (1 - p)) / spread

    def assert_noise(values, dim=None):
        means = values.mean() if dim is None else values.mean(dim)
        assert means.abs().max() < 6 * (values.numel() / means.numel()) ** -0.5

    assert_noise(z), assert_noise(z, 0), assert_noise(z, 1), assert_noise(z.view(-1, 8), 0)
    assert_noise(z * next_call)
    for shift in (1, 2, 4, 8, 32, 256, 1024):
        assert_noise(z * z.roll(shift, 1))
    for shift in (1, 2, 8):
        assert_noise(z * z.roll(shift, 0))


def test_calls_differ_and_reseeding_repeats_them(backend):
    torch.manual_seed(7)
    first, second = (draw_mask(backend.device, (64, 4096), 0.1) for _ in range(2))
    torch.manual_seed(7)
    assert torch.equal(draw_mask(backend.device, (64, 4096), 0.1), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("width", [1, 12, 128, 771, 4096, 16392, 16393, 131080])
@pytest.mark.parametrize(("dtype", "residual"), [(BF16, BF16), (F16, F32), (F32, F32)], ids=short)
def test_forward_and_backward_use_one_mask(backend, width, dtype, residual):
    """The fused call equals, to the bit, a norm of the sum that torch ops make with the same seed."""
    p = 0.3
    for norm, persistent in zip(NORMS, (True, False), strict=True):
        case = make_case(
            backend, norm, (5 if width < 20000 else 2, width), dtype, residual=residual, persistent=persistent
        )
        torch.manual_seed(width)
        results = case.but(dropout_p=p).run()
        torch.manual_seed(width)
        multipliers = dropout.multipliers(dropout.draw_seed(case.input), case.input.float(), 1, p)

        total = (case.input.float() * multipliers + case.residual.float()).to(residual)
        unfused = case.but(input=torch.zeros_like(case.input), residual=total).check()
        assert_same_results(results, unfused, ("output", "residual_out", "grad_residual", "grad_weight", "grad_bias"))
        assert not results["grad_input"][multipliers == 0].any()
        expected = unfused["grad_residual"].float() * multipliers
        torch.testing.assert_close(results["grad_input"].float(), expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-7)


def test_dropout_is_in_the_one_launch_and_stores_no_mask():
    x, saved = torch.randn(8, 4096, requires_grad=True), []
    with simulate("sm_90") as gpu, torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), id):
        fused_norm.add_rms_norm(x, x, 4096, dropout_p=0.1)
    assert len(gpu.launches) == 1
    assert sorted(saved) == [1, 8, x.numel()]  # the seed, rstd and residual_out


def test_modules_drop_only_in_training(backend):
    module = fused_norm.FastLayerNorm(64, dropout_p=0.5, device=backend.device)
    x = torch.ones(16, 64, device=backend.device)
    assert set(module(x, x)[1].unique().tolist()) == {1, 3}
    assert_same_bits(module.eval()(x, x)[1], 2 * x)


def test_a_probability_near_one_keeps_a_few(backend):
    assert 0 < draw_mask(backend.device, (128, 4096), 1 - 1e-9, F32).sum() < 30


@pytest.mark.parametrize("p", [-0.1, 1.0, 1.5, float("nan")])
def test_a_probability_outside_the_range_is_an_error(p):
    x = torch.ones(2, 8)
    for call in (
        lambda: fused_norm.add_layer_norm(x, x, 8, dropout_p=p),
        lambda: fused_norm.FastRMSNorm(8, dropout_p=p),
    ):
        with pytest.raises(ValueError, match=r"dropout_p must be in \[0, 1\)"):
            call()
