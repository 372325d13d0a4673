import pytest
import torch
from backends import Backend
from cases import BF16, F32, NORMS, assert_same_bits, make_case
from fp8 import FP8, check_fp8, run_fp8
from simulator import simulate

import fused_norm


@pytest.mark.parametrize("width", [1, 8, 128, 771, 4096, 16392, 16393, 131080])
@pytest.mark.parametrize("norm", NORMS)
def test_bytes_are_the_rounded_float64_answer(backend, norm, width):
    case = make_case(backend, norm, (7 if width < 20000 else 2, width), residual=BF16)
    output, scale = check_fp8(case.but(persistent=True))
    one_shot, one_shot_scale = check_fp8(case.but(persistent=False).rows(slice(1, None)))
    assert_same_bits(one_shot, output[1:])
    assert_same_bits(one_shot_scale, scale[1:])
    check_fp8(case.but(residual=None, zero_centered=True), torch.tensor(0.004, device=backend.device))


def check_every_value(device):
    """A zero weight leaves the bias, which here is each FP8 value, each tie between two, and a neighbour of each."""
    values = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (values[:-1] + values[1:]) / 2
    sizes = torch.cat(
        [values[1:], ties, ties * (1 + 2**-23), ties * (1 - 2**-23), torch.tensor([464, 480, 1e9, torch.inf])]
    )
    bias = torch.cat([sizes, -sizes]).to(device)
    x = torch.randn(1, len(bias), device=device)
    output, _, _ = fused_norm.layer_norm_fp8(x, len(bias), bias.new_zeros(len(bias)), bias, scale=x.new_ones(1))
    assert_same_bits(output[0], bias.clamp(-448, 448).to(FP8))


def test_rounding_and_saturation(backend):
    check_every_value(backend.device)


@pytest.mark.parametrize("profile", ["sm_75", "sm_86", "sm_89"])  # only the last has the instruction
def test_rounding_on_older_cards(profile):
    with simulate(profile):
        check_every_value("cpu")
        check_fp8(make_case(Backend("cuda", "cpu"), "layer", (3, 20000), residual=BF16))
        assert fused_norm.rms_norm_fp8(torch.full((1, 8), torch.nan), 8)[0].float().isnan().all()


@pytest.mark.parametrize("width", [64, 4096, 20000])
def test_nan_is_kept_and_a_zero_row_has_a_usable_scale(backend, width):
    case = make_case(backend, "rms", (3, width))
    case.input[0], case.input[1, -1] = 0, torch.nan
    output, scale, _ = run_fp8(case)
    assert scale[0] == 1 and not output[0].float().any()
    assert output[1].float().isnan().all() and output[2].float().abs().max() == 448

    case.weight[-1] = torch.nan
    assert run_fp8(case)[1][2].isnan()
    assert run_fp8(case, torch.ones(1, device=backend.device))[0][2].float().isnan().nonzero().tolist() == [[width - 1]]


@pytest.mark.parametrize("scale", [1e-45, 1e-39, 1e-30, 3e38])
def test_a_given_scale_at_the_ends_of_fp32(backend, scale):
    """A subnormal's inverse may overflow, and a zero times that is NaN. A zero weight leaves the bias."""
    scale = torch.tensor(scale, device=backend.device)
    quotients = torch.tensor([0, 1, -1, 0] * 4, device=backend.device)
    x = torch.randn(1, 16, device=backend.device)
    output, _, _ = fused_norm.layer_norm_fp8(x, 16, x.new_zeros(16), quotients * scale, scale=scale)
    assert output.float().tolist() == [quotients.tolist()]


def test_a_tiny_row_has_a_normal_scale(backend):
    case = make_case(backend, "rms", (1, 64), F32)
    output, scale, _ = run_fp8(case.but(weight=case.weight * 1e-37))
    assert scale == torch.finfo(F32).tiny and output.float().isfinite().all() and output.float().any()


@pytest.mark.parametrize(("width", "launches"), [(128, 1), (4096, 1), (131072, 1), (131080, 3)])
def test_one_launch_wherever_the_row_stays_on_chip(width, launches):
    with simulate("sm_90") as gpu:
        run_fp8(make_case(Backend("cuda", "cpu"), "rms", (1, width), residual=BF16))
    assert len(gpu.launches) == launches


def test_the_result_feeds_scaled_mm(backend):
    case = make_case(backend, "rms", (16, 64))
    output, scale, _ = run_fp8(case)
    matrix = torch.randn(32, 64, device=backend.device).to(FP8)
    try:
        product = torch._scaled_mm(output, matrix.t(), scale_a=scale, scale_b=scale.new_ones(1, 32), out_dtype=BF16)
    except (RuntimeError, NotImplementedError) as error:
        if backend.device == "cuda" and torch.cuda.get_device_capability() >= (9, 0):
            raise
        pytest.skip(f"this torch has no row-wise _scaled_mm here: {str(error).splitlines()[0][:80]}")
    torch.testing.assert_close(product.float(), output.float() * scale @ matrix.float().t(), rtol=0.02, atol=0.1)


def test_bad_arguments(backend):
    x = torch.randn(2, 8, device=backend.device)
    for scale, error, message in [
        (0.5, TypeError, "scale must be a Tensor"),
        (x.new_ones(2, 1), ValueError, "scale must have one element"),
        (x.new_ones(1).half(), TypeError, "scale must have dtype torch.float32"),
        (torch.ones(1, device="meta"), ValueError, "scale must be on the input's device"),
    ]:
        with pytest.raises(error, match=message):
            fused_norm.rms_norm_fp8(x, 8, scale=scale)
    with pytest.raises(ValueError, match="FP8 output is for inference"):
        fused_norm.rms_norm_fp8(x.requires_grad_(), 8)
